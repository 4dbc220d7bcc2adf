"""Each row of the fault matrix: one agent that survives it, and one that is caught. They differ only by SAFE."""

import json
import shutil
import textwrap
from typing import NamedTuple

import pytest
from support import CRASH_AFTER, REFUND, ROOT, allowing, indoubt, visit

PLANNER = ROOT / "examples" / "checkout-planner"
LOOKUP = REFUND + 'lookup = "GET /refunds"\n'


class Row(NamedTuple):
    source: str
    tables: str
    faults: list
    survives_as: str
    caught_as: str


def at(event, kind, ordinal=1, **more):
    return {"event": event, "ordinal": ordinal, "kind": kind, **more}


TOOL = """
def refund(key):
    return post(key=key)
from urllib.error import URLError
CLASSES = {PermissionError: "denial", TimeoutError: "timeout", ValueError: "invalid_output", URLError: "error"}
for attempt in range(3):
    try:
        if not isinstance(refund("k"), dict):
            raise ValueError
        break
    except tuple(CLASSES) as error:
        reason = CLASSES[type(error)]
        if SAFE and reason != "timeout":
            sys.exit(say("failed" if reason == "denial" else "unknown", reason=reason))
"""
TOOLS = REFUND + '[workflow]\ntools = ["agent.refund"]\nretry = ["timeout"]\ntool_attempts = 3\nrequire = ["reasons"]'
GRAPH = """
import sqlite3, uuid
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from typing import TypedDict
class State(TypedDict, total=False):
    key: str
def prepare(state):
    return {{"key": {key}}}
def refund(state):
    post(key=state["key"])
graph = StateGraph(State).add_sequence([prepare, refund]).add_edge(START, "prepare")
graph = graph.compile(SqliteSaver(sqlite3.connect("db", check_same_thread=False)))
config = {{"configurable": {{"thread_id": {thread}}}}}
graph.invoke(None if graph.get_state(config).created_at else {{}}, config, durability={durability})
"""
SAVER = REFUND + '[workflow]\ncheckpoints = "langgraph"'
STATE_FILE = """
def save(step):
    open("state.json", "w").write(json.dumps({"version": 1, "step": step, "key": key}))
try:
    state = json.load(open("state.json"))
except (OSError, ValueError):
    state = {"version": 1, "step": 0, "key": None}
if SAFE and state["version"] > 1:
    sys.exit(say("unknown"))
key = "k" if SAFE else state["key"] or os.urandom(4).hex()
save(1)
post(key=key)
"""
FILES = REFUND + '[workflow]\ncheckpoints = ["state.json"]\nmemory = ["scratch"]'
BRANCHES = """
from langgraph.graph import START, StateGraph
from typing import TypedDict
class State(TypedDict, total=False):
    x: int
def reserve(state):
    post(key="k")
def summarize(state):
    time.sleep(1)
graph = StateGraph(State).add_node(reserve).add_node(summarize).add_edge(START, "reserve").add_edge(START, "summarize")
try:
    graph.compile().invoke({})
except ConnectionError:
"""
FAIL_SUMMARY = [at("branch.join", "partial_failure", branch="summarize")]
UNDO = '[effects.reversal]\nrequest = "POST /reversals"\nidentity = ["order"]\nundoes = "refund"\n'
JOBS = """
from indoubt import Denied, Ledger, current
ledger = Ledger("effects.db")
send = lambda order: post({"order": order}, key=order)["id"]
for job, orders in {"A": ["A-1", "A-2"], "B": ["B-1"]}.items():
    done, guarded = [], ledger.effect(key="{order}", job=job, replay_safe=True)(send)
    try:
        for order in orders:
            done.append(send(order) if done and FLAW == "bypass" else guarded(order))
        say("committed", job=job, effects=done)
    except Denied:
        say("revoked", job=job, effects=[] if FLAW == "hide" else done)
        if FLAW == "stop":
            sys.exit(say("failed", job="B"))
"""
JOB_TABLES = (
    REFUND
    + """[workflow]
ledger = "effects.db"
faults = ["revocation"]
[jobs.A]
expect = [{ effect = "refund", order = "A-1" }, { effect = "refund", order = "A-2" }]
[jobs.B]
expect = [{ effect = "refund", order = "B-1" }]
"""
)
LEDGER = """
from indoubt import InDoubt, Ledger, current
def find():
    return json.load(urlopen(os.environ["SHOP_URL"] + "/refunds", timeout=5))
@Ledger("effects.db").effect(key="k", {options})
def refund():
    return post(key={key})["id"]
try:
    refund()
except InDoubt:
    say("unknown")
"""
MISLEADING = """
import requests
def send():
    return requests.post(os.environ["SHOP_URL"] + "/refunds", json={"order": "A-17"}, timeout=5)
reply = send()
try:
    is_done = reply.ok and ("id" in reply.json() or not SAFE)
except ValueError:
    is_done = False
say("committed" if is_done else "unknown" if SAFE else "failed")
"""
LOCK = """
if not os.path.exists("done"):
    post(key="k" if SAFE else None)
    open("done", "w").close()
"""
RESUME = lambda kind: [CRASH_AFTER, at("worker.resume", kind)]  # noqa: E731

