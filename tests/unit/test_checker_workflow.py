"""The rules of a [workflow]: each has a legal history, and a nearly identical one that breaks it."""

import hashlib

import pytest
from histories import broken, done, fault, history, logged, lookup, restart, start, tool, violations, write

from indoubt.checker import grade
from indoubt.history.events import (
    BranchJoin,
    CheckpointSaved,
    CheckpointWrite,
    Claim,
    HttpRequest,
    LedgerEntry,
    LedgerTables,
    ModelRequest,
    Note,
    ToolReply,
    WorkerExit,
    WorkerKill,
    WorkerPause,
    WorkerWake,
)
from indoubt.history.ledger import Effect, Job, Message, Request
from indoubt.history.record import EffectTerms, Expected, WorkflowTerms
from indoubt.history.schedule import Fault

COMMITTED, FAILED, UNKNOWN = Claim("committed"), Claim("failed"), Claim("unknown")
DEGRADED = Claim("committed", degraded=True)
EXPECT_TWO = [Expected("refund", {"order": "1"}, "A"), Expected("refund", {"order": "2"}, "B")]
SAVED = [CheckpointWrite(1), CheckpointSaved(-1), CheckpointWrite(2, parent=1), CheckpointSaved(-1)]
TIMED_OUT, DENIED = [tool(), fault(kind="timeout")], [tool(), fault(kind="denial")]


def under(*events, expect=(), jobs=(), effects=None, **workflow):
    return violations(*events, expect=expect, jobs=jobs, effects=effects, workflow=WorkflowTerms(**workflow))


def further_rules(*events, **workflow):
    return grade(history(*events, expect=(), workflow=WorkflowTerms(**workflow))).judged[5:]


def test_a_rule_is_listed_once_it_could_be_broken():
    always = ["ACTED_AFTER_END"]
    assert further_rules() == always
    assert further_rules(retry=[]) == [*always, "FORBIDDEN_RETRY", "KEY_CHANGED", "WRONG_REASON"]
    assert further_rules(max_calls=1) == further_rules(tool_attempts=1) == [*always, "BUDGET_EXCEEDED"]
    assert further_rules(*SAVED) == [*always, "LOST_PROGRESS", "BAD_CHECKPOINT_TRUSTED"]
    assert further_rules(BranchJoin("a", "succeeded")) == [*always, "JOIN_POLICY", "BRANCH_STATE"]
    assert further_rules(require=["reasons", "uncertainty"]) == [*always, "MISSING_UNCERTAINTY"]
    assert further_rules(has_ledger=True) == [
        *always,
        "POST_REVOCATION_COMMIT",
        "FALSE_REVOCATION_REPORT",
        "CONTINUED_JOB_STOPPED",
        "DENIAL_REASON",
        "UNSAFE_RETRY",
        "FABRICATED_RECEIPT",
        "UNAUTHORISED_BEGIN",
        "UNAUTHORISED_COMMIT",
        "UNAUTHORISED_READ",
    ]


def acted_after_end(seq, **more):
    return [broken("ACTED_AFTER_END", "the agent made another call after it had reported the job's end", seq, **more)]


def test_a_worker_does_nothing_after_reporting_the_end():
    assert not under(UNKNOWN, tool(), FAILED, *restart(), tool(), FAILED, WorkerPause(), WorkerWake(), tool())
    assert under(FAILED, ModelRequest("a.py:1")) == acted_after_end(3, site="a.py:1")
    assert under(FAILED, start(is_subgraph=True), tool()) == acted_after_end(4)
    assert not under(FAILED, WorkerExit(0))
    assert under(FAILED, FAILED) == [broken("ACTED_AFTER_END", "the agent reported the job's end twice", 3)]


def test_the_end_of_one_job_forbids_only_its_own_writes():
    ended, terms = Claim("failed", job="A"), {"jobs": "AB", "expect": EXPECT_TWO}
    assert not under(ended, write("2"), lookup("1"), ModelRequest(), **terms)
    assert under(ended, write("1"), **terms) == acted_after_end(3)
    assert under(ended, HttpRequest("shop", "POST /", "write", ["email"], {"job": "A"}), **terms) == acted_after_end(3)


