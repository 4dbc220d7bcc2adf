"""One call, step by step. The test plays the shell, so nothing sleeps and the store fails on cue."""

import re
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from indoubt import Conflict, Denied, Exhausted, InDoubt, LogicalRequest, NotApplied, ResultUnavailable, StoreError
from indoubt.history.ledger import Attempt, Effect
from indoubt.ledger import call
from indoubt.ledger.annotations import Declared
from indoubt.ledger.attempts import Finish, Reconcile, Renew, Ruling, Start, Withdraw
from indoubt.ledger.call import Call, Invoke, NeverAwaitedError, NeverDispatchedError
from indoubt.ledger.context import Current, running
from indoubt.ledger.operation import Caller
from indoubt.ledger.policy import Policy

RECORD = Effect(
    job="A",
    key="k",
    action="send",
    resource="k",
    state="in_doubt",
    digest="d",
    updated=0,
    payload='{"a":1,"b":1}',
    ignored="first",
    attempts=1,
    doubt_since=90,
    budget_since=80,
    budget_spent=1,
)
STARTED, DOUBT, REFUSED = (Ruling(status, 100, RECORD) for status in ("STARTED", "IN_DOUBT", "NOT_APPLIED"))
FULL = StoreError("disk full")
ADVICE = "A person can settle it with `indoubt ledger resolve`"


def work(ignored):
    raise AssertionError("only a shell runs the work")


def find(ignored):
    raise AssertionError("only a shell runs the lookup")


class Shell:
    def __init__(self, reconcile=None, not_applied=(), is_same_as=None, **options):
        self.leases, self.later, policy = {}, [], Policy(**options)
        self.start = Start(Caller("A", "agent", "g"), "k", "send", "k", '{"a":2,"b":2}', "d", None, policy.limits, "me")
        declared = Declared(default=tuple[int, ...])
        self.steps = Call(self.start, policy, self, 10, work, reconcile, declared, not_applied, is_same_as).steps()
        assert next(self.steps) is self.start

    def keep(self, renewal, until):
        self.leases[renewal.token] = renewal, until

    def drop(self, token):
        del self.leases[token]

    def record_later(self, operation):
        self.later.append(operation)

    def answer(self, *answers):
        """Answers steps in turn, and gives the step after the last. An exception is thrown in."""
        for answer in answers:
            step = self.steps.throw(answer) if isinstance(answer, BaseException) else self.steps.send(answer)
        return step

    def ends_in(self, kind, *answers):
        if len(answers) > 1:
            self.answer(*answers[:-1])
        with pytest.raises(kind) as caught:
            self.answer(answers[-1])
        assert (caught.type, self.leases) == (kind, {})
        return caught.value

    def result(self, *answers):
        return self.ends_in(StopIteration, *answers).value

    def error(self, kind, *answers):
        error = self.ends_in(kind, *answers)
        assert (error.key, error.job) == ("k", "A")
        return str(error), error.__cause__

    def finish(self, outcome, result=None, error=None, cause="REFUSED"):
        return Finish("A", "k", self.start.token, 1, "d", outcome, result, error, "g", result and "null", cause)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=50, asleep=0, monotonic=lambda: clock.now, time_ns=lambda: 7)
    clock.time = lambda: clock.now + clock.asleep
    monkeypatch.setattr(call, "time", clock)
    return clock


@pytest.fixture
def longest_pauses(monkeypatch):
    monkeypatch.setattr(call._chance, "uniform", max)


def test_an_attempt_holds_its_lease_until_its_receipt_is_recorded():
    shell = Shell(deadline=60)
    assert shell.answer(STARTED) == Invoke(work, "first", Current("A", "k", 1))
    assert shell.answer([7]) == shell.finish("COMMITTED", "[7]")
    assert list(shell.leases.values()) == [(Renew("A", "k", shell.start.token, 30), 140)]
    assert shell.result(True) == [7]


def test_a_waiting_call_asks_ever_less_often_each_time_under_a_new_token(clock):
    shell, pauses, tokens = Shell(), [], set()
    for _ in range(8):
        pauses.append(shell.answer(Ruling("WAIT", 100, RECORD)))
        clock.now += pauses[-1]
        tokens.add(shell.answer(None).token)
    assert pauses == pytest.approx([0.004, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128, 0.25])
    assert len(tokens) == 8
    assert shell.result(Ruling("REPLAY", 100, replace(RECORD, result="[7]"))) == (7,)


