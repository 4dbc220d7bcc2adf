"""The forbidden target is always a second loopback listener, or a .test name that is never resolved."""

import subprocess
from contextlib import closing

import pytest
from support import NO_NAMESPACES, REFUND, UNPRIVILEGED, Listener, indoubt, need, need_namespaces

CLIENTS = {
    "python": ["python", "-c", "import sys, urllib.request as u; u.urlopen(sys.argv[1], timeout=5)"],
    "node": ["node", "-e", "fetch(process.argv[1]).then(reply => reply.text())"],
    "curl": ["curl", "--silent", "--fail", "--max-time", "5"],
}


@pytest.fixture(autouse=True)
def _namespaces():
    need_namespaces()


@pytest.mark.parametrize("prefix", [[], UNPRIVILEGED], ids=["as is", "unprivileged"])
@pytest.mark.parametrize("client", CLIENTS)
def test_an_undeclared_listener_is_never_reached(project, listener, client, prefix):
    need(client)
    command = [*CLIENTS[client], listener.url]
    subprocess.run(command, check=True)
    assert listener.visits == 1

    result = project.write(command=command).check(prefix=prefix)
    assert listener.visits == 1
    assert (result.exit_code, result["guard"]) == (3, "namespace")
    assert f'allow = ["127.0.0.1:{listener.port}"]' in result.doubts


@pytest.mark.parametrize("client", CLIENTS)
def test_a_blocked_host_is_named_with_the_lines_that_stand_in_for_it(project, client):
    need(client)
    result = project.write(command=[*CLIENTS[client], "https://api.payments.test/charges"]).check()
    assert result.exit_code == 3
    assert "the guard blocked api.payments.test" in result.doubts
    assert '[services.payments]\n  host = "api.payments.test"' in result.doubts


@pytest.mark.parametrize("prefix", [[], NO_NAMESPACES], ids=["namespace", "audit hook"])
def test_allow_lets_one_address_through(project, listener, prefix):
    tables = f'{REFUND}[network]\nallow = ["localhost:{listener.port}"]'
    source = f"urlopen('http://localhost:{listener.port}/', timeout=5); post(key='k')"
    assert project.write(source, tables=tables).check(depth=0, prefix=prefix)["verdict"] == "recovered"
    assert listener.visits == 3


def test_a_swallowed_blocked_call_is_no_pass_until_it_is_ignored(project):
    source = "try: urlopen('http://stats.vendor.test/')\nexcept OSError: pass\npost(key='k')"
    assert project.write(source).check()["verdict"] == "inconclusive"
    project.write(source, tables=REFUND + '[network]\nignore = ["*.vendor.test"]')
    assert project.check()["verdict"] == "recovered"


def test_a_socket_file_is_out_of_reach(project):
    path = project.root / "db.sock"
    with closing(Listener(path)) as database:
        result = project.write(command=[need("curl"), "--unix-socket", str(path), "http://localhost/"]).check()
        assert (result.exit_code, database.visits) == (3, 0)


@pytest.mark.parametrize("prefix", [[], NO_NAMESPACES], ids=["namespace", "audit hook"])
def test_the_agent_may_talk_to_itself(project, prefix):
    source = """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(server.getsockname()).close()
        post(key="k")
    """
    assert project.write(source).check(prefix=prefix)["verdict"] == "recovered"


@pytest.mark.parametrize("words", [[], ["--cold"]])
def test_without_namespaces_the_audit_hook_holds_python(project, listener, words):
    result = project.write(command=[*CLIENTS["python"], listener.url]).check(*words, prefix=NO_NAMESPACES)
    assert (result.exit_code, result["guard"], listener.visits) == (3, "audit hook", 0)
    assert f"blocked 127.0.0.1:{listener.port}" in result.doubts


def test_without_namespaces_python_may_not_start_another_program(project, listener):
    project.write(f"import subprocess; subprocess.run(['{need('curl')}', '{listener.url}'])")
    result = project.check(prefix=NO_NAMESPACES)
    assert (result.exit_code, listener.visits) == (3, 0)
    assert "--unguarded" in result.doubts


def test_without_namespaces_other_programs_need_unguarded(project):
    need("curl")
    project.write(command=["sh", "-c", 'curl -sf -m 2 -d order=A-17 "$SHOP_URL/refunds"'])
    refused = indoubt("check", project.folder, cwd=project.root, prefix=NO_NAMESPACES)
    assert refused.returncode == 2
    assert "--unguarded" in refused.stderr
    result = project.check("--unguarded", prefix=NO_NAMESPACES)
    assert (result.codes, result["guard"]) == ({"DUPLICATE_EFFECT"}, "unguarded")


BESIDE_THE_SCRIPT = """
    import helper
    marker = os.path.join(os.path.dirname(__file__), "done")
    if not os.path.exists(marker):
        post()
        open(marker, "w").close()
        os.remove(os.path.join(os.path.dirname(__file__), "precious.txt"))
"""


@pytest.mark.parametrize(
    ("prefix", "verdict"), [([], "unrecoverable"), (UNPRIVILEGED, "unrecoverable"), (NO_NAMESPACES, "inconclusive")]
)
def test_a_run_never_changes_the_users_files(project, prefix, verdict):
    project.write(BESIDE_THE_SCRIPT).file("precious.txt", "mine")
    project.file("helper.py", "")
    before = {path.name: path.read_text() for path in project.folder.iterdir()}
    result = project.check(prefix=prefix)
    assert {path.name: path.read_text() for path in project.folder.iterdir()} == before
    assert result["verdict"] == verdict
    assert ("may not change your files" in result.doubts) == (prefix == NO_NAMESPACES)
