"""What a check prints can be pasted, and comes as soon as it is known."""

import json
import re
import signal
import subprocess

import pytest
from support import BIN, ENVIRONMENT, MODEL_LOOP, PRELUDE, REFUND, indoubt, need, need_namespaces

SHOP = "urlopen(os.environ['SHOP_URL'] + '/refunds', json.dumps({'metadata': {'order': %s}}).encode(), 9).status"
AGENTS = {
    "arguments": f"""
        def pay_back(client, order_id: str, amount: int):
            return {SHOP % "order_id"}
        pay_back(object(), "A-17", 4)
    """,
    "a job in the module": f"""
        TICKET = {{"id": "T-1"}}
        def pay_back(reason):
            return {SHOP % "TICKET['id']"}
        run([pay_back], user("Go"))
    """,
    "a method": f"""
        import asyncio
        class Desk:
            async def settle(self, order):
                return {SHOP % "order"}
        asyncio.run(Desk().settle("A-17"))
    """,
    "boto3": """
        import boto3
        sqs = boto3.client(
            "sqs",  # é
        )
        def ship(order):
            sqs.send_message(QueueUrl="jobs", MessageBody=order)
        ship("A-17")
    """,
}


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.slow
@pytest.mark.full_only("a job in the module", "a method")
def test_the_printed_fix_applies_as_printed_and_ends_the_duplicate(project, name):
    need_namespaces()
    assert project.draft(AGENTS[name], prelude=PRELUDE + MODEL_LOOP).returncode == 0
    printed = indoubt("check", "--depth", 1, cwd=project.folder).stdout
    assert re.search(r"Where: +agent.py:\d+\n +(return urlopen|sqs.send_message)", printed)
    fix = printed.partition("Fix: ")[2].partition("Replay:")[0]
    subprocess.run([need("patch"), "-p0"], input=fix, text=True, cwd=project.folder, check=True)
    result = project.check()
    assert (result.codes, result.doubts) == (set(), "")
    assert result["verdicts"]["recovered"] > 1


@pytest.mark.parametrize(
    "source",
    [
        "def pay(order):\n    for _ in 'ab':\n        try: return %s\n        except OSError: pass\npay('A-17')",
        "def tell(text):\n    order = text\n    return %s\ntell('a'); tell('b')",
        "order = 'A-17'\n%s",
    ],
)
def test_where_no_patch_would_be_right_the_sketch_can_be_run(project, source):
    tables = REFUND.replace('"order"', '"metadata.order"')
    finding = project.write(source % (SHOP % "order"), tables=tables).check()["findings"][0]
    sketch = "\n".join(line[2:] for line in finding["fix"].splitlines() if line.startswith("  "))
    assert (finding["patch"], "def refund(metadata_order)" in sketch) == (None, True)
    script = f"import indoubt\nledger = indoubt.Ledger('db')\n{sketch}\nrefund('A-17')"
    subprocess.run([BIN / "python", "-c", script], cwd=project.root, check=True)


def test_a_line_that_may_hold_a_credential_is_not_shown(project):
    source = (
        "def pay(order):\n    urlopen(os.environ['SHOP_URL'] + '/refunds?k=sk_live_HUNTER2', b'order=A', 9)\npay('A')"
    )
    assert "HUNTER2" not in json.dumps(project.write(source).check())


def test_a_pipe_sees_progress_and_findings_and_an_interrupted_check_reports_them(project):
    project.write("for n in range(12):\n    post({'order': n})\n    sum(range(500_000))")
    command = [BIN / "indoubt", "check", project.folder, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=project.root, env=ENVIRONMENT, text=True, **pipes) as check:
        lines = [check.stderr.readline() for _ in range(2)]
        check.send_signal(signal.SIGINT)
        report = json.loads(check.stdout.read())
    assert {line.split()[0] for line in lines} == {"Found", "Depth"}
    assert (check.returncode, [each["code"] for each in report["findings"]]) == (130, ["DUPLICATE_EFFECT"])
    assert "interrupted" in report["remarks"][0]["message"]
    assert (project.root / report["findings"][0]["schedule_file"]).is_file()


def test_the_table_of_faults_is_only_in_verbose_output(project):
    project.write("post(key='k')")
    plain, verbose = (
        indoubt("check", project.folder, "--depth", 1, *more, cwd=project.root).stdout for more in ([], ["-v"])
    )
    assert ("http.request" in plain, "http.request" in verbose) == (False, True)


@pytest.mark.parametrize(
    ("address", "words", "never"),
    [
        (("telemetry.shop.test", 443), "looks like telemetry", "[services"),
        (("db.shop.test", 3306), "That is MySQL", "HTTP"),
        (("db.shop.test", 5432), '[postgres.db]\n  host = "db.shop.test:5432"', "allow"),
        (("api.openai.com", 443), "That is a model's API", "allow"),
        (("api.stripe.com", 443), '[services.stripe]\n  host = "api.stripe.com"', "allow"),
    ],
)
def test_advice_for_a_blocked_host_fits_its_kind(project, address, words, never):
    need_namespaces()
    doubts = project.write(f"import socket; socket.create_connection({address})").check().doubts
    assert (words in doubts, never in doubts) == (True, False)