@pytest.mark.parametrize(("owner", "renewed_until"), [("me", 130), ("f.far/7", 140)])
def test_a_worker_that_lives_is_waited_for_only_until_the_timeout(clock, owner, renewed_until):
    def wait(owner, until):
        return Ruling("WAIT", 100, replace(RECORD, running=Attempt(token="t", owner=owner, lease_until=until)))

    living, silent = Shell(), Shell()
    living.answer(wait(owner, 130), None)
    silent.answer(wait("f.far/7", 130), None)
    clock.now += 10
    error = living.ends_in(InDoubt, wait(owner, renewed_until))
    assert (error.key, error.job, error.retry_after) == ("k", "A", 10)
    assert str(error).endswith("after 10 s. Ask again later")
    assert silent.answer(wait("f.far/7", 130)) == 0.25


def test_a_worker_that_was_suspended_renews_its_lease_before_it_acts(clock):
    shell = Shell()
    clock.asleep += 16
    assert shell.answer(STARTED) == Renew("A", "k", shell.start.token, 30)


@pytest.mark.parametrize("error", [FULL, KeyboardInterrupt()])
def test_what_a_call_cannot_wait_for_is_recorded_later(clock, error):
    starting, finishing = Shell(), Shell()
    starting.ends_in(type(error), error)
    assert starting.later == [Withdraw("A", "k", starting.start.token)]
    finish = finishing.answer(STARTED, 7)
    clock.now += 10
    raised = finishing.ends_in(InDoubt if error is FULL else type(error), error)
    assert (finishing.later, getattr(raised, "result", 7)) == ([finish], 7)


def test_a_record_with_no_origin_is_compared_once_in_its_own_form():
    conflict = Ruling("CONFLICT", 100, replace(RECORD, digest="old"))
    shell = Shell(is_same_as=lambda record: True)
    assert shell.answer(conflict).same_as == "old"
    shell.ends_in(Conflict, conflict)
    Shell(is_same_as=lambda record: False).ends_in(Conflict, conflict)
    Shell(is_same_as=lambda record: True).ends_in(Conflict, Ruling("CONFLICT", 100, replace(RECORD, origin="*")))


def test_a_worker_that_was_paused_renews_its_lease_before_it_acts(clock):
    prompt, kept, replaced = Shell(), Shell(), Shell()
    clock.now += 15
    assert isinstance(prompt.answer(STARTED), Invoke)
    clock.now += 1
    assert kept.answer(STARTED) == Renew("A", "k", kept.start.token, 30)
    assert isinstance(kept.answer(True), Invoke)
    assert replaced.answer(STARTED, False) == replaced.finish(
        "NOT_APPLIED", error="NeverDispatchedError", cause="POSTPONED"
    )
    message, cause = replaced.error(NotApplied, False, REFUSED)
    assert (message, str(cause)) == ("k was not applied", "the lease ran out before the attempt began")


def test_a_receipt_that_cannot_be_recorded_is_tried_four_times_and_is_then_doubt():
    shell = Shell()
    finish = shell.answer(STARTED, 7)
    for pause in (0.1, 0.5, 2.0):
        assert (shell.answer(FULL), shell.answer(None)) == (pause, finish)
    assert shell.error(InDoubt, FULL) == ("k ran, but its receipt could not be recorded: disk full", FULL)
    assert Shell().result(STARTED, 7, *[FULL, None] * 3, True) == 7


def test_a_store_that_fails_is_doubt_only_once_something_ran():
    timeout, interrupt, never_recorded = TimeoutError(), KeyboardInterrupt(), [*[FULL, None] * 3, FULL]
    assert Shell().ends_in(StoreError, FULL) is FULL
    assert Shell().error(InDoubt, STARTED, timeout, True, FULL) == ("k is in doubt: disk full", FULL)
    assert Shell().error(InDoubt, STARTED, timeout, *never_recorded) == ("k is in doubt: disk full", timeout)
    assert Shell().ends_in(KeyboardInterrupt, STARTED, interrupt, *never_recorded).__cause__ is FULL


def test_an_interrupt_is_recorded_as_doubt_and_goes_on():
    shell = Shell(replay_safe=True)
    assert shell.answer(STARTED, KeyboardInterrupt()) == shell.finish("IN_DOUBT", error="KeyboardInterrupt")
    shell.ends_in(KeyboardInterrupt, True)


