"""One call of an effect, from its first look at the key to its result or its error.

It does no I/O itself. It yields what it needs done, so the sync and async shells share every decision.
"""

import os
import random
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from indoubt.history.ledger import Attempt, Effect
from indoubt.ledger import owners, results, values
from indoubt.ledger.annotations import Declared
from indoubt.ledger.attempts import (
    ANY_FUNCTION,
    Cause,
    Finish,
    Outcome,
    Reconcile,
    Renew,
    Ruling,
    Start,
    Withdraw,
    is_another_function,
)
from indoubt.ledger.authority import denied
from indoubt.ledger.context import Current, running
from indoubt.ledger.control_flow import is_control_flow, is_pause
from indoubt.ledger.errors import Conflict, Exhausted, InDoubt, LedgerError, NotApplied, ResultUnavailable
from indoubt.ledger.leases import Heartbeat
from indoubt.ledger.operation import Operation
from indoubt.ledger.policy import Policy
from indoubt.store.base import StoreError

MAX_PAUSE_SECONDS = 60.0

_FIRST_PAUSE_SECONDS = 0.2
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.004, 0.25
_RECORDING_PAUSES = (0.1, 0.5, 2.0)
_RAISED_BY = "indoubt_raised_by"  # on an exception, so that it goes with it to another thread or process
# Our own, since a program may seed the shared one. os.urandom would hand the GIL to another thread on every call.
_chance = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_chance.seed)

Work = Callable[[str | None], Any]  # takes the first values of the ignored arguments


class Invoke(Struct):
    work: Work
    ignored: str | None
    current: Current


class NeverDispatchedError(Exception):
    """A shell throws this in when it did not run the work at all."""


class NeverAwaitedError(NeverDispatchedError, TypeError):
    pass


Steps = Generator[Operation[Any] | Invoke | float, Any, Any]  # a float is a pause


