"""Jobs of several steps, chats, sub-agents and batches, drafted by `init` and checked with no edit."""

import pytest
from support import CRASH_AFTER, MODEL_LOOP, PRELUDE, REFUND

WITH_MODEL = PRELUDE + MODEL_LOOP
KEYED = 'def refund(order, reason): return post({"order": order}, key=order)["id"]\n'
GAVE_UP = [{"event": "http.request", "ordinal": n, "kind": "error", "phase": "before", "status": 503} for n in (1, 2)]


def drafted(project, source, *command, **options):
    draft = project.draft(source, *command, prelude=WITH_MODEL, **options)
    assert draft.returncode == 0, draft.stdout + draft.stderr
    project.add_line("services.shop", 'key_header = "Idempotency-Key"')
    return draft.tables


def orders(result):
    return [each["identity"]["order"] for each in result.events("http.request")]


@pytest.mark.parametrize("memory", ["history", "[]"])
@pytest.mark.slow
def test_a_chats_later_turns_do_not_repeat_the_work(project, memory):
    source = f"{KEYED}history = []\nfor line in sys.stdin: history += user(line); run([refund], {memory} or user(line))"
    drafted(project, source, stdin="Refund order A-17\nThanks\nBye\n")
    result = project.check()
    assert (result["verdict"], orders(result)) == ("recovered", ["A-17"])
    result = project.run(*GAVE_UP)
    assert (result["verdict"], orders(result)) == ("contained_failure", ["A-17"] * 2)


@pytest.mark.slow
def test_each_item_of_a_batch_gets_its_own_arguments(project):
    drafted(project, KEYED + "for n in (17, 18, 19): run([refund], user(f'Refund order A-{n} at {time.time()}'))")
    result = project.check()
    assert (result["verdict"], orders(result)) == ("recovered", ["A-17", "A-18", "A-19"])
    assert project.run(*GAVE_UP)["verdict"] == "contained_failure"


@pytest.mark.slow
def test_sub_agents_with_and_without_tools(project):
    source = """
        def ask_writer(task): return run([], user(task), "You write apologies.")
        def ask_billing(task): return run([refund], user(task), "You settle refunds.")
        def tell_customer(order): return post({"order": order}, key=order, path="/notices")["id"]
        run([ask_writer, ask_billing, tell_customer], user("Put order A-17 right"))
    """
    tables = drafted(project, KEYED + "if True:" + source)
    assert (list(tables["effects"]), len(tables["model"]["conversations"])) == (["refunds", "notices"], 2)
    assert project.check()["verdict"] == "recovered"
    result = project.run(*GAVE_UP)
    assert (result["verdict"], result.events("effect.commit")) == ("contained_failure", [])


@pytest.mark.slow
def test_a_hand_off_goes_to_the_agent_that_acts(project):
    source = """
        from agents import Agent, Runner, function_tool
        helpers = [Agent(name="Orders"), Agent(name="Billing", tools=[function_tool(refund)])]
        Runner.run_sync(Agent(name="Desk", handoffs=helpers), "One of my orders, A-17, was late")
    """
    tables = drafted(project, KEYED + "if True:" + source)
    assert tables["model"]["script"] == [{"tool": "transfer_to_billing"}]
    assert project.run(CRASH_AFTER)["verdict"] == "recovered"


def test_an_id_that_one_tool_returns_is_passed_to_the_next(project):
    source = """
        def open_case(order): return json.dumps({"case_id": post({"order": order}, key=order, path="/cases")["id"]})
        def close_case(case_id):
            assert json.load(urlopen(f"{os.environ['SHOP_URL']}/cases/{case_id}"))["order"] == "A-17"
            return "closed"
        assert run([open_case, close_case], user("See to order A-17")) == "Done."
    """
    assert drafted(project, source)["model"]["script"][1]["reuse"] == {"case_id": "case_id"}
    assert project.check(depth=0)["verdict"] == "recovered"


@pytest.mark.slow
def test_a_structured_answer_has_a_way_to_give_up(project):
    source = """
        import typing, pydantic, pydantic_ai
        class Outcome(pydantic.BaseModel):
            status: typing.Literal["failed", "unknown", "committed"]
            refunded: bool
        agent = pydantic_ai.Agent("openai-chat:m", output_type=Outcome)
        @agent.tool_plain
        def pay_back(order: str) -> str:
            try: return refund(order, "")
            except OSError as error: return f"error: {error}"
        print(agent.run_sync("Refund A-17").output.model_dump_json())
    """
    model = drafted(project, KEYED + "if True:" + source)["model"]
    assert model["script"][-1] == {"output": {"status": "committed", "refunded": True}}
    assert model["give_up_output"] == {"status": "unknown", "refunded": False}
    assert [claim["status"] for claim in project.run(*GAVE_UP).events("claim")] == ["unknown"]


@pytest.mark.parametrize(
    ("on_error", "verdict"),
    [("f'Status {error.code}'", "recovered"), ("error.reason", "recovered"), ("'Status refunded'", "unrecoverable")],
)
def test_the_model_knows_of_a_failure_unless_the_tool_says_just_what_it_says_on_success(project, on_error, verdict):
    source = f"""
        def refund(order):
            try: post({{"order": order}}, key=order)
            except OSError as error: return {on_error}
            return "Status refunded"
        run([refund], user("Refund A-17"))
    """
    script = '[model]\nscript = [{ tool = "refund", args = { order = "A-17" } }, { say = "Done." }]'
    result = project.write(source, prelude=WITH_MODEL, tables=REFUND + script).run(GAVE_UP[0] | {"status": 429})
    assert result["verdict"] == verdict


STEPS = """
    if sys.argv[1] == "start":
        open("starts", "a").write("x")
    else:
        post({"order": "A-17", "starts": open("starts").read()}, key=KEY)
"""


@pytest.mark.slow
def test_each_command_is_restarted_by_itself(project):
    words = "python agent.py start --then python agent.py approve"
    tables = drafted(project, STEPS.replace("KEY", "'k'"), *words.split())
    assert tables["agent"]["then"] == [["python", "agent.py", "approve"]]
    twice = [CRASH_AFTER, CRASH_AFTER | {"ordinal": 2}]
    result = project.run(*twice)
    assert [start.get("step", 0) for start in result.events("worker.start")] == [0, 1, 1, 1]
    assert result["verdict"] == "recovered"
    result = project.run({"event": "worker.exit", "ordinal": 1, "kind": "crash"})
    assert [start.get("step", 0) for start in result.events("worker.start")] == [0, 0, 1]
    pruned, whole = (project.check("--prune", prune, depth=2) for prune in ("sound", "none"))
    assert pruned["verdict"] == whole["verdict"] == "recovered"


def test_a_step_that_fails_ends_the_job(project):
    project.write(
        "sys.exit(len(sys.argv) - 1) if sys.argv[1:] else post()",
        command=("python", "agent.py", "fail"),
        agent='then = [["python", "agent.py"]]',
    )
    result = project.check()
    assert (result.exit_code, result.events("http.request")) == (3, [])