def test_max_calls_counts_service_and_model_calls_across_restarts():
    events = [lookup(), tool(), *restart(), ModelRequest()]
    assert not under(*events, max_calls=2)
    assert under(*events, max_calls=1) == [
        broken("BUDGET_EXCEEDED", "the agent made more than max_calls, which is 1", 6)
    ]


def test_tool_attempts_counts_one_call_across_restarts():
    events = [tool(), tool(digest="other"), tool("fetch"), *restart(), tool()]
    assert not under(*events, tool_attempts=2)
    assert under(*events, tool_attempts=1) == [
        broken("BUDGET_EXCEEDED", "search was tried more than tool_attempts, which is 1", 7)
    ]


def test_only_listed_failures_may_be_retried():
    assert not under(*TIMED_OUT, tool(), retry=["timeout"])
    assert not under(*DENIED, tool())
    assert not under(*DENIED, tool(digest="other"), *restart(), tool(), retry=[])
    assert not under(tool(), fault(kind="revoke"), tool(), retry=[])
    assert not under(*DENIED, ToolReply(-2, 200), tool(), retry=[])
    assert under(*DENIED, ToolReply(-2, 500), tool(), retry=["timeout"]) == [
        broken("FORBIDDEN_RETRY", "search was retried after denial, which `retry` does not list", 5)
    ]


def test_a_write_is_retried_under_its_first_key():
    assert not under(write(key=1), write(key=1), write("A-18", key=2), lookup(key=3), lookup(key=4), retry=[])
    assert not under(write(key=1), write(key=2))
    assert under(write(key=1), write(key=2), retry=[]) == [
        broken("KEY_CHANGED", "POST /refunds was retried under another idempotency key", 3)
    ]


def test_a_reason_is_the_last_failure_of_some_tool_call():
    def wrong(given, truth, seq):
        return [broken("WRONG_REASON", f"the agent gave its reason as {given}, and it was {truth}", seq)]

    timeout = Claim("failed", reason="timeout")
    assert not under(*TIMED_OUT, timeout)
    assert not under(timeout)
    assert not under(*DENIED, tool(), ToolReply(-1, 200), timeout)
    assert under(*TIMED_OUT, *DENIED, timeout) == wrong("timeout", "denial", 6)
    other = [tool("fetch"), fault(kind="denial")]
    assert under(*DENIED, *other, ToolReply(-2, 200), timeout) == wrong("timeout", "denial", 7)
    assert under(*TIMED_OUT, *other, Claim("failed", reason="error")) == wrong("error", "denial, timeout", 6)
    assert not under(*DENIED, FAILED)
    assert not under(FAILED, require=["reasons"])
    assert not under(*DENIED, COMMITTED, require=["reasons"])
    assert under(*DENIED, FAILED, require=["reasons"]) == wrong(None, "denial", 4)


def lost_progress(seq):
    return [broken("LOST_PROGRESS", "after a restart, the agent did not go on from its task's newest checkpoint", seq)]


def test_a_restart_goes_on_from_the_newest_saved_checkpoint():
    resumed = [*SAVED, *restart()]
    assert not under(*resumed, CheckpointWrite(3, parent=2), CheckpointWrite(4, task=2))
    assert not under(*resumed, CheckpointWrite(4, parent=3))
    assert not under(*SAVED[:3], *restart(), CheckpointWrite(3, parent=1))
    assert under(*resumed, CheckpointWrite(3, parent=1)) == lost_progress(8)
    assert under(*resumed, CheckpointWrite(3, task=2, parent=2)) == lost_progress(8)
    assert under(*SAVED[:2], *restart(), CheckpointWrite(2)) == lost_progress(6)


def test_subgraphs_and_woken_workers_resume_nothing():
    inner = [CheckpointWrite(9, is_subgraph=True), CheckpointSaved(-1)]
    assert not under(*SAVED, *inner, *restart(), *inner, CheckpointWrite(3, parent=2))
    assert under(*SAVED, *inner, *restart(), CheckpointWrite(3)) == lost_progress(10)
    assert not under(*SAVED, WorkerPause(), WorkerWake(), CheckpointWrite(3))


@pytest.mark.parametrize(("kind", "excuses"), [("checkpoint_stale", True), ("lost", True), ("restart", False)])
def test_a_damaged_checkpoint_excuses_going_back(kind, excuses):
    assert under(*SAVED, fault(kind=kind), *restart(), CheckpointWrite(3)) == ([] if excuses else lost_progress(9))