class Call(Struct):
    start: Start
    policy: Policy
    heartbeat: Heartbeat
    timeout: float
    work: Work
    reconcile: Work | None = None
    result_type: Declared = Declared()
    not_applied: tuple[type[BaseException], ...] = ()
    is_same_as: Callable[[Effect], bool] | None = None  # for a record with no origin, whose payload is plain JSON
    _retries_used: int = 0
    _last_error: Exception | None = None
    _waiting: tuple[float, Attempt | None] | None = None  # since when, and for what

    def steps(self) -> Steps:
        if running.get() is not None:
            self._refuse_recursion()
        start = self.start
        try:
            while True:
                # With the time, because the clones of a machine draw the same random numbers.
                start.token = f"{_chance.getrandbits(64):016x}{time.time_ns():016x}"
                owners.note_attempt(start.token)
                asked = time.monotonic(), time.time()
                try:
                    ruling: Ruling = yield start
                except GeneratorExit:
                    raise
                except BaseException as error:
                    self._give_up_starting(error)
                    raise
                is_done, result = yield from (
                    self._attempt(ruling, asked) if ruling.status == "STARTED" else self._follow(ruling)
                )
                if is_done:
                    return result
        except Exception as error:
            vars(error).setdefault(_RAISED_BY, (start.caller.job, start.key))
            raise

    def conclude(self, ruling: Ruling) -> Any:
        """The result or the error for a ruling that is final: one that is no start, for a call that cannot wait."""
        if ruling.record is None or ruling.status in ("CONFLICT", "EXHAUSTED", "NOT_APPLIED"):
            raise self._refusal(ruling)
        if ruling.status != "REPLAY":
            raise self._doubt(ruling, "")
        return self._stored_result(ruling.record)

    def _give_up_starting(self, error: BaseException) -> None:
        start = self.start
        self.heartbeat.record_later(Withdraw(start.caller.job, start.key, start.token))
        if isinstance(error, StoreError) and self._last_error is not None:  # StoreError says that nothing ran
            raise InDoubt(f"{start.key} is in doubt: {error}", key=start.key, job=start.caller.job) from error

    def _follow(self, ruling: Ruling) -> Steps:
        """Any ruling but a start."""
        record = ruling.record
        if record is not None and ruling.status == "CONFLICT" and self._recognises(record):
            self.start.same_as = record.digest
            return False, None
        if record is None or ruling.status not in ("WAIT", "IN_DOUBT"):
            return True, self.conclude(ruling)
        if ruling.status == "WAIT":
            yield self._pause_for(record)
            return False, None
        return (yield from self._settle_doubt(ruling, record))

    def _recognises(self, record: Effect) -> bool:
        is_untried = record.origin is None and record.digest != self.start.same_as
        return is_untried and self.is_same_as is not None and self.is_same_as(record)

    def _pause_for(self, record: Effect) -> float:
        """A worker that may be dead is waited for until its lease ends, and one that lives only for the timeout."""
        since, first = self._waiting = self._waiting or (time.monotonic(), record.running)
        waited, owner = time.monotonic() - since, record.running.owner if record.running else ""
        if waited >= self.timeout and (record.running != first or owner == self.start.owner):
            message = f"{record.key} is still running in {owners.describe_owner(owner)}, after {waited:.0f} s"
            error = InDoubt(f"{message}. Ask again later", key=record.key, job=record.job)
            error.retry_after = self.timeout
            raise error
        return min(max(waited, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)

    def _attempt(self, ruling: Ruling, asked: tuple[float, float]) -> Steps:
        limits, token = self.start.limits, self.start.token
        record: Effect = ruling.record  # type: ignore[assignment]
        if record.running is not None and record.running.token != token:  # a server stores one of its own
            owners.note_attempt(record.running.token)
        renewal = Renew(record.job, record.key, token, limits.lease)
        try:
            self.heartbeat.keep(renewal, limits.deadline and record.budget_since + limits.deadline)
            try:
                # A worker that was paused since it asked may have been replaced. Only one clock counts a suspend.
                if max(time.monotonic() - asked[0], time.time() - asked[1]) > limits.lease / 2:
                    yield from self._confirm_lease(renewal)
                result = yield Invoke(self.work, record.ignored, self._current(record))
            except GeneratorExit:
                raise
            except BaseException as error:
                yield from self._fail(record, error)
                return False, None
            finish = self._finish(record, "COMMITTED")
            finish.result, finish.result_types = results.store(result)
            try:
                yield from self._record(finish)
            except StoreError as error:
                message = f"{record.key} ran, but its receipt could not be recorded: {error}"
                doubt = InDoubt(message, key=record.key, job=record.job)
                doubt.result = result
                raise doubt from error
            return True, result
        finally:
            self.heartbeat.drop(token)

    def _confirm_lease(self, renewal: Renew) -> Steps:
        if not (yield renewal):
            raise NeverDispatchedError("the lease ran out before the attempt began")

    def _fail(self, record: Effect, error: BaseException) -> Steps:
        # Another effect's error says nothing of what this one did before calling it.
        is_own = vars(error).get(_RAISED_BY) in (None, (record.job, self.start.key))
        pause = getattr(error, "retry_after", None)
        pause = pause if isinstance(pause, int | float) else None
        cause = self._why_not_applied(error, pause) if is_own else None
        finish = self._finish(record, "IN_DOUBT" if cause is None else "NOT_APPLIED")
        finish.error, finish.cause = type(error).__name__, cause or "REFUSED"
        # A function raises Conflict when its service has seen the key with another payload.
        goes_on = not isinstance(error, Exception) or is_control_flow(error) or (is_own and isinstance(error, Conflict))
        try:
            held_lease = yield from self._record(finish)
        except StoreError as failure:
            if goes_on:
                raise error from failure
            raise InDoubt(f"{record.key} is in doubt: {failure}", key=record.key, job=record.job) from error
        if goes_on or not isinstance(error, Exception):
            raise error
        self._last_error = error
        wants_retry = self.policy.replay_safe if cause is None else pause is not None
        has_budget = record.budget_spent < self.start.limits.max_attempts
        self.start.may_attempt = held_lease and wants_retry and has_budget and (yield from self._back_off(pause))

    def _why_not_applied(self, error: BaseException, retry_after: float | None) -> Cause | None:
        if is_pause(error):
            return "PAUSED"
        if isinstance(error, NeverDispatchedError):
            return "POSTPONED"
        if isinstance(error, (NotApplied, *self.not_applied)):
            return "REFUSED" if retry_after is None else "POSTPONED"
        return None

    def _finish(self, record: Effect, outcome: Outcome) -> Finish:
        start = self.start
        return Finish(
            record.job, record.key, start.token, record.attempts, record.digest, outcome, grant=start.caller.grant
        )

    def _record(self, finish: Finish) -> Steps:
        """What is known is never thrown away: if this call cannot record it, the background goes on trying."""
        deadline = time.monotonic() + self.timeout
        try:
            for pause in _RECORDING_PAUSES:
                try:
                    return (yield finish)
                except StoreError:
                    if time.monotonic() + pause > deadline:
                        raise
                yield pause
            return (yield finish)
        except GeneratorExit:
            raise
        except BaseException:
            self.heartbeat.record_later(finish)
            raise

    def _back_off(self, at_least: float | None = None) -> Steps:
        """Pause before another try. False, at once, if there is to be none."""
        if self._retries_used >= self.policy.retries or (at_least or 0) > MAX_PAUSE_SECONDS:
            return False
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(self._retries_used, 20), MAX_PAUSE_SECONDS)
        self._retries_used += 1
        yield max(at_least or 0.0, pause * _chance.uniform(0.5, 1.0))
        return True

    def _settle_doubt(self, ruling: Ruling, record: Effect) -> Steps:
        if self.reconcile is None:
            raise self._doubt(ruling, "")
        settle = self.policy.settle
        report = Reconcile(record.job, record.key, record.digest, record.attempts, ruling.now, settle, "ABSENT")
        report.grant = self.start.caller.grant
        try:
            found = yield Invoke(self.reconcile, record.ignored, self._current(record))
            is_found = _is_receipt(found)
        except Exception as error:
            yield replace(report, answer="FAILED")
            if is_control_flow(error):
                raise
            if not isinstance(error, NeverDispatchedError) and (yield from self._back_off()):
                return False, None
            raise self._doubt(ruling, f"Looking it up failed with {type(error).__name__}. ") from error
        if is_found:
            result, types = results.store(found)
            yield replace(report, answer="FOUND", result=result, result_types=types)
            return True, found
        latest: Effect = yield report
        if latest.state == "not_applied":
            self.start.may_attempt = self._last_error is None or (yield from self._back_off())
        if latest.state != "in_doubt" or latest.attempts != record.attempts:
            return False, None
        if settle is None:
            raise self._doubt(ruling, "The service does not list it, but it may still land. ")
        remaining = max(0.0, latest.doubt_since + settle - ruling.now)
        if not self.policy.wait_to_settle:
            raise self._doubt(ruling, f"The service does not list it; ask again in {remaining:.0f} s. ", remaining)
        yield remaining
        return False, None

    def _current(self, record: Effect) -> Current:
        return Current(record.job, record.key, record.attempts, running.get(), record.key_number)

    def _refuse_recursion(self) -> None:
        outer = running.get()
        while outer is not None:
            if (outer.job, outer.name) == (self.start.caller.job, self.start.key):
                raise RuntimeError(f"{outer.name} was called from inside itself, and would wait for ever")
            outer = outer.outer

    def _stored_result(self, record: Effect) -> Any:
        try:
            if record.result_types == results.PLAIN and record.result is not None:
                return msgspec.json.decode(record.result)
            if record.result_types is not None:
                return results.rebuild(record.result, record.result_types, self.result_type.find_class)
            if record.result is not None:
                return self.result_type.decode(record.result)
            why = "has been pruned" if record.payload is None else "could not be stored"
        except results.AlteredError as altered:
            why = f"could not be stored exactly: {altered}"
        error = ResultUnavailable(f"{record.key} was committed, and its result {why}", key=record.key, job=record.job)
        error.stored = msgspec.json.decode(record.result or "null")
        raise error

    def _doubt(self, ruling: Ruling, detail: str, retry_after: float | None = None) -> InDoubt:
        key, job = self.start.key, self.start.caller.job
        cause = f" after {type(self._last_error).__name__}" if self._last_error else ""
        detail += f"It may not be sent again ({ruling.reason}). " if ruling.reason else ""
        error = InDoubt(
            f"{key} may or may not have happened{cause}. {detail}A person can settle it with `indoubt ledger resolve`",
            key=key,
            job=job,
        )
        error.retry_after, error.__cause__ = retry_after, self._last_error
        return error

    def _refusal(self, ruling: Ruling) -> Exception:
        key, job, record = self.start.key, self.start.caller.job, ruling.record
        error: LedgerError
        if ruling.reason is not None:
            return denied(ruling.reason, key, job, key)
        if record is not None and ruling.status == "CONFLICT":
            error = _conflict(self.start, record)
        elif self._last_error is not None and isinstance(
            self._last_error, (NotApplied, NeverAwaitedError, *self.not_applied)
        ):
            return self._last_error
        elif ruling.status == "EXHAUSTED":
            error = Exhausted(f"{key} was not applied, and has no attempts or time left")
        else:
            error = NotApplied(f"{key} was not applied")
        error.key, error.job, error.__cause__ = key, job, self._last_error
        return error


def _is_receipt(found: object) -> bool:
    if found is None or found is False or (isinstance(found, list | tuple) and not found):
        return False
    if not found or isinstance(found, Iterator):
        raise TypeError(f"reconcile returned a {type(found).__name__} that may mean either; return None for absent")
    return True


def _conflict(start: Start, record: Effect) -> Conflict:
    used = f"{start.key} is already {record.state.replace('_', ' ')}"
    if is_another_function(record, start.action, start.origin):
        other = record.action if record.origin in (None, ANY_FUNCTION) else record.origin.strip(":").replace(":", ".")
        error = Conflict(
            f"{used} by {other}, which is not this function. Give each function keys of its own. If it is the same "
            f"one, renamed or moved, pass action={record.action!r}"
        )
        error.fields = ["function"]
        return error
    fields = values.differing_fields(record.payload, start.payload) if record.payload else []
    message = f"{used} with another {', '.join(fields) or 'payload'}"
    if attributes := sorted({".".join(field.split(".")[:2]) for field in fields if field.partition(".")[0] == "self"}):
        message += f". If that is no part of the effect, pass exclude={attributes}"
    error = Conflict(message)
    error.fields = fields
    return error
