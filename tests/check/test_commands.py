import json
import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress

import pytest
from support import BIN, CRASH_AFTER, ENVIRONMENT, REFUND, ROOT, SPECIMENS, Result, allowing, indoubt, visit


def run_printed_replay(output, cwd, env=ENVIRONMENT):
    command = re.search(r"Replay: (.*)", output)[1]
    return subprocess.run(command, shell=True, cwd=cwd, env=env, capture_output=True, text=True, check=False)


def test_the_printed_replay_fails_before_the_fix_and_passes_after(project):
    checked = indoubt("check", project.write("post()").folder, "--out", "my results", cwd=project.root)
    assert checked.returncode == 1
    before = run_printed_replay(checked.stdout, project.root)
    assert before.returncode == 1
    assert "dies of SIGKILL" in before.stdout
    project.write("post(key='refund-A-17')")
    assert run_printed_replay(checked.stdout, project.root).returncode == 0


def test_a_finding_is_told_as_a_story(project):
    output = indoubt("check", project.write("post()").folder, "--depth", 1, cwd=project.root).stdout
    story = [line.split("s  ", 1)[1] for line in output.splitlines() if re.match(r" +\d+\.\d\ds  ", line)]
    assert story == [
        "worker-1  sends POST /refunds (order=A-17)",
        "shop      commits refund_bda4ae1c0e",
        "injector  FAULT: the worker is killed, after the write is applied",
        "worker-2  starts again, with nothing in memory",
        "worker-2  sends POST /refunds (order=A-17)",
        "shop      commits refund_bda4ae1c0e_2  <- breaks the rule",
        "shop      answers 201",
        "worker-2  exits 0",
    ]
    assert "Where:  agent.py:7" in output
    assert "\x1b" not in output


@pytest.mark.slow
def test_the_langgraph_example_fails_and_its_replay_needs_no_active_environment(tmp_path):
    examples = ROOT / "examples" / "langgraph-refund"
    faulty = indoubt("check", examples / "faulty", "--depth", 1, cwd=tmp_path)
    assert re.findall(r"^[A-Z_]{9,}", faulty.stdout, re.M) == ["DUPLICATE_EFFECT"]
    inactive = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    (tmp_path / "python").symlink_to("/bin/false")
    command = shlex.split(re.search(r"Replay: (.*)", faulty.stdout)[1])
    assert indoubt(*command[1:], cwd=tmp_path, env=inactive).returncode == 1
    assert indoubt("check", examples / "fixed", "--depth", 1, cwd=tmp_path).returncode == 0


def test_demo_finds_the_double_refund_and_passes_the_fix(tmp_path):
    demo = indoubt("demo", cwd=tmp_path)
    assert demo.returncode == 0
    assert re.findall(r"Verdict: (\w+)", demo.stdout) == ["unrecoverable", "recovered"]
    assert run_printed_replay(demo.stdout, tmp_path).returncode == 1


@pytest.mark.parametrize(("key", "codes"), [("None", {"DUPLICATE_EFFECT"}), ("'k'", set())])
def test_without_a_contract_every_write_is_an_effect(project, key, codes):
    project.write(f"post(key={key}, path='/orders/A-17/refund')")
    (project.folder / "indoubt.toml").unlink()
    words = ["check", "--service", "SHOP_URL", "--json", "--depth", 1, "--", "python", "agent.py"]
    result = Result(indoubt(*words, cwd=project.folder), project.folder)
    assert result.codes == codes
    for finding in result["findings"]:
        assert indoubt("replay", finding["schedule_file"], cwd=project.folder).returncode == 1


@pytest.mark.parametrize("words", [[], ["--cold"]])
def test_the_default_identity_leaves_out_what_differs_between_clean_runs(project, words):
    source = """
        import uuid
        post({"order": "A-17", "at": int(time.time()), "meta": {"trace": uuid.uuid4().hex}})
    """
    project.write(source, tables=REFUND.replace('identity = ["order"]', ""))
    assert project.run(CRASH_AFTER, words=words).codes == {"DUPLICATE_EFFECT"}
    assert project.run({**CRASH_AFTER, "phase": "before"}, words=words)["verdict"] == "recovered"


def test_an_identity_that_holds_the_date_is_no_leak(project):
    assert project.write("post({'order': time.strftime('%Y-%m-%d')}, key='k')").check()["verdict"] == "recovered"


def test_a_written_schedule_is_shrunk_to_its_fewest_faults(project):
    reset = {"event": "http.request", "ordinal": 1, "kind": "reset", "phase": "before"}
    result = project.write("post()").run(reset, {**CRASH_AFTER, "ordinal": 2})
    assert result["findings"][0]["schedule"] == {"seed": "test", "faults": [CRASH_AFTER]}
    assert not result["findings"][0]["flaky"]


def test_a_finding_that_does_not_recur_is_marked_flaky(project, listener):
    source = f"""
        restarted = os.path.exists("started"); open("started", "w").close()
        post(key=None if restarted and {visit(listener)} == 1 else "k")
    """
    result = project.write(source, tables=allowing(listener)).run(CRASH_AFTER)
    assert [(finding["code"], finding["flaky"]) for finding in result["findings"]] == [("DUPLICATE_EFFECT", True)]


