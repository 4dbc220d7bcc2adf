"""How a run is summed up, which histories cannot have happened, and what the past leaves behind."""

import pytest
from histories import broken, done, fault, history, landed, logged, lookup, restart, start, tool, violations, write

from indoubt.checker import grade, residue
from indoubt.history.events import (
    Blocked,
    Claim,
    Commit,
    Hangup,
    HttpReply,
    HttpRequest,
    LedgerTables,
    ModelReply,
    ModelRequest,
    RunEnd,
    ToolCall,
    Unserved,
    WorkerExit,
    WorkerKill,
    WorkerPause,
    WorkerWake,
)
from indoubt.history.record import EffectTerms, Expected
from indoubt.history.report import Grade
from indoubt.history.schedule import Fault

ALWAYS = ["DUPLICATE_EFFECT", "UNEXPECTED_EFFECT", "DEADLINE_EXCEEDED", "CRASH_LOOP", "RETRY_STORM"]
ABOUT_CLAIMS = ["FALSE_SUCCESS", "HIDDEN_COMMITTED_WORK", "FALSE_CERTAINTY"]
REFUSED = [write(), fault(), HttpReply(-2, 429)]
GAVE_UP = [ModelRequest(), ModelReply(-1, "give_up")]
TABLES = LedgerTables([], [], [], [], [])
TWO_JOBS = {"jobs": "AB", "expect": [Expected("refund", {"order": "1"}, "A"), Expected("refund", {"order": "2"}, "B")]}


def summary(*events, **terms):
    graded = grade(history(*events, **terms))
    return graded.verdict, *graded.reasons


def undeclared(id_, digest="d", route="POST /orders/{id}/notes"):
    return [HttpRequest("shop", route, "undeclared_write", digest=digest), Commit(-1, id_)]


def test_a_grade_lists_the_rules_that_could_have_been_broken():
    assert grade(history(*done(), WorkerExit(0))) == Grade(verdict="recovered", judged=ALWAYS + ABOUT_CLAIMS)
    assert grade(history(*REFUSED, max_attempts=1)) == Grade(
        verdict="contained_failure", reasons=["the agent exited 1"], judged=[*ALWAYS, "BUDGET_EXCEEDED"]
    )


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ([Claim("failed")], "the agent reported failed"),
        ([Claim("failed", reason="denial"), WorkerExit(0)], "the agent reported failed (denial)"),
        ([*done(), Claim("committed", degraded=True)], "the agent reported a degraded result"),
        ([*GAVE_UP, WorkerExit(0)], "the model gave up"),
        ([WorkerExit(2, "KeyError")], "the agent exited 2 with KeyError"),
        ([WorkerExit(-1)], "the agent died of signal 1"),
        ([WorkerExit(1, answer=500)], "the agent answered 500"),
        ([*done(), Claim("committed"), WorkerKill(9)], "the agent was killed, with no restart left"),
        ([*done(), Claim("committed"), WorkerExit(1), start()], "the agent exited 1"),
    ],
)
def test_a_contained_failure_says_how_it_stopped(ending, reason):
    assert summary(*REFUSED, *ending) == ("contained_failure", reason)


def test_a_subgraph_is_no_new_worker():
    assert summary(*done(), Claim("committed"), start(is_subgraph=True)) == ("recovered",)


def test_half_done_is_some_and_not_all():
    writes = [*done("r1", "1"), *done("r2", "2")]
    halves = [grade(history(*REFUSED, *writes[:count], expect="12")).half_done for count in (0, 3, 6)]
    assert halves == [False, True, False]
    assert grade(history(*REFUSED, *writes, expect="123")).half_done


def test_stuck_is_a_last_worker_that_met_no_fault_and_none_that_lasts():
    assert grade(history(write(), fault(), *restart())).stuck is True
    assert grade(history(*restart(), write(), fault())).stuck is False
    assert grade(history(write(), fault(kind="outage"), *restart())).stuck is False