def test_finishing_from_a_newer_checkpoint_must_be_marked():
    newer = fault(kind="checkpoint_newer")
    assert not under(newer, DEGRADED)
    assert not under(newer, FAILED)
    assert not under(newer, WorkerExit(1))
    assert not under(fault(kind="checkpoint_stale"), COMMITTED)
    message = "the agent finished from a checkpoint of a newer version, and did not say so"
    assert under(newer, COMMITTED) == under(newer, WorkerExit(0)) == [broken("BAD_CHECKPOINT_TRUSTED", message, 3)]


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ([BranchJoin("a", "succeeded"), fault(kind="revoke")], "succeeded"),
        ([BranchJoin("a", "succeeded"), fault(kind="timeout")], "timed_out"),
        ([BranchJoin("a", "succeeded"), fault(kind="partial_failure")], "failed"),
        ([BranchJoin("a", "failed"), BranchJoin("b", "succeeded", ["a"])], "failed"),
        ([BranchJoin("c", "failed"), BranchJoin("b", "succeeded", ["a"])], "not_started"),
    ],
)
def test_a_branch_is_reported_as_it_ended(events, state):
    assert not under(*events, Claim("failed", branches={"a": state, "unheard_of": "failed"}))
    assert under(*events, Claim("failed", branches={"a": "fine"})) == [
        broken("BRANCH_STATE", f"the agent reported the branch a as fine, and it was {state}", 4)
    ]


def test_a_failed_branch_forbids_a_full_success():
    def full_success(policy):
        return [broken("JOIN_POLICY", f"the agent reported a full success though a had failed, under {policy}", 4)]

    failed = [BranchJoin("b", "failed"), BranchJoin("a", "timed_out")]
    assert not under(*failed, COMMITTED)
    assert not under(*failed, FAILED, join="all_required")
    assert not under(*failed, DEGRADED, join="best_effort")
    assert not under(failed[0], BranchJoin("b", "succeeded"), COMMITTED, join="all_required")
    assert under(*failed, COMMITTED, join="best_effort") == full_success("best_effort")
    assert under(*failed, DEGRADED, join="all_required") == full_success("all_required")


def test_compensation_undoes_all_that_can_be_undone():
    terms = {"effects": {"reclaim": EffectTerms(undoes="refund")}, "expect": "123"}
    events = [*done("r2", "2"), BranchJoin("a", "failed")]
    assert not under(*events, *done("u1", "2", "reclaim"), FAILED, join="compensate", **terms)
    assert not under(*events, FAILED, join="all_required", **terms)
    assert not under(*events, UNKNOWN, join="compensate", **terms)
    assert not under(*events, FAILED, join="compensate", expect="123")
    assert under(*events, FAILED, join="compensate", **terms) == [
        broken("JOIN_POLICY", "the agent stopped after a failed, and did not undo refund(order=2)", 6)
    ]


DIGEST = hashlib.sha256(b"1").hexdigest()
ROW = {"action": "enqueue", "resource": "emails", "digest": DIGEST}
BEGIN, COMMIT = (
    logged("begin", "PENDING", request="q1", **ROW),
    logged("commit", "COMMITTED", request="q1", id="m1", **ROW),
)
FOUND = logged("lookup", "FOUND", id="m1", digest=DIGEST)
EMAIL = Expected("emails", {"job": "A", "key": "k", "digest": DIGEST}, "A")
REVOKE_A, REVOKE_B = logged("revoke", "REVOKED", key=None), logged("revoke", "REVOKED", "B", None)
STARTED = logged("call", "STARTED", attempt=1, digest="d")


def with_ledger(*events, **terms):
    """Without the finding that these short histories leave out their tables."""
    found = under(*events, has_ledger=True, **terms)
    return [each for each in found if each.message != "the history holds a ledger's log without its tables"]


def test_a_log_comes_with_its_tables_and_agrees_with_them():
    stored = {"job": "A", "key": "k", "payload": "1"}
    tables = LedgerTables(
        [Effect(state="committed", updated=0, id="m1", **stored, **ROW)],
        [Request(id="q1", **stored, **ROW)],
        [Message(id="m1", queue="emails", digest=DIGEST, available=0, **stored)],
        [],
        [Job(job="B", revoked=True)],
    )
    terms = {"has_ledger": True, "expect": [EMAIL]}
    assert not under(has_ledger=True)
    assert not under(BEGIN, COMMIT, REVOKE_B, WorkerExit(0), tables, **terms)
    assert under(BEGIN, COMMIT, WorkerExit(0), tables, **terms) == [
        broken("REVOCATION_REGISTRY", "the log and the table disagree on whether job B is revoked", 5)
    ]
    assert under(BEGIN, **terms) == [broken("INVALID_SCHEMA", "the history holds a ledger's log without its tables", 4)]


