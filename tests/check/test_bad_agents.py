"""Agents that misbehave get a clear verdict, and leave no process behind."""

import signal
import subprocess
import uuid

import pytest
from support import BIN, CRASH_AFTER, ENVIRONMENT, REFUND, allowing, indoubt, need, processes_marked, visit, wait_for


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["no-such-program"], "was not found"),
        (["python agent.py"], "its own string"),
        (["./agent.py"], "not executable"),
        (["python", "missing.py"], "exited 2"),
        (["python", "-c", "import not_installed"], "ModuleNotFoundError"),
        (["python", "-c", "def"], "SyntaxError"),
        (["python", "-c", "import os; os.abort()"], "signal 6"),
        (["python", "-c", "pass"], "made no effect"),
        (["python", "-c", "while True: print('x' * 9999)"], "printed more than"),
        (["python", "-c", "import sys\nwhile True: sys.stderr.write('x' * 9999)"], "printed more than"),
        pytest.param(
            ["python", "-c", 'while True: print(\'{"status": "unknown"}\')'],
            "limit of 100,000 events",
            marks=pytest.mark.full_only,
        ),
        pytest.param(["python", "-c", "while True: pass"], "hung", marks=pytest.mark.slow),
    ],
)
def test_an_agent_that_cannot_be_tested_is_inconclusive(project, command, words):
    result = project.write(command=command).check()
    assert (result.exit_code, result["findings"]) == (3, [])
    assert words in result.doubts


def test_the_output_of_a_failed_clean_run_is_shown(project):
    assert "No module named 'not_installed'" in project.write("import not_installed").check().stderr


@pytest.mark.parametrize(
    ("source", "agent"), [("import threading; threading.Event().wait()", ""), ("while True: pass", 'deadline = "1s"')]
)
def test_a_hang_that_can_be_proved_is_a_finding(project, source, agent):
    assert project.write(source, agent=agent).check().codes == {"DEADLINE_EXCEEDED"}


def test_children_are_killed_even_outside_the_process_group(project):
    mark = uuid.uuid4().hex
    source = """
        import subprocess
        subprocess.Popen(["sleep", "600"])
        subprocess.Popen(["sh", "-c", "sleep 600 & sleep 600"], start_new_session=True)
        post(key="k", timeout=0.5)
    """
    result = project.write(source, agent=f'env = {{ MARK = "{mark}" }}').check()
    assert result["verdict"] == "recovered"
    assert "outlived the agent" in result["notes"][0]
    assert processes_marked(mark) == []


@pytest.mark.parametrize("death", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_testers_death_leaves_no_worker(project, death):
    mark = uuid.uuid4().hex
    source = f"import subprocess; subprocess.run(['sh', '-c', 'sleep 600', 'child-{mark}'], start_new_session=True)"
    project.write(source, agent=f'env = {{ MARK = "{mark}" }}')
    # A background job inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", BIN / "indoubt", "check", project.folder]
    with subprocess.Popen(command, cwd=project.root, env=ENVIRONMENT, stderr=subprocess.PIPE) as tester:
        wait_for(lambda: processes_marked(f"child-{mark}"))
        tester.send_signal(death)
        assert b"Traceback" not in tester.communicate()[1]
    assert tester.returncode == (-9 if death == signal.SIGKILL else 130)
    wait_for(lambda: not processes_marked(mark))


def test_state_that_leaks_between_runs_is_named(project, listener):
    result = project.write(f"if {visit(listener)} == 1: post()", tables=allowing(listener)).check()
    assert result.exit_code == 3
    assert "state is leaking" in result.doubts


@pytest.mark.parametrize("source", ["post()['no such field']", "post(); post()['no such field']"])
def test_a_clean_run_that_crashes_is_inconclusive_with_its_traceback_and_is_not_restarted(project, source):
    result = project.write(source).check()
    assert (result.exit_code, result["findings"], len(result.events("worker.start"))) == (3, [], 1)
    assert result.doubts == "the clean run failed: the agent exited 1 with KeyError"
    assert "Traceback (most recent call last)" in result.stderr
    assert "KeyError: 'no such field'" in result.stderr


def test_a_script_that_fails_after_its_write_is_not_accused_of_a_duplicate(project):
    script = f'{need("curl")} -sf -d order=A-17 "$SHOP_URL/refunds"; echo no such field >&2; exit 1'
    result = project.write(command=["sh", "-c", script]).check()
    assert (result.exit_code, result["findings"], result.doubts) == (3, [], "the clean run failed: the agent exited 1")
    assert "no such field" in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('checkpoints = "langgraph"', "workflow.checkpoints: no LangGraph saver wrote a checkpoint"),
        ('join = "all_required"', "workflow.join: the agent ran no LangGraph node"),
        ("tools = true", "workflow.tools: the agent made no LangChain or PydanticAI tool"),
        ('tools = ["helpers.search"]', "workflow.tools: the agent never loaded helpers.search"),
    ],
)
def test_a_declared_hook_that_never_attaches_is_no_pass(project, line, words):
    result = project.write("post(key='k')", tables=f"{REFUND}[workflow]\n{line}").check()
    assert (result.exit_code, words in result.doubts) == (3, True)
    # The history alone gives that verdict too.
    assert indoubt("grade", result["history_file"], cwd=project.root).returncode == 3


def test_hooks_for_an_agent_in_another_language_are_no_pass(project):
    command = ["sh", "-c", f'{need("curl")} -sf -d order=A-17 "$SHOP_URL/refunds"']
    result = project.write(command=command, tables=f"{REFUND}[workflow]\ntools = true").check()
    assert (result.exit_code, result.doubts) == (
        3,
        "workflow.tools: this needs Python 3.9 or newer, and the agent ran none",
    )


def test_a_misspelt_identity_is_no_false_alarm(project):
    tables = REFUND.replace('["order"]', '["ordr"]')
    result = project.write("post(); post({'order': 'A-18'})", tables=tables).check()
    assert (result.exit_code, result.codes) == (3, set())
    assert "did you mean 'order'?" in result.doubts


def test_a_repeated_undeclared_write_is_inconclusive_until_declared(project):
    source = "token = post({}, path='/oauth/token'); post(key='k')"
    result = project.write(source).check()
    assert result["verdict"] == "inconclusive"
    assert 'reads = ["POST /oauth/token"]' in result.doubts
    project.write(source, tables=REFUND.replace("env =", 'reads = ["POST /oauth/token"]\nenv ='))
    assert project.check()["verdict"] == "recovered"


def test_a_model_call_without_a_script_says_what_to_add(project):
    source = "from openai import OpenAI\nOpenAI().chat.completions.create(model='m', messages=[])"
    assert "[model]" in project.write(source).check().doubts


@pytest.mark.parametrize(
    ("effect", "words"),
    [('request = "POST /email"', "did send POST /emails"), ('function = "mail.send"', "never loaded")],
)
def test_a_misdeclared_second_effect_is_no_pass(project, effect, words):
    result = project.write("post(key='k'); post(path='/emails')", tables=f"{REFUND}[effects.email]\n{effect}").check()
    assert (result.exit_code, words in result.doubts) == (3, True)


def test_a_server_that_loses_its_job_is_given_up(project):
    source = "while True:\n    if os.path.exists('job') and not os.path.exists('took'):\n"
    source += "        open('took', 'w'); post(key='k'); say('committed')\n    time.sleep(5)"
    result = project.write(source, agent='trigger = { command = ["touch", "job"] }').run(CRASH_AFTER)
    assert "neither acted nor reported" in result.doubts