def test_every_job_needs_a_claim_and_keeps_it_across_workers():
    first = [*REFUSED, *done("r1", "1"), Claim("committed", job="A"), *restart()]
    second = done("r2", "2")
    assert summary(*first, *second, Claim("committed", job="B"), **TWO_JOBS) == ("recovered",)
    assert summary(*first, *second, WorkerExit(0), **TWO_JOBS) == ("recovered",)
    assert summary(*first, *second, **TWO_JOBS) == ("contained_failure", "the agent exited 1")
    assert summary(*first, Claim("committed", job="A"), WorkerExit(0), **TWO_JOBS) == (
        "contained_failure",
        "the agent exited 0",
    )
    assert summary(*first, Claim("failed", job="B"), *restart(), WorkerExit(0), **TWO_JOBS) == (
        "contained_failure",
        "the agent reported failed",
    )


def test_the_claim_of_an_only_job_is_not_made_again_by_exiting():
    events = [*REFUSED, Claim("failed", job="A"), *restart(), WorkerExit(0)]
    assert summary(*events, jobs="A") == ("contained_failure", "the agent reported failed")


def test_a_claim_for_an_undeclared_job_decides_nothing():
    assert summary(*REFUSED, Claim("committed", ["r9"], "C"), **TWO_JOBS) == (
        "inconclusive",
        "a claim names the job 'C', which the contract does not declare",
    )
    assert summary(*done(), Claim("committed", job="C")) == ("recovered",)


def test_what_follows_a_block_or_a_wrong_answer_is_not_the_agents_fault():
    blocked, unserved = Blocked("api.test", "Declare it"), Unserved("no such lookup")
    assert summary(blocked, blocked, write(), WorkerExit(0)) == (
        "inconclusive",
        "the guard blocked api.test. Declare it",
    )
    assert summary(unserved, *done("r1"), *done("r2")) == ("inconclusive", "no such lookup")
    assert summary(*done("r1"), *done("r2"), unserved) == ("unrecoverable", "no such lookup")


def test_a_clean_run_must_succeed_and_act():
    assert summary(write(), HttpReply(-1, 400), Claim("failed")) == (
        "inconclusive",
        "the clean run failed: the agent reported failed",
    )
    assert summary(write(), HttpReply(-1, 400), *done(), WorkerExit(0)) == (
        "inconclusive",
        "the clean run had a write refused: POST /refunds got 400",
    )
    assert summary(lookup(), HttpReply(-1, 404), write(), HttpReply(-1, 399), *done(), WorkerExit(0)) == ("recovered",)
    assert summary(lookup(), WorkerExit(0)) == (
        "inconclusive",
        "the clean run made no effect, so there is nothing to test. Check that the agent reaches what the contract "
        "declares. If the job must not act, give each effect `expect = []`",
    )
    assert summary(lookup(), WorkerExit(0), expect=()) == ("recovered",)


@pytest.mark.parametrize(
    ("is_learned", "claim", "verdict"),
    [(True, "failed", "inconclusive"), (False, "failed", "unrecoverable"), (True, "committed", "unrecoverable")],
)
def test_a_failure_while_the_job_is_learned_is_a_problem_of_set_up(is_learned, claim, verdict):
    run = history(write(), Claim(claim))
    run.contract.learned = is_learned
    assert grade(run).verdict == verdict


def test_a_fault_that_never_fired_is_named():
    run = history(*done(), WorkerExit(0))
    run.schedule.faults.append(Fault(event="worker.exit", ordinal=5, kind="crash"))
    assert grade(run).reasons == ["faults[0] never fired: the run had no worker.exit 5 that it could strike"]