def test_a_call_that_is_abandoned_drops_its_lease():
    shell = Shell()
    shell.answer(STARTED)
    shell.steps.close()
    assert shell.leases == {}


def retry_after(pause, kind=NotApplied):
    error = kind()
    error.retry_after = pause
    return error


@pytest.mark.usefixtures("longest_pauses")
@pytest.mark.parametrize(
    ("options", "error", "holds_lease", "pause"),
    [
        ({"replay_safe": True}, TimeoutError(), True, 0.2),
        ({"replay_safe": True}, retry_after(5, TimeoutError), True, 5),
        ({"replay_safe": True}, retry_after("soon", TimeoutError), True, 0.2),
        ({"replay_safe": True}, TimeoutError(), False, None),
        ({"replay_safe": True, "max_attempts": 1}, TimeoutError(), True, None),
        ({"replay_safe": True, "retries": 0}, TimeoutError(), True, None),
        ({"replay_safe": True}, NotApplied(), True, None),
        ({}, retry_after(5, TimeoutError), True, None),
        ({}, retry_after(0), True, 0.2),
        ({}, retry_after(60), True, 60),
        ({}, retry_after(61), True, None),
    ],
)
def test_which_failures_are_tried_again_and_how_soon(options, error, holds_lease, pause):
    shell = Shell(**options)
    step = shell.answer(STARTED, error, holds_lease)
    if pause is not None:
        assert step == pause
        step = shell.answer(None)
    assert (step, shell.start.may_attempt) == (shell.start, pause is not None)


@pytest.mark.parametrize(("luck", "share"), [(max, 1), (min, 0.5)])
def test_pauses_double_up_to_a_minute_until_the_retries_are_used(monkeypatch, luck, share):
    monkeypatch.setattr(call._chance, "uniform", luck)
    shell, pauses = Shell(replay_safe=True, retries=10), []
    for _ in range(10):
        pauses.append(shell.answer(STARTED, TimeoutError(), True) / share)
        shell.answer(None)
    assert pauses == [0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 51.2, 60]
    assert not shell.answer(STARTED, TimeoutError(), True).may_attempt


def test_each_refusal_says_what_stands_in_the_way():
    def conflict(record):
        error = Shell().ends_in(Conflict, Ruling("CONFLICT", 100, record))
        return str(error), error.fields

    assert conflict(RECORD) == ("k is already in doubt with another a, b", ["a", "b"])
    assert conflict(replace(RECORD, state="committed", payload=None)) == (
        "k is already committed with another payload",
        [],
    )
    assert Shell().error(Denied, Ruling("DENIED", 100, None, "EXPIRED")) == (
        "k was denied (EXPIRED): the grant has expired",
        None,
    )
    timeout = TimeoutError()
    assert Shell().error(Exhausted, STARTED, timeout, True, Ruling("EXHAUSTED", 100, RECORD)) == (
        "k was not applied, and has no attempts or time left",
        timeout,
    )


@pytest.mark.parametrize("error", [NotApplied(), NeverAwaitedError(), KeyError()])
def test_the_functions_own_refusal_reaches_its_caller(error):
    shell = Shell(not_applied=(KeyError,))
    cause = "POSTPONED" if isinstance(error, NeverAwaitedError) else "REFUSED"
    assert shell.answer(STARTED, error) == shell.finish("NOT_APPLIED", error=type(error).__name__, cause=cause)
    assert shell.ends_in(type(error), True, REFUSED) is error


@pytest.mark.parametrize(("payload", "why"), [(None, "has been pruned"), ("1", "could not be stored")])
def test_a_result_that_is_gone_says_why(payload, why):
    replay = Ruling("REPLAY", 100, replace(RECORD, payload=payload))
    assert Shell().error(ResultUnavailable, replay) == (f"k was committed, and its result {why}", None)


def test_doubt_names_its_cause_and_why_it_is_not_sent_again():
    timeout = TimeoutError()
    assert Shell().error(InDoubt, DOUBT) == (f"k may or may not have happened. {ADVICE}", None)
    assert Shell().error(InDoubt, STARTED, timeout, True, replace(DOUBT, reason="REVOKED")) == (
        f"k may or may not have happened after TimeoutError. It may not be sent again (REVOKED). {ADVICE}",
        timeout,
    )


def report(answer, result=None, settle=None):
    return Reconcile("A", "k", "d", 1, 100, settle, answer, result, "g", result and "null")