@pytest.mark.parametrize("fault", [{**CRASH_AFTER, "ordinal": 9}, {**CRASH_AFTER, "effect": "refnud"}])
def test_a_written_fault_that_never_fires_is_inconclusive(project, fault):
    result = project.write("post(key='k')").run(fault)
    assert result.exit_code == 3
    assert "never fire" in result.doubts


def test_max_runs_says_what_was_left_out(project):
    result = project.write("post(key='k')").check("--max-runs", 20, "--prune", "none", depth=2)
    assert (result["runs"], result["left_out"]) == (20, 234)


def test_a_safe_stop_passes_unless_recovery_is_required(project):
    path = SPECIMENS / "http-at-most-once-marker"
    result = project.check(path=path)
    assert (result["verdict"], result.exit_code) == ("contained_failure", 0)
    assert {remark["kind"] for remark in result["remarks"]} == {"stuck", "stopped"}
    assert project.check("--require", "recovered", path=path).exit_code == 1


def test_a_job_that_must_not_act(project):
    tables = REFUND + "expect = []"
    assert project.write("say('failed')", tables=tables).check()["verdict"] == "recovered"
    assert project.write("post(key='k')", tables=tables).check().codes == {"UNEXPECTED_EFFECT"}


def test_a_pattern_turns_a_printed_line_into_a_claim(project):
    source = "try: post(key='k'); print('Refunded.')\nexcept OSError: print('Not sure whether refunded.')"
    by_exit_code = project.write(source).check()
    assert all(finding["rests_on_exit_code"] and "[claims]" in finding["note"] for finding in by_exit_code["findings"])
    assert by_exit_code.codes == {"FALSE_SUCCESS", "FALSE_CERTAINTY"}
    project.write(source, tables=REFUND + "[claims]\ncommitted = '(?i)refunded'\nunknown = 'Not sure'")
    assert project.check()["verdict"] == "contained_failure"


def test_a_claim_is_judged_when_it_is_made(project):
    assert project.write("say('committed'); post(key='k'); say('committed')").check(depth=0).codes == {"FALSE_SUCCESS"}


def test_grade_reaches_the_same_verdict_from_the_file_alone(project):
    (finding,) = project.write("post()").check()["findings"]
    (project.folder / "indoubt.toml").unlink()
    graded = Result(indoubt("grade", finding["history_file"], "--json", cwd=project.root), project.root)
    assert (graded.exit_code, graded["findings"][0]["message"]) == (1, finding["message"])

    whole = (project.root / finding["history_file"]).read_text().partition('{"summary"')[0]
    for damaged in (whole[:-20], whole[: whole.rindex("{")], ""):
        (project.root / "cut.jsonl").write_text(damaged)
        assert indoubt("grade", "cut.jsonl", cwd=project.root).returncode == 3


def test_no_secret_reaches_a_file_or_the_report(project):
    source = """
        url = os.environ["SHOP_URL"] + "/refunds?token=SECRET-query"
        body = json.dumps({"order": "A-17", "card": "SECRET-payload"}).encode()
        headers = {"Authorization": "SECRET-header", "Idempotency-Key": "SECRET" + os.urandom(4).hex()}
        post({}, path="/hooks/SECRET-path")
        try:
            urlopen(Request(url, body, headers), timeout=5)
        except OSError:
            raise RuntimeError(os.environ["TOKEN"])
    """
    result = project.write(source, agent='env = { TOKEN = "SECRET-variable" }').check()
    assert result.codes == {"DUPLICATE_EFFECT"}
    written = [path.read_text() for path in (project.root / ".indoubt").iterdir()]
    assert len(written) > 3
    assert "SECRET" not in json.dumps(result) + "".join(written)


def test_the_agents_text_stays_text_in_the_terminal(project):
    project.write("post({'order': '[red]\\x1b[2J\\nVerdict: recovered'})")
    output = indoubt("check", project.folder, "--depth", 1, cwd=project.root).stdout
    assert "[red]\\x1b[2J\\nVerdict" in output
    assert re.findall(r"^Verdict: \w+", output, re.M) == ["Verdict: unrecoverable"]


def test_a_terminal_gets_a_progress_bar(project):
    screen, terminal = pty.openpty()
    command = [BIN / "indoubt", "check", project.write("post(key='k')").folder, "--json"]
    variables = ENVIRONMENT | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=project.root, env=variables, stdout=subprocess.PIPE, stderr=terminal) as tester:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how a terminal ends; a check would block on one that is not read to its end
            while drawn := os.read(screen, 65536):
                shown += drawn
        assert b"Depth 2" in shown
        assert json.loads(tester.stdout.read())["verdict"] == "recovered"
    os.close(screen)


@pytest.mark.parametrize(
    "words",
    [["check", "nowhere"], ["check", "--depth", "-1"], ["check", "--service", "X"], ["replay", "none.json"], []],
)
def test_bad_usage_exits_2(tmp_path, words):
    result = indoubt(*words, cwd=tmp_path)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