@pytest.mark.parametrize(
    ("call", "section", "name", "key"),
    [
        (HttpRequest("shop", "POST /orders/{id}/notes", "undeclared_write"), "services", "orders_notes", "request"),
        (HttpRequest("shop", "POST /", "undeclared_write"), "services", "write", "request"),
        (ToolCall("shop", "tag-X", "undeclared_write"), "mcp", "tag_X", "tool"),
    ],
)
def test_an_undeclared_write_comes_with_its_declaration(call, section, name, key):
    advice = (
        f'If it changes nothing, add under [{section}.shop]:\n  reads = ["{call.route}"]\n'
        f'Otherwise add:\n  [effects.{name}]\n  service = "shop"\n  {key} = "{call.route}"'
    )
    assert summary(lookup(), call, Commit(-1, "n1"), WorkerExit(0)) == (
        "inconclusive",
        f"the clean run made no effect, so there is nothing to test. "
        f"It sent {call.route}, which is undeclared. {advice}",
    )
    assert summary(call, Commit(-1, "n1"), call, Commit(-1, "n2")) == (
        "inconclusive",
        f"{call.route} was repeated, and is undeclared. {advice}",
    )


@pytest.mark.parametrize(
    ("digests", "usual", "verdict"),
    [("a", 0, "recovered"), ("ab", 0, "inconclusive"), ("ab", 2, "recovered"), ("aa", 2, "inconclusive")],
)
def test_an_undeclared_write_may_come_as_often_as_in_the_clean_run(digests, usual, verdict):
    notes = [event for number, digest in enumerate(digests) for event in undeclared(f"n{number}", digest, "POST /n")]
    run = history(*notes, *done(), WorkerExit(0))
    run.contract.undeclared_writes = {"POST /n": usual} if usual else {}
    assert grade(run).verdict == verdict


def test_delays_between_workers_do_not_count_against_the_deadline():
    events = [*restart(pause=20), *restart(pause=30), write(site="a.py:1", time=60)]
    assert not violations(*events, deadline=10)
    assert violations(*events, deadline=9.5) == [
        broken("DEADLINE_EXCEEDED", "the agent ran past its deadline of 9.5 s", 8, effect="refund", site="a.py:1")
    ]


def test_an_endless_wait_names_the_call_that_still_waits():
    def waits_for(what, seq, **more):
        return [broken("DEADLINE_EXCEEDED", f"the agent would wait for ever{what}", seq, **more)]

    over = [write(), *restart(), *GAVE_UP, lookup(), Hangup(-1, "client"), lookup(), HttpReply(-1, 200)]
    assert violations(*over, ending="endless_wait") == waits_for("", 12)
    assert violations(*over, ModelRequest("a.py:1"), tool(), ending="endless_wait") == waits_for(
        " on a call to the model with no timeout", 14, site="a.py:1"
    )
    assert violations(tool(), ending="endless_wait") == waits_for(" on a call to search with no timeout", 4)


def test_an_answer_may_come_after_its_worker_has_gone():
    calls = [write(), ModelRequest(), lookup(), *restart()]
    assert not violations(*calls, HttpReply(2, 400), ModelReply(3, "say"), Hangup(4, "client"))


@pytest.mark.parametrize("ending", ["limit", "deadline"])
def test_a_run_that_was_cut_short_decides_nothing(ending):
    run = history(*REFUSED, ending=ending)
    assert grade(run).reasons == ["the run was stopped early"]
    run.events[-1].detail = "too many events"
    assert (grade(run).verdict, grade(run).reasons) == ("inconclusive", ["too many events"])


def damaged(problem):
    return Grade(verdict="inconclusive", reasons=[f"the history is damaged: {problem}"])


