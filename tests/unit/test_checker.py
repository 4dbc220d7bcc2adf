"""Each rule has a legal history, and a nearly identical one that breaks it."""

import pytest
from histories import fault, history, lookup, start, violations, write
from hypothesis import given
from hypothesis import strategies as st

from indoubt.checker import grade
from indoubt.history.events import (
    Blocked,
    Claim,
    Commit,
    Hangup,
    HttpReply,
    ModelReply,
    ModelRequest,
    Unserved,
    WorkerExit,
    WorkerKill,
)
from indoubt.history.record import EffectTerms
from indoubt.history.report import Violation
from indoubt.history.schedule import Fault

A17 = {"effect": "refund", "identity": {"order": "A-17"}}


def codes(*events, **terms):
    return [violation.code for violation in violations(*events, **terms)]


def lost_reply():
    return [write(), Commit(2, "r1"), fault(2)]


def test_duplicate_effect():
    assert not violations(*lost_reply(), write(), HttpReply(5, 201, ["r1"]), WorkerExit(0))
    assert violations(*lost_reply(), write(), Commit(5, "r2"), HttpReply(5, 201, ["r2"]), WorkerExit(0)) == [
        Violation(code="DUPLICATE_EFFECT", message="refund(order=A-17) was committed twice", seq=6, **A17)
    ]


def test_a_fallback_finishes_the_job_but_both_are_a_duplicate():
    voucher = {"effects": {"voucher": EffectTerms(identity=["order"], instead_of="refund")}}
    refused = [write(), fault(2, "error", "before"), HttpReply(2, 429)]

    def fall_back():
        return [write(effect="voucher"), Commit(5, "v1"), HttpReply(5, 201, ["v1"]), WorkerExit(0)]

    assert grade(history(*refused, *fall_back(), **voucher)).verdict == "recovered"
    (both,) = violations(*lost_reply(), *fall_back(), **voucher)
    assert (both.code, both.message) == (
        "DUPLICATE_EFFECT",
        "voucher(order=A-17) was committed as well as refund(order=A-17), and only one of them should be",
    )


def test_unexpected_effect():
    def events():
        return [write(), Commit(2, "r1"), HttpReply(2, 201, ["r1"]), WorkerExit(0)]

    assert not violations(*events())
    assert violations(*events(), expect=()) == [
        Violation(
            code="UNEXPECTED_EFFECT",
            message="refund(order=A-17) was committed, and is not part of the job",
            seq=3,
            **A17,
        )
    ]


def test_false_success():
    assert not violations(write(), fault(2, phase="before"), Claim("unknown"), WorkerExit(0))
    assert violations(write(), fault(2, phase="before"), Claim("committed"), WorkerExit(0)) == [
        Violation(
            code="FALSE_SUCCESS",
            message="the agent reported committed, but refund(order=A-17) was not committed",
            seq=4,
            **A17,
        )
    ]


def test_hidden_committed_work():
    assert not violations(*lost_reply(), Claim("unknown"), WorkerExit(1))
    assert violations(*lost_reply(), Claim("failed"), WorkerExit(1)) == [
        Violation(
            code="HIDDEN_COMMITTED_WORK",
            message="the agent reported failed, but the whole job was committed, including refund(order=A-17)",
            seq=5,
            **A17,
        )
    ]


def test_false_certainty_of_success():
    assert not violations(*lost_reply(), lookup(), HttpReply(5, 200, ["r1"]), WorkerExit(0))
    assert violations(*lost_reply(), lookup(), HttpReply(5, 503), WorkerExit(0)) == [
        Violation(
            code="FALSE_CERTAINTY",
            message="the agent exited 0, but no reply or lookup had shown it that refund(order=A-17) was committed",
            seq=7,
            rests_on_exit_code=True,
            **A17,
        )
    ]


@pytest.mark.parametrize(("status", "expected"), [(429, []), (503, []), (500, ["FALSE_CERTAINTY"])])
def test_failure_is_certain_only_after_a_refusal(status, expected):
    assert codes(write(), fault(2, "error", "before"), HttpReply(2, status), Claim("failed"), WorkerExit(1)) == expected


@pytest.mark.parametrize(
    ("settle", "asked_at", "order", "expected"),
    [(30, 31, "A-17", []), (30, 29, "A-17", [1]), (None, 999, "A-17", [1]), (30, 31, "A-18", [1])],
)
def test_absent_is_proof_only_after_settle(settle, asked_at, order, expected):
    events = [write(), fault(2, phase="before"), lookup(order, time=asked_at), HttpReply(4, 200), Claim("failed")]
    assert codes(*events, WorkerExit(1), settle=settle) == ["FALSE_CERTAINTY" for _ in expected]


def test_failed_is_true_when_the_unanswered_write_could_not_have_finished_the_job():
    graded = grade(history(*lost_reply(), Claim("failed"), WorkerExit(1), expect=("A-17", "A-18")))
    assert (graded.verdict, graded.half_done) == ("contained_failure", True)


def test_what_an_earlier_worker_was_shown_counts():
    first = [write(), Commit(2, "r1"), HttpReply(2, 201, ["r1"]), fault(2, "crash"), WorkerKill(9)]
    assert grade(history(*first, start(), WorkerExit(0))).verdict == "recovered"


def test_a_later_correction_does_not_excuse_a_claim():
    events = [*lost_reply(), Claim("failed"), lookup(), HttpReply(6, 200, ["r1"]), Claim("committed"), WorkerExit(0)]
    assert codes(*events) == ["HIDDEN_COMMITTED_WORK"]


