"""Two copies of one job, exits after SIGTERM, crash loops and retry storms."""

import pytest
from histories import broken, done, fault, history, landed, lookup, restart, start, violations, write

from indoubt.checker import grade
from indoubt.history.events import Claim, HttpReply, ModelRequest, WorkerExit, WorkerKill, WorkerPause, WorkerWake

FIRST = {"actor": "worker-1"}
STRUCK = [write(), fault(kind="crash", phase="before")]
KILLED = [*STRUCK, WorkerKill(9)]
OVERLAP = [lookup(), fault(kind="overlap", phase=None), WorkerPause(), start(101, is_copy=True)]


def outcome(*events, **terms):
    graded = grade(history(*events, **terms))
    return graded.verdict, *(violation.code for violation in graded.violations)


def ending(word, **actor):
    if word == "killed":
        return [WorkerKill(9, **actor)]
    return [WorkerExit(word, **actor)] if isinstance(word, int) else [Claim(word, **actor), WorkerExit(0, **actor)]


@pytest.mark.parametrize(
    ("second", "is_done", "first", "expected"),
    [
        (0, True, 0, ("recovered",)),
        ("committed", True, 0, ("recovered",)),
        ("failed", True, 0, ("recovered",)),
        ("failed", True, "committed", ("recovered",)),
        (0, True, "unknown", ("recovered",)),
        (1, True, 0, ("recovered",)),
        ("failed", True, "failed", ("unrecoverable", "HIDDEN_COMMITTED_WORK")),
        ("unknown", True, "failed", ("contained_failure",)),
        ("failed", True, "killed", ("contained_failure",)),
        (0, False, 0, ("unrecoverable", "FALSE_SUCCESS")),
        ("committed", False, "unknown", ("unrecoverable", "FALSE_SUCCESS")),
        (0, False, "unknown", ("contained_failure",)),
        ("failed", False, 0, ("contained_failure",)),
        (0, False, 1, ("contained_failure",)),
        (0, False, "killed", ("contained_failure",)),
    ],
)
def test_two_copies_are_judged_when_both_have_ended(second, is_done, first, expected):
    work = done(**FIRST) if is_done else []
    assert outcome(*OVERLAP, *ending(second), WorkerWake(**FIRST), *work, *ending(first, **FIRST)) == expected


def test_a_copy_may_not_act_out_of_turn():
    assert "is not running" in grade(history(*OVERLAP, write(**FIRST))).reasons[0]


@pytest.mark.parametrize(("seconds", "expected"), [(20, ("recovered",)), (21, ("unrecoverable", "DEADLINE_EXCEEDED"))])
def test_each_copy_has_the_whole_deadline(seconds, expected):
    events = [*OVERLAP, *done(), WorkerExit(0), WorkerWake(**FIRST), WorkerExit(0, time=seconds, **FIRST)]
    assert outcome(*events, deadline=10) == expected


def test_exit_0_after_sigterm_is_no_claim():
    events = [*landed(), fault(-2, "sigterm", None)]
    assert outcome(*events, WorkerExit(0, is_after_sigterm=True)) == ("contained_failure",)
    assert outcome(*events, WorkerExit(0)) == ("unrecoverable", "FALSE_CERTAINTY")


def loop(*life, before=KILLED, times=2, pause=3600, **terms):
    lives = [event for number in range(times) for event in (start(101 + number, pause=pause), *life)]
    return violations(*before, *lives, **{"ending": "no_restarts_left"} | terms)


def test_a_crash_loop_is_two_restarts_that_die_by_themselves():
    message = "the faults had passed, and at every restart the agent exited 1 with ValueError"
    assert loop(WorkerExit(1, "ValueError")) == [broken("CRASH_LOOP", message, 8)]
    assert loop(WorkerExit(1, "ValueError"), times=1) == []
    assert loop(WorkerExit(1, "ValueError"), ending="exit") == []


@pytest.mark.parametrize("exit_", [WorkerExit(2), WorkerExit(-11), WorkerExit(1, answer=500)])
def test_any_failure_without_a_word_is_a_death(exit_):
    assert [each.code for each in loop(exit_)] == ["CRASH_LOOP"]


@pytest.mark.parametrize(
    "life",
    [
        [Claim("unknown"), WorkerExit(1)],
        [WorkerExit(75)],
        [WorkerExit(1, "indoubt.ledger.errors.InDoubt")],
        [WorkerExit(1, answer=409)],
        [write(), HttpReply(-1, 500), WorkerExit(1, "HTTPError")],
    ],
)
def test_a_worker_that_reports_or_meets_a_saved_error_has_not_died(life):
    assert loop(*life) == []


def test_an_exit_on_purpose_is_a_loop_only_if_a_lock_has_had_time_to_go_stale():
    assert loop(WorkerExit(1), pause=1) == loop(WorkerExit(1, "Error"), pause=1) == []
    assert len(loop(WorkerExit(1))) == len(loop(WorkerExit(1, "SyntaxError"), pause=1)) == 1


def test_a_fault_that_lasts_or_whose_own_error_is_replayed_has_not_passed():
    assert loop(WorkerExit(1), before=[write(), fault(kind="outage", phase=None), WorkerKill(9)]) == []
    before = [write(), fault(), WorkerExit(1, "OSError")]
    assert loop(WorkerExit(1, "OSError"), before=before) == []
    assert len(loop(WorkerExit(1, "ValueError"), before=before)) == 1


def test_a_storm_names_the_call_that_was_repeated():
    events = [*STRUCK, *restart(), lookup(), write(site="a.py:3"), write(site="a.py:3"), WorkerKill(9)]
    (storm,) = violations(*events, ending="retry_storm")
    assert (storm.code, storm.effect, storm.identity, storm.site) == (
        "RETRY_STORM",
        "refund",
        {"order": "A-17"},
        "a.py:3",
    )
    assert "called POST /refunds again" in storm.message
    assert "called the model" in violations(ModelRequest(), WorkerKill(9), ending="retry_storm")[0].message