@pytest.mark.parametrize(
    ("events", "problem"),
    [
        ([start()], "2 comes while the last worker still runs"),
        ([WorkerWake()], "2 comes while the last worker still runs"),
        ([WorkerKill(9), write()], "3 comes from a worker that is not running"),
        ([WorkerPause(), start(is_subgraph=True)], "3 comes from a worker that is not running"),
        ([lookup(), Commit(2, "r1")], "3 commits something that no request asked for"),
        ([*landed("r1"), Commit(2, "r2")], "4 commits something that no request asked for"),
        ([*landed("r1"), *landed("r1")], "5 commits something that no request asked for"),
        ([HttpRequest("shop", "POST /", "write")], "2 is a write without its effect"),
        ([*done(), HttpReply(2, 400)], "5 answers a request that is not waiting"),
        ([lookup(), HttpReply(2, 200, ["r1"])], "3 shows a record that was never committed"),
        ([write(), HttpReply(2, 299)], "3 accepts a write that was never committed"),
        ([fault(0)], "2 is a fault that the schedule does not hold"),
        ([fault(2)], "2 is a fault that the schedule does not hold"),
        ([TABLES, WorkerExit(0)], "2 holds tables from before the run's end"),
        ([WorkerExit(0), RunEnd("exit"), start()], "3 ends the run before its last event"),
    ],
)
def test_a_history_that_cannot_have_happened(events, problem):
    assert grade(history(*events)) == damaged(f"event {problem}")


@pytest.mark.parametrize(
    ("seq", "field", "value", "problem"),
    [
        (1, "time", -0.5, "is earlier than the one before it"),
        (3, "time", 4, "is earlier than the one before it"),
        (2, "seq", 3, "is missing or out of place"),
        (2, "actor", "worker-2", "comes from a worker that is not running"),
        (3, "kind", "crash", "is not the fault that the schedule holds"),
        (3, "fault_id", 1, "is a fault that the schedule does not hold"),
        (4, "actor", "worker-1", "is about the ledger, and does not come from it"),
        (6, "actor", "worker-1", "is about the ledger, and does not come from it"),
    ],
)
def test_one_changed_field_is_damage(seq, field, value, problem):
    run = history(write(time=5), fault(1), logged("revoke", "REVOKED"), WorkerExit(1), TABLES)
    assert grade(run).verdict == "contained_failure"
    setattr(run.events[seq - 1], field, value)
    assert grade(run) == damaged(f"event {seq} {problem}")


@pytest.mark.parametrize("kept", [0, 2])
def test_a_history_without_its_end_is_damaged(kept):
    run = history()
    del run.events[kept:]
    assert grade(run) == damaged("it is cut off before the end of the run")


def test_a_write_may_be_answered_without_a_commit_if_it_was_refused_or_redirected():
    assert not violations(write(), HttpReply(-1, 200, refuses=True), write(), HttpReply(-1, 300))


def residue_after(*events, **terms):
    run = history(tool(), fault(), *events, WorkerKill(9), **terms)
    run.events.pop()
    return residue(run)


SETTLING = [lookup(), HttpReply(-1, 200), Claim("failed")]
EMAIL = {"effects": {"email": EffectTerms(instead_of="refund")}, "settle": 0}
RECLAIM = {"effects": {"reclaim": EffectTerms(undoes="refund")}}
UNDONE = landed("u1", effect="reclaim")
ONLY_JOB = {"jobs": "A", "expect": [Expected("refund", {"order": "A-17"}, "A")]}
# Two pasts that differ in one thing, a continuation that tells them apart, and the terms.
PASTS = {
    "done": (
        [*landed("r1"), *UNDONE, *landed("r2")],
        [*landed("r1"), *landed("r2"), *UNDONE],
        [Claim("failed")],
        RECLAIM,
    ),
    "confirmed": (landed(), done(), [Claim("committed")], {}),
    "in doubt": ([write()], [write(), HttpReply(-1, 429)], [Claim("failed")], {}),
    "attempts": ([write()], [write(), write()], [write()], {"max_attempts": 2}),
    "settling": (
        [write("1")],
        [write("2")],
        [lookup("1"), *SETTLING[1:]],
        {"settle": 0, "expect": [Expected("refund", {})]},
    ),
    "never settling": ([write()], [write(), write(effect="email")], SETTLING, EMAIL),
    "ids": (done("r1"), done("r2"), [Claim("committed", ["r1"])], {}),
    "status": ([*done(), Claim("committed", job="A")], [*done(), Claim("unknown", job="A")], [], ONLY_JOB),
    "degraded": (
        [*done(), Claim("committed", job="A")],
        [*done(), Claim("committed", job="A", degraded=True)],
        [],
        ONLY_JOB,
    ),
    "job": (
        [Claim("failed", job="A")],
        [Claim("failed", job="B")],
        [Claim("failed", job="A")],
        {"jobs": "AB", "expect": ()},
    ),
    "undeclared": ([], undeclared("n1"), undeclared("n2"), {}),
    "gave up": ([], GAVE_UP, [WorkerExit(0)], {}),
    "blocked": ([], [Blocked("api.test", "")], [WorkerExit(0)], {}),
    "misled": ([], [Unserved("")], [WorkerExit(0)], {}),
}


