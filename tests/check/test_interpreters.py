"""The probe runs in the agent's own interpreter. These are the oldest and the newest before our own."""

import shutil
import subprocess

import pytest
from support import CRASH_AFTER, NO_NAMESPACES, REFUND, ROOT, TIMEOUT_BEFORE, WAITS, missing

VERSIONS = ["3.9", "3.14"]  # `make pythons` installs these


@pytest.fixture(params=VERSIONS)
def python(request):
    for path in (str(ROOT / ".pythons" / request.param / "bin" / "python"), shutil.which(f"python{request.param}")):
        if (
            path
            and shutil.which(path)
            and subprocess.run([path, "-V"], capture_output=True, check=False).returncode == 0
        ):
            return path
    return missing(f"Python {request.param} is not installed; run `make pythons`")


@pytest.mark.parametrize("prefix", [[], NO_NAMESPACES], ids=["namespaces", "no namespaces"])
def test_a_whole_check_with_forks_a_fixed_host_and_saved_state(project, python, prefix):
    source = """
        import re
        if not os.path.exists("sent"):
            urlopen("https://api.shop.test/refunds", re.sub("-", "=", "order-A").encode(), 30)
            open("sent", "w").close()
    """
    tables = REFUND.replace('env = "SHOP_URL"', 'host = "api.shop.test"')
    result = project.write(source, command=[python, "agent.py"], tables=tables).check(prefix=prefix)
    assert (result.codes, result["workers"], result["verdicts"]["inconclusive"]) == ({"DUPLICATE_EFFECT"}, "forked", 0)
    assert result["findings"][0]["site"] == "agent.py:16"
    assert result["fault_matrix"]["worker.exit crash"] == {"recovered": 1}


def test_every_kind_of_wait_is_on_the_virtual_clock(project, python):
    source = "\n".join(["from datetime import datetime", "before = datetime.utcnow()", *WAITS.values()])
    source += f"\nassert (datetime.utcnow() - before).total_seconds() >= {3600 * len(WAITS) - 1}\npost(key='k')"
    result = project.write(source, command=[python, "agent.py"]).check(depth=0)
    assert (result["verdict"], result["workers"]) == ("recovered", "forked"), result.doubts + result.stderr


def test_an_endless_wait_is_proved(project, python):
    project.write("post(key='k', timeout=None)", command=[python, "agent.py"])
    assert project.run(TIMEOUT_BEFORE).codes == {"DEADLINE_EXCEEDED"}


@pytest.mark.parametrize("words", [[], ["--cold"]])
def test_a_function_is_an_effect(project, python, words):
    source = "import asyncio\nasync def send(to): raise SystemExit('not stubbed')\nasyncio.run(send('a@x.test'))"
    project.write(source, command=[python, "agent.py"], tables='[effects.email]\nfunction = "agent.send"')
    assert project.run({**CRASH_AFTER, "event": "tool.call"}, words=words).codes == {"DUPLICATE_EFFECT"}


def test_an_mcp_server_over_stdio(project, python):
    project.file("server.py", """input(); print('{"id": 1, "result": {"content": []}}')""")
    source = """
        from subprocess import PIPE, Popen
        server = Popen([sys.executable, "server.py"], stdin=PIPE, stdout=PIPE, bufsize=0)
        server.stdin.write(b'{"id": 1, "method": "tools/call", "params": {"name": "refund"}}\\n')
        assert "result" in json.loads(server.stdout.readline())
    """
    project.write(source, command=[python, "agent.py"], tables=f'[mcp.shop]\ncommand = ["{python}", "server.py"]')
    assert project.run({**CRASH_AFTER, "event": "tool.call"}).codes == {"DUPLICATE_EFFECT"}