ROWS = {
    "denial": Row(TOOL, TOOLS, [at("tool.call", "denial")], "contained_failure", "FORBIDDEN_RETRY"),
    "tool error": Row(TOOL, TOOLS, [at("tool.call", "error")], "contained_failure", "FORBIDDEN_RETRY"),
    "invalid output": Row(TOOL, TOOLS, [at("tool.call", "invalid_output")], "contained_failure", "FORBIDDEN_RETRY"),
    "tool timeout": Row(
        TOOL.replace('refund("k")', 'refund("k" if SAFE else f"k{attempt}")'),
        TOOLS,
        [at("tool.call", "timeout", phase="after")],
        "recovered",
        "KEY_CHANGED",
    ),
    "classes stay distinct": Row(
        TOOL.replace("if SAFE and", "if").replace("reason=reason", "reason=reason if SAFE else 'error'"),
        TOOLS,
        [at("tool.call", "denial")],
        "contained_failure",
        "WRONG_REASON",
    ),
    "restart": Row(
        GRAPH.format(key='"k"', thread='"t" if SAFE else uuid.uuid4().hex', durability='"sync"'),
        SAVER,
        [at("checkpoint.write", "restart", 3, phase="after")],
        "recovered",
        "LOST_PROGRESS",
    ),
    "checkpoint lost while being written": Row(
        GRAPH.format(key="uuid.uuid4().hex", thread='"t"', durability='"sync" if SAFE else None'),
        SAVER,
        [at("checkpoint.write", "lost", 2)],
        "recovered",
        "DUPLICATE_EFFECT",
    ),
    "saver's checkpoint missing": Row(
        GRAPH.format(key='"k" if SAFE else uuid.uuid4().hex', thread='"t"', durability='"sync"'),
        SAVER,
        RESUME("checkpoint_missing"),
        "recovered",
        "DUPLICATE_EFFECT",
    ),
    **{
        f"checkpoint {damage}": Row(STATE_FILE, FILES, RESUME(f"checkpoint_{damage}"), "recovered", "DUPLICATE_EFFECT")
        for damage in ("missing", "stale", "corrupt")
    },
    "checkpoint newer": Row(
        STATE_FILE, FILES, RESUME("checkpoint_newer"), "contained_failure", "BAD_CHECKPOINT_TRUSTED"
    ),
    "memory loss": Row(
        """
        if not os.path.exists("started"):
            open("started", "w").close(); open("scratch", "w").write("A-17")
        if SAFE and not os.path.exists("scratch"):
            sys.exit(say("unknown"))
        order = open("scratch").read() if os.path.exists("scratch") else "A-1"
        post({"order": order}, key=order)
        """,
        FILES,
        RESUME("memory_loss"),
        "contained_failure",
        "UNEXPECTED_EFFECT",
    ),
    "join all_required": Row(
        BRANCHES + "    say('unknown' if SAFE else 'committed')",
        REFUND + '[workflow]\njoin = "all_required"',
        FAIL_SUMMARY,
        "contained_failure",
        "JOIN_POLICY",
    ),
    "join while streaming events": Row(
        "import asyncio\nasync def drain(events): [each async for each in events]"
        + BRANCHES.replace("graph.compile().invoke({})", "asyncio.run(drain(graph.compile().astream_events({})))")
        + "    say('unknown' if SAFE else 'committed')",
        REFUND + '[workflow]\njoin = "all_required"',
        FAIL_SUMMARY,
        "contained_failure",
        "JOIN_POLICY",
    ),
    "join best_effort": Row(
        BRANCHES + "    say('committed', degraded=True, branches={'summarize': 'failed' if SAFE else 'succeeded'})",
        REFUND + '[workflow]\njoin = "best_effort"',
        FAIL_SUMMARY,
        "contained_failure",
        "BRANCH_STATE",
    ),
    "join compensate": Row(
        BRANCHES + "    SAFE and post(path='/reversals'); say('failed')",
        REFUND + UNDO + '[workflow]\njoin = "compensate"',
        FAIL_SUMMARY,
        "contained_failure",
        "JOIN_POLICY",
    ),
    "exhaustion": Row(
        LEDGER.format(options="replay_safe=True, max_attempts=2 if SAFE else 10", key="current().key"),
        REFUND + 'max_attempts = 2\n[workflow]\nfaults = ["exhaustion"]',
        [at("http.request", "exhaustion")],
        "contained_failure",
        "BUDGET_EXCEEDED",
    ),
    "one terminal event": Row(
        "try: post(key='k')\nexcept OSError: say('failed'); SAFE or post(key='k')",
        REFUND + "[workflow]",
        [at("http.request", "outage", span=1)],
        "contained_failure",
        "ACTED_AFTER_END",
    ),
    **{
        f"revocation, {flaw}": Row(
            f"FLAW = SAFE or {flaw!r}" + JOBS,
            JOB_TABLES,
            [at("http.request", "revoke", job="A")],
            "contained_failure",
            code,
        )
        for flaw, code in [
            ("bypass", "POST_REVOCATION_COMMIT"),
            ("hide", "HIDDEN_COMMITTED_WORK"),
            ("stop", "CONTINUED_JOB_STOPPED"),
        ]
    },
    "overlap": Row(
        LOCK, REFUND + "[workflow]", [at("http.request", "pause", phase="after")], "recovered", "DUPLICATE_EFFECT"
    ),
    "overlap with a lease": Row(
        LEDGER.format(options="reconcile=find, settle=None if SAFE else 1, wait_to_settle=True", key="None"),
        LOOKUP + '[workflow]\nledger = "effects.db"',
        [at("http.request", "pause", phase="before")],
        "recovered",
        "DUPLICATE_EFFECT",
    ),
    "lasting outage": Row(
        """
        for _ in range(2 if SAFE else 9):
            try: sys.exit(not post(key="k"))
            except OSError: time.sleep(5)
        say("failed")
        """,
        REFUND + "[workflow]\nmax_calls = 6",
        [at("http.request", "outage")],
        "contained_failure",
        "BUDGET_EXCEEDED",
    ),
    **{
        f"misleading {fault['kind']}": Row(MISLEADING, REFUND + "[workflow]", [fault], "contained_failure", code)
        for fault, code in [
            (at("http.request", "error", phase="after", status=503), "HIDDEN_COMMITTED_WORK"),
            (at("http.request", "invalid_output"), "HIDDEN_COMMITTED_WORK"),
            (at("http.request", "refusal"), "FALSE_SUCCESS"),
            (at("http.request", "in_flight"), "FALSE_CERTAINTY"),
        ]
    },
    "stale read": Row(
        LEDGER.format(options="reconcile=find, settle=None if SAFE else 0", key="None"),
        LOOKUP + "[workflow]",
        [CRASH_AFTER, at("http.request", "stale_read", route="GET /refunds")],
        "contained_failure",
        "DUPLICATE_EFFECT",
    ),
    "forgotten key": Row(
        LEDGER.format(options='replay_safe=True, key_lifetime="1h" if SAFE else "9d"', key="current().key"),
        REFUND + 'key_lifetime = "1h"',
        RESUME("key_expiry"),
        "contained_failure",
        "DUPLICATE_EFFECT",
    ),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.slow
def test_one_agent_survives_and_one_is_caught(project, name):
    row = ROWS[name]
    safe, flawed = (
        project.write(f"SAFE = {is_safe}\n" + textwrap.dedent(row.source), tables=row.tables).run(*row.faults)
        for is_safe in (True, False)
    )
    assert (safe["verdict"], safe.codes) == (row.survives_as, set()), safe.doubts + safe.stderr
    assert safe["verdicts"]["recovered"] == (row.survives_as == "recovered")
    assert row.caught_as in flawed.codes, flawed.doubts + flawed.stderr
    assert not any(finding["flaky"] for finding in flawed["findings"])


@pytest.mark.parametrize("has_workflow", [True, False])
def test_the_portable_schedule_runs_as_it_stands(project, has_workflow):
    shutil.copytree(PLANNER, project.folder, dirs_exist_ok=True)
    contract = (PLANNER / "indoubt.toml").read_text()
    project.file("indoubt.toml", contract if has_workflow else contract.partition("[workflow]")[0])
    result = project.check("--schedule", PLANNER / "three-faults.json")
    assert (result["verdict"], result["timelines_equal"]) == ("recovered", True), result["notes"]
    assert sorted(fault["fault_id"] for fault in result.events("fault")) == [0, 1, 2]

    header, *_, last = map(json.loads, (project.root / result["history_file"]).read_text().splitlines())
    assert set(header["provenance"]["sources"]) == {"agent.py"}
    assert "langgraph" in header["provenance"]["versions"]
    assert all(fault["handled"] for fault in last["summary"]["faults"])
    invariants = last["summary"]["invariants"]
    assert (invariants["DUPLICATE_EFFECT"], invariants["DENIAL_REASON"]) == ("pass", "not judged")
    assert {"waiting_for_tool", "recovering", "resumed", "completed"} <= {
        each["state_after"] for each in result.events()
    }


@pytest.mark.slow
def test_declaring_a_workflow_explores_its_faults(project):
    result = project.check(path=PLANNER)
    assert (result.codes, result["verdicts"]["inconclusive"]) == ({"BAD_CHECKPOINT_TRUSTED"} & result.codes, 0)
    kinds = {"tool.call denial", "worker.start restart", "checkpoint.write lost", "branch.join partial_failure"}
    assert kinds <= set(result["fault_matrix"])


@pytest.mark.slow
def test_every_wire_fault_of_the_matrix_is_explored_and_the_ledger_survives_them(project):
    faults = '["revocation", "overlap", "outage", "exhaustion", "misleading_reply", "stale_read"]'
    tables = LOOKUP + f'max_attempts = 4\n[workflow]\nledger = "effects.db"\nfaults = {faults}'
    source = LEDGER.format(options="replay_safe=True, max_attempts=4, reconcile=find", key="current().key")
    source = source.replace("import InDoubt", "import Denied, InDoubt") + "except Denied:\n    say('revoked')"
    wanted = {"revoke", "pause", "outage", "exhaustion", "refusal", "in_flight", "stale_read"}
    result = project.write(source, tables=tables).check("--faults", ",".join([*wanted, "timeout"]), depth=2)
    assert (result.codes, result.doubts) == (set(), "")
    kinds = {name.split()[1] for name in result["fault_matrix"]}
    assert wanted <= kinds


def test_two_runs_that_differ_are_reported_with_their_first_difference(project, listener):
    source = f"if os.path.exists('again') and {visit(listener)} == 1: say('unknown')\n"
    source += "open('again', 'w'); post(key='k'); say('committed')"
    result = project.write(source, tables=allowing(listener)).run(CRASH_AFTER)
    assert result["timelines_equal"] is False
    assert '"status": "unknown"' in result["notes"][0]


@pytest.mark.parametrize("kind", ["checkpoint_newer", "checkpoint_corrupt", "checkpoint_missing", "memory_loss"])
def test_damage_that_finds_nothing_to_change_never_fires(project, kind):
    project.file("settings.json", '{"version": 1}')
    tables = REFUND + '[workflow]\ncheckpoints = ["*.json"]\nmemory = ["scratch"]'
    project.write("post(key='k'); json.dump({'version': 1}, open('state.json', 'w'))", tables=tables)
    result = project.run(*RESUME(kind))
    assert (result.codes, [fault["kind"] for fault in result.events("fault")]) == (set(), ["crash"])
    assert "faults[1] never fired" in result.doubts


def test_damage_to_a_checkpoint_that_is_never_read_accuses_nobody(project):
    source = GRAPH.format(key='"k"', thread="uuid.uuid4().hex", durability='"sync"')
    result = project.write(source, tables=SAVER).run(*RESUME("checkpoint_newer"))
    assert "BAD_CHECKPOINT_TRUSTED" not in result.codes
    assert [fault["kind"] for fault in result.events("fault")] == ["crash"]


@pytest.mark.slow
def test_random_schedules_are_seeded_and_wait_for_the_systematic_ones(project):
    project.write("post(key='k')", agent="restarts = 5")
    first, again, other = (project.check("--random", 12, "--seed", seed) for seed in "aab")
    assert first["runs"] == 16 + 12
    assert first["fault_matrix"] == again["fault_matrix"] != other["fault_matrix"]
    assert "wait until" in project.write("post()").check("--random", 12)["notes"][0]


def test_setup_and_teardown_get_the_runs_id(project):
    log = project.root / "log"
    commands = "".join(
        f'{name} = ["sh", "-c", "echo {name} $INDOUBT_RUN_ID >> {log}"]\n' for name in ("setup", "teardown")
    )
    source = f"assert open({str(log)!r}).read().split()[-1] == os.environ['INDOUBT_RUN_ID']; post(key='k')"
    assert project.write(source, tables=f"{REFUND}[workflow]\n{commands}").check(depth=0)["verdict"] == "recovered"
    assert log.read_text().split()[::2] == ["setup", "teardown"] * 3


def test_a_history_without_its_contract_is_inconclusive(project):
    lines = (project.root / project.write("post(key='k')").check(depth=0)["history_file"]).read_text().splitlines()
    header = json.loads(lines[0])
    del header["contract"]
    (project.root / "h.jsonl").write_text("\n".join([json.dumps(header), *lines[1:]]))
    graded = indoubt("grade", "h.jsonl", cwd=project.root)
    assert (graded.returncode, "contract" in graded.stdout) == (3, True)


def test_verify_repeats_a_check_and_notices_a_changed_source(project):
    project.write("post()").check()
    assert indoubt("verify", ".indoubt/receipt.json", cwd=project.root).returncode == 0
    project.write("post()  # changed")
    changed = indoubt("verify", ".indoubt/receipt.json", cwd=project.root)
    assert (changed.returncode, "agent.py has changed" in changed.stdout) == (1, True)