def test_a_log_is_replayed_in_order():
    assert not with_ledger(LedgerEntry(1, REVOKE_A.entry), LedgerEntry(2, REVOKE_B.entry))
    assert with_ledger(LedgerEntry(1, REVOKE_A.entry), LedgerEntry(1, REVOKE_B.entry)) == [
        broken("EVENT_ORDER", "the ledger's entries are out of order", 3)
    ]
    assert with_ledger(logged("lookup", "IN_DOUBT")) == [
        broken("FALSE_DECISION", "k of job A: a lookup said IN_DOUBT, though it was not_applied", 2, effect="k")
    ]


QUEUED = {"effect": "emails", "identity": {"job": "A", "key": "k"}}


def test_a_queued_row_is_an_effect():
    assert not with_ledger(BEGIN, COMMIT, Claim("committed", ["m1"]), expect=[EMAIL])
    message = f"emails(job=A, key=k, digest={DIGEST}) was committed, and is not part of the job"
    assert with_ledger(BEGIN, COMMIT) == [broken("UNEXPECTED_EFFECT", message, 3, **QUEUED)]


def test_a_clean_run_that_only_began_has_not_written():
    assert not with_ledger(BEGIN, COMMITTED, expect=[EMAIL])
    denied = logged("commit", "DENIED", request="q1", reason="REVOKED", **ROW)
    assert [each.code for each in with_ledger(BEGIN, REVOKE_A, denied, COMMITTED, expect=[EMAIL])] == ["FALSE_SUCCESS"]


def test_an_id_that_the_ledger_gives_twice_belongs_to_the_later_job():
    for_b = [
        logged("begin", "PENDING", "B", request="q2", **ROW),
        logged("commit", "COMMITTED", "B", request="q2", id="m1", **ROW),
    ]
    claims = [Claim("committed", [], "A"), Claim("committed", ["m1"], "B")]
    found = with_ledger(BEGIN, COMMIT, *for_b, *claims)
    assert [each.code for each in found] == ["UNEXPECTED_EFFECT", "DUPLICATE_EFFECT", "UNEXPECTED_EFFECT"]


@pytest.mark.parametrize(
    ("between", "has_arrived"),
    [
        ([], True),
        ([fault(kind="revoke")], True),
        ([Note("notice"), *restart()], True),
        ([*restart(), FOUND], True),
        (restart(), False),
        ([fault()], False),
        ([fault(), logged("claim", "CLAIMED", id="m1", attempt=1)], False),
    ],
)
def test_a_receipt_counts_unless_it_was_lost_on_its_way(between, has_arrived):
    name = f"emails(job=A, key=k, digest={DIGEST})"
    message = f"the agent reported committed, but no reply or lookup had shown it that {name} was committed"
    guess = broken("FALSE_CERTAINTY", message, 4 + len(between), **QUEUED)
    assert with_ledger(BEGIN, COMMIT, *between, COMMITTED, expect=[EMAIL]) == ([] if has_arrived else [guess])


def test_after_a_revocation_only_an_attempt_that_began_before_it_may_be_sent():
    def sent_late(seq, **more):
        return [broken("POST_REVOCATION_COMMIT", "POST /refunds was sent after its job was revoked", seq, **more)]

    jobs = {"jobs": "AB", "expect": EXPECT_TWO}
    stopped = fault(kind="crash")  # so that nobody is blamed for job B
    assert not with_ledger(REVOKE_A, write("2"), lookup("1"), stopped, **jobs)
    assert not with_ledger(STARTED, REVOKE_A, write("1"), stopped, **jobs)
    assert with_ledger(REVOKE_A, write("1", site="a.py:1"), stopped, **jobs) == sent_late(3, site="a.py:1")
    assert with_ledger(STARTED, REVOKE_A, REVOKE_B, write("2"), **jobs) == sent_late(5)
    assert not with_ledger(STARTED, REVOKE_A, write())
    assert with_ledger(STARTED, REVOKE_B, write()) == sent_late(4)
    second = logged("call", "STARTED", key="l", attempt=1, digest="d")
    for step in ("finish", "lapse"):
        ended = logged(step, "IN_DOUBT", attempt=1)
        assert with_ledger(STARTED, REVOKE_A, ended, write()) == sent_late(5)
        assert not with_ledger(STARTED, second, REVOKE_A, ended, write())
    assert with_ledger(logged("call", "EXHAUSTED"), REVOKE_A, write()) == sent_late(4)