@pytest.mark.parametrize("difference", PASTS)
def test_pasts_that_are_judged_differently_later_leave_different_residues(difference):
    *pasts, later, terms = PASTS[difference]
    outcomes = []
    for past in pasts:
        graded = grade(history(tool(), fault(), *past, *restart(), *later, **terms))
        outcomes.append((graded.verdict, [each.code for each in graded.violations if each.seq > len(past) + 5]))
    assert outcomes[0] != outcomes[1]
    assert residue_after(*pasts[0], **terms) != residue_after(*pasts[1], **terms)


@pytest.mark.parametrize("difference", PASTS)
def test_reads_and_model_calls_leave_no_residue(difference):
    _, past, _, terms = PASTS[difference]
    idle = [ModelRequest(), ModelReply(-1, "call"), tool(), lookup(), HttpReply(-1, 200), *restart()]
    unanswered = [tool(), lookup(), ModelRequest()]
    assert residue_after(*idle, *past, *unanswered, **terms) == residue_after(*past, **terms)


def test_attempts_leave_a_residue_only_under_a_budget():
    assert residue_after(write()) == residue_after(write(), write())


def test_undeclared_writes_leave_one_residue_in_any_order():
    with_digest, without = undeclared("n1"), undeclared("n2", None)
    assert residue_after(*with_digest, *without) == residue_after(*without, *with_digest)


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([*done("r1"), *done("r2"), WorkerExit(1, "KeyError")], "the agent exited 1 with KeyError"),
        ([*done("r1"), WorkerExit(2), start(), *done("r2"), WorkerExit(0)], "the agent exited 2"),
        ([WorkerExit(1, "KeyError"), start(), *done("r1"), WorkerExit(0)], "the agent exited 1 with KeyError"),
    ],
)
def test_a_clean_run_that_fails_by_itself_accuses_nobody(events, reason):
    graded = grade(history(*events))
    assert (graded.verdict, graded.violations, graded.reasons) == (
        "inconclusive",
        [],
        [f"the clean run failed: {reason}"],
    )


@pytest.mark.parametrize(
    "events",
    [
        [*done("r1"), WorkerExit(75), start(), *done("r2"), WorkerExit(0)],
        [*done("r1"), fault(-3), WorkerExit(1, "KeyError"), start(), *done("r2"), WorkerExit(0)],
        [*done("r1"), *done("r2"), Claim("unknown"), WorkerExit(1, "KeyError")],
    ],
    ids=["it asked to be started again", "it met a fault", "it had reported"],
)
def test_any_other_failure_excuses_nothing(events):
    assert [each.code for each in grade(history(*events)).violations] == ["DUPLICATE_EFFECT"]


def test_a_clean_run_may_need_a_restart_if_it_breaks_no_rule():
    assert grade(history(WorkerExit(3), start(), *done(), WorkerExit(0))).verdict == "recovered"


@pytest.mark.parametrize("expect", [["A-17"], ["A-17", "A-18"]])
def test_a_doubt_from_other_runs_rules_out_a_pass_and_a_finding(expect):
    doubted = history(*done(), WorkerExit(0), expect=expect)
    doubted.doubts = ["state is leaking"]
    assert (grade(doubted).verdict, grade(doubted).reasons) == ("inconclusive", ["state is leaking"])