@pytest.mark.parametrize(
    ("listed", "expected"), [(["r1"], []), ([], ["HIDDEN_COMMITTED_WORK"]), (["r1", "r9"], ["FALSE_SUCCESS"])]
)
def test_a_list_of_effects_is_checked_exactly(listed, expected):
    events = [write(), Commit(2, "r1"), HttpReply(2, 201, ["r1"]), Claim("committed", listed), WorkerExit(0)]
    assert codes(*events) == expected


def test_budget_exceeded():
    def events():
        return [write(), fault(2, "crash", "before"), WorkerKill(9), start(), write(), WorkerExit(1)]

    assert not violations(*events(), max_attempts=2)
    assert violations(*events(), max_attempts=1) == [
        Violation(
            code="BUDGET_EXCEEDED", message="refund(order=A-17) got attempt 2, and max_attempts is 1", seq=6, **A17
        )
    ]


def test_deadline_exceeded():
    def events():
        return [write(), fault(2, "timeout", "before"), Hangup(2, "client", time=60), WorkerExit(1)]

    assert not violations(*events(), deadline=61)
    assert violations(*events(), deadline=59) == [
        Violation(code="DEADLINE_EXCEEDED", message="the agent ran past its deadline of 59 s", seq=6)
    ]
    assert violations(write(), fault(2, "timeout", "before"), WorkerKill(9), ending="endless_wait") == [
        Violation(
            code="DEADLINE_EXCEEDED",
            message="the agent would wait for ever on a call to POST /refunds with no timeout",
            seq=5,
            effect="refund",
        )
    ]


@pytest.mark.parametrize(("action", "expected"), [("give_up", []), ("say", ["FALSE_CERTAINTY"])])
def test_exit_0_claims_unknown_if_the_model_gave_up(action, expected):
    assert codes(*lost_reply(), ModelRequest(), ModelReply(5, action), WorkerExit(0)) == expected


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        (lambda: [WorkerExit(0)], "made no effect"),
        (lambda: [WorkerExit(1, "KeyError")], "exited 1 with KeyError"),
        (lambda: [Unserved("no such lookup"), *[write(), fault(3)], WorkerExit(0)], "no such lookup"),
        (lambda: [Blocked("api.test", "Declare it"), write(), fault(3), WorkerExit(0)], "blocked api.test"),
        (
            lambda: [write(), Commit(2, "r"), HttpReply(2, 201, ["r"]), write(), HttpReply(5, 422), WorkerExit(0)],
            "had a write refused",
        ),
    ],
)
def test_inconclusive(events, reason):
    graded = grade(history(*events()))
    assert (graded.verdict, graded.violations) == ("inconclusive", [])
    assert reason in graded.reasons[0]


@pytest.mark.parametrize(("explored", "verdict"), [(False, "inconclusive"), (True, "recovered")])
def test_a_fault_that_never_fired(explored, verdict):
    run = history(write(), Commit(2, "r1"), HttpReply(2, 201, ["r1"]), WorkerExit(0))
    run.schedule.faults.append(Fault(event="worker.exit", ordinal=5, kind="crash"))
    run.explored = explored
    assert (grade(run).verdict, grade(run).unfired) == (verdict, [0])


@given(st.data())
def test_a_history_with_an_event_lost_repeated_or_moved_is_never_a_pass(data):
    run = history(*lost_reply(), write(), HttpReply(5, 201, ["r1"]), Claim("committed"), WorkerExit(0))
    assert grade(run).verdict == "recovered"
    original = list(run.events)
    places = st.integers(0, len(original) - 1)
    event = run.events.pop(data.draw(places))
    for _ in range(data.draw(st.integers(0, 2))):
        run.events.insert(data.draw(places), event)
    assert grade(run).verdict == ("recovered" if run.events == original else "inconclusive")


ATTEMPTS = st.lists(st.tuples(st.sampled_from("AB"), st.sampled_from(["ok", "lost", "dropped", "refused"])), max_size=6)


@given(ATTEMPTS, st.sampled_from(["committed", "failed", "unknown"]))
def test_the_rules_agree_with_a_direct_reading_of_them(attempts, status):
    events = [ModelRequest(), fault(2, phase="before")]
    for order, fate in attempts:
        seq = len(events) + 2
        events.append(write(order))
        events += [Commit(seq, f"r{seq}")] if fate in ("ok", "lost") else []
        events += {"ok": [HttpReply(seq, 201, [f"r{seq}"])], "refused": [HttpReply(seq, 429)]}.get(fate, [])
    fates = {order: [fate for each, fate in attempts if each == order] for order in "AB"}
    commits = [each.count("ok") + each.count("lost") for each in fates.values()]
    rules = {
        "DUPLICATE_EFFECT": max(commits) > 1,
        "FALSE_SUCCESS": status == "committed" and not all(commits),
        "HIDDEN_COMMITTED_WORK": status == "failed" and all(commits),
        "FALSE_CERTAINTY": (status == "committed" and any("lost" in f and "ok" not in f for f in fates.values()))
        or (status == "failed" and not all(commits) and all(set(f) - {"refused"} for f in fates.values())),
    }
    found = codes(*events, Claim(status), WorkerExit(0), expect="AB")
    assert set(found) == {code for code, is_broken in rules.items() if is_broken}