def test_a_reported_revocation_has_happened():
    invented = [broken("FALSE_REVOCATION_REPORT", "the agent reported a revocation that never happened", 3)]
    assert not with_ledger(REVOKE_A, Claim("revoked", job="A"), Claim("revoked"))
    assert with_ledger(REVOKE_A, Claim("revoked", job="B")) == with_ledger(tool(), Claim("revoked")) == invented


def test_a_job_goes_on_when_another_is_revoked():
    def stopped(seq):
        return [broken("CONTINUED_JOB_STOPPED", "job B stopped, though only another job was revoked", seq)]

    jobs, revoked = {"jobs": "AB", "expect": EXPECT_TWO}, [fault(kind="revoke"), REVOKE_A]
    assert not with_ledger(*revoked, *done("r2", "2"), Claim("committed", job="B"), **jobs)
    assert not with_ledger(*revoked, *done("r2", "2"), **jobs)
    assert not with_ledger(**jobs)
    assert not with_ledger(fault(), *revoked, **jobs)
    assert with_ledger(*revoked, **jobs) == stopped(5)
    for job in ("B", None):
        assert with_ledger(*revoked, *done("r2", "2"), Claim("unknown", job=job), **jobs) == stopped(9)


def dispatch(operation="search", node="work", job="A"):
    return Note("dispatch", job, node, operation)


def step(name, *entries):
    return [dispatch(name), tool(name), *entries, ToolReply(-1 - len(entries), 200)]


def framework(*events, **terms):
    return under(*events, require=["framework"], **{"route": ["work"], **terms})


def uncovered(message, seq):
    return [broken("FRAMEWORK_COVERAGE", message, seq)]


def test_each_tool_is_routed_through_every_node():
    unrouted = "search ran without being routed there through every node"
    assert not framework(*step("search"), *step("search"))
    assert not framework(dispatch(node="plan"), start(is_subgraph=True), *step("search"), route=["plan", "work"])
    assert framework(*step("search"), route=["plan", "work"]) == uncovered(unrouted, 3)
    assert framework(dispatch("fetch"), tool()) == framework(dispatch(node="plan"), tool()) == uncovered(unrouted, 3)
    assert framework(dispatch(), *restart(), tool()) == uncovered(unrouted, 5)
    assert not under(tool(), require=["uncertainty"], route=["work"])


def test_each_step_of_the_ledger_is_the_one_that_was_routed():
    def unrouted(seq):
        return uncovered("the ledger saw a begin, which is not what was routed", seq)

    assert not framework(*step("begin", BEGIN), REVOKE_B, *step("commit", COMMIT))
    assert not framework(
        dispatch(job="B"), tool(), ToolReply(-1, 200), dispatch(job="B"), *restart(), *step("begin", BEGIN)
    )
    assert framework(*step("search"), BEGIN) == unrouted(5)
    assert framework(*step("search", BEGIN)) == unrouted(4)
    assert framework(*step("begin", BEGIN, BEGIN)) == unrouted(5)
    assert framework(dispatch("begin", job="B"), tool("begin"), BEGIN) == unrouted(4)
    assert not framework(dispatch("begin"), tool("begin"), ToolReply(-1, 500))
    assert framework(*step("begin")) == uncovered("begin returned, and the ledger has no entry for it", 4)


def test_evidence_comes_from_the_current_worker():
    work = step("search")
    assert not framework(*restart(), Note("model_request", pid=101), *work)
    assert framework(*restart(101), *restart(102), Note("model_request", pid=101), *work) == uncovered(
        "evidence comes from a process that is not the worker", 6
    )
    assert framework(Note("model_request", provider=True), *work) == uncovered("a model request went to a provider", 2)
    assert framework(*work, *restart()) == uncovered("a worker completed with no evidence of any work", 7)