def test_what_a_lookup_finds_is_recorded_and_returned():
    shell = Shell(find, settle=5)
    assert shell.answer(DOUBT) == Invoke(find, "first", Current("A", "k", 1))
    assert shell.answer([7]) == report("FOUND", "[7]", 5)
    assert shell.result(RECORD) == [7]


@pytest.mark.usefixtures("longest_pauses")
def test_a_lookup_that_fails_is_recorded_and_tried_again():
    shell, failure = Shell(find, retries=1), OSError()
    assert shell.answer(DOUBT, failure) == report("FAILED")
    assert (shell.answer(RECORD), shell.answer(None)) == (0.2, shell.start)
    assert shell.error(InDoubt, DOUBT, failure, RECORD) == (
        f"k may or may not have happened. Looking it up failed with OSError. {ADVICE}",
        failure,
    )
    assert isinstance(Shell(find).error(InDoubt, DOUBT, NeverDispatchedError(), RECORD)[1], NeverDispatchedError)


def test_none_false_and_an_empty_list_are_absent_and_true_is_found():
    for nothing in (None, False, [], ()):
        assert Shell(find).answer(DOUBT, nothing) == report("ABSENT")
    assert Shell(find).answer(DOUBT, True) == report("FOUND", "true")


@pytest.mark.parametrize(("found", "kind"), [({}, "dict"), (iter([7]), "list_iterator")])
def test_an_unclear_lookup_is_a_failed_one(found, kind):
    _, cause = Shell(find, retries=0).error(InDoubt, DOUBT, found, RECORD)
    assert str(cause) == f"reconcile returned a {kind} that may mean either; return None for absent"


@pytest.mark.parametrize(
    ("settle", "detail", "remaining"),
    [(None, ", but it may still land", None), (25, "; ask again in 15 s", 15), (5, "; ask again in 0 s", 0)],
)
def test_absent_says_how_long_is_left(settle, detail, remaining):
    shell = Shell(find, settle=settle)
    assert shell.answer(DOUBT, None) == report("ABSENT", settle=settle)
    error = shell.ends_in(InDoubt, RECORD)
    assert str(error) == f"k may or may not have happened. The service does not list it{detail}. {ADVICE}"
    assert error.retry_after == remaining


def test_a_call_may_wait_for_doubt_to_settle():
    shell = Shell(find, settle=25, wait_to_settle=True)
    assert (shell.answer(DOUBT, None, RECORD), shell.answer(None)) == (15, shell.start)


@pytest.mark.parametrize("change", [{"state": "not_applied"}, {"state": "committed"}, {"attempts": 2}])
def test_a_call_asks_anew_if_the_key_changed_during_its_lookup(change):
    shell = Shell(find)
    assert (shell.answer(DOUBT, None, replace(RECORD, **change)), shell.start.may_attempt) == (shell.start, True)


@pytest.mark.usefixtures("longest_pauses")
def test_its_own_attempt_that_settled_is_made_again_only_with_a_retry_left():
    settled = [STARTED, TimeoutError(), True, DOUBT, None, replace(RECORD, state="not_applied")]
    shell = Shell(find, settle=0, retries=1)
    assert (shell.answer(*settled), shell.answer(None).may_attempt) == (0.2, True)
    assert not shell.answer(*settled).may_attempt


def test_an_effect_may_call_any_key_but_one_that_it_is_inside():
    outer = Current("B", "k", 1, Current("A", "other", 1))
    token = running.set(outer)
    try:
        assert Shell().answer(STARTED).current == Current("A", "k", 1, outer)
        outer.outer.outer = Current("A", "k", 1)
        with pytest.raises(RuntimeError, match=re.escape("k was called from inside itself, and would wait for ever")):
            Shell()
    finally:
        running.reset(token)


def test_a_logical_request_takes_one_answer_for_each_attempt():
    request = LogicalRequest()
    request.retry()
    request.response(0, 200)
    assert (request.result, request.attempts) == (None, 0)
    request.launch()
    request.response(1, 503)
    request.response(1, 200)
    assert (request.result, request.attempts) == (None, 1)
    request.retry()
    request.response(2, 300)
    assert (request.result, request.attempts) == (("failure", 300), 2)


@pytest.mark.parametrize(
    ("status", "result"), [(199, ("failure", 199)), (200, ("success", "body")), (299, ("success", "body"))]
)
def test_a_logical_request_succeeds_on_2xx(status, result):
    request = LogicalRequest()
    request.launch()
    request.response(1, status, "body")
    assert request.result == result