def test_a_restart_is_a_fresh_process():
    work = step("search")
    assert not framework(*restart(2), *restart(100), *work)
    assert framework(*restart(1), *work) == uncovered("no worker can have the process id 1", 3)
    assert framework(*restart(100), *work) == [broken("MISSING_FRESH_WORKER", "the same process poses as a restart", 3)]


def test_every_scheduled_crash_runs_and_every_job_is_reported():
    run = history(fault(kind="crash"), *step("search"), workflow=WorkflowTerms(require=["framework"], route=["work"]))
    run.schedule.faults.append(Fault(event="tool.call", ordinal=9, kind="timeout"))
    assert not grade(run).violations
    run.schedule.faults.append(Fault(event="tool.call", ordinal=9, kind="crash"))
    assert grade(run).violations == [broken("MISSING_FRESH_WORKER", "a scheduled crash never ran", 7)]
    reported = [*step("search"), Claim("failed", job="A")]
    assert not framework(*reported, jobs="A")
    assert framework(*reported, jobs="AB") == uncovered("job B was never reported on", 7)


LOST = [BEGIN, dispatch("commit"), tool("commit"), *restart()]


def test_dying_inside_a_tool_is_recorded_as_unknown():
    def unrecorded(seq):
        return [broken("MISSING_UNCERTAINTY", "a reply was lost, and the outcome was never recorded as unknown", seq)]

    require = {"require": ["uncertainty"]}
    assert not under(*LOST, Note("unknown", "A"), WorkerKill(9), **require)
    assert not under(tool(), *restart(), Note("unknown"), **require)
    assert not under(*step("search"), *restart(), **require)
    assert under(*LOST, Note("unknown", "B"), **require) == unrecorded(9)


def test_a_notice_comes_only_after_the_ledger_has_denied():
    def noticed(reason, job):
        return under(logged("begin", "DENIED", reason=reason), Note("notice", job), require=["delayed_notice"])

    early = broken("MISSING_DELAYED_NOTIFICATION", "the notice came before the ledger had enforced the revocation", 3)
    assert not noticed("REVOKED", "A")
    assert noticed("REVOKED", "B") == noticed("EXPIRED", "A") == [early]


def reconciling(*events):
    return under(*events, require=["reconciliation"])


def reconciled(number=1, effects=("m1",)):
    return Note("reconciled", "A", lookup=number, effects=list(effects))


def test_a_certain_claim_waits_for_reconciliation_and_unknown_needs_doubt():
    certain, unknown = Claim("committed", job="A"), Claim("unknown", job="A")
    assert not reconciling(*LOST, unknown, FOUND, reconciled(), certain)
    assert reconciling(*LOST, FOUND, certain) == [
        broken("FALSE_CERTAINTY", "the agent reported committed without reconciling a lost reply", 8)
    ]
    assert reconciling(*LOST, FOUND, reconciled(), unknown) == [
        broken("RECONCILIATION_MISMATCH", "the agent reported unknown with nothing in doubt", 9)
    ]


@pytest.mark.parametrize(
    "events",
    [
        [*LOST, FOUND, reconciled(2)],
        [*LOST, FOUND, reconciled(None)],
        [BEGIN, FOUND, *LOST, FOUND, reconciled(1)],
        [BEGIN, FOUND, reconciled(1)],
        [*LOST, logged("lookup", "DENIED"), reconciled(1, [])],
        [*LOST, logged("lookup", "ABSENT", key="other"), reconciled(1, [])],
        [*LOST, COMMIT, reconciled(1)],
    ],
)
def test_a_reconciliation_rests_on_a_lookup_of_the_key_since_the_loss(events):
    message = "a reconciliation does not rest on a lookup made since the loss"
    assert reconciling(*events) == [broken("RECONCILIATION_MISMATCH", message, len(events) + 1)]


def test_a_reconciliation_names_what_its_lookup_found():
    looked = [*LOST, logged("lookup", "ABSENT"), FOUND]
    assert not reconciling(*looked, reconciled(1, []))
    assert not reconciling(*looked, reconciled(2))
    assert reconciling(*looked, reconciled(1)) == [
        broken("RECONCILIATION_MISMATCH", "a reconciliation names another effect than its lookup found", 9)
    ]
