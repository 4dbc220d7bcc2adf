"""One call of an effect, from its first look at the key to its result or its error.

It does no I/O itself. It yields what it needs done, so the sync and async shells share every decision.
"""

import os
import random
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from indoubt.history.ledger import Effect
from indoubt.ledger import values
from indoubt.ledger.attempts import Finish, Outcome, Reconcile, Renew, Ruling, Start
from indoubt.ledger.authority import denied
from indoubt.ledger.context import Current, running
from indoubt.ledger.errors import Conflict, Exhausted, InDoubt, LedgerError, NotApplied, ResultUnavailable
from indoubt.ledger.leases import Heartbeat
from indoubt.ledger.operation import Operation
from indoubt.ledger.policy import Policy
from indoubt.store.base import StoreError

MAX_PAUSE_SECONDS = 60.0

_FIRST_PAUSE_SECONDS = 0.2
_RECORDING_PAUSES = (0.1, 0.5, 2.0)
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
    work: Work
    reconcile: Work | None = None
    result_type: Any = Any
    not_applied: tuple[type[BaseException], ...] = ()
    _retries_used: int = 0
    _last_error: Exception | None = None

    def steps(self) -> Steps:
        if running.get() is not None:
            self._refuse_recursion()
        start, poll_seconds = self.start, 0.002
        while True:
            start.token = f"{_chance.getrandbits(64):x}"
            asked = time.monotonic()
            try:
                ruling: Ruling = yield start
            except StoreError as failure:
                if self._last_error is None:  # StoreError says that nothing ran
                    raise
                raise InDoubt(f"{start.key} is in doubt: {failure}", key=start.key, job=start.caller.job) from failure
            record = ruling.record
            if record is None or ruling.status in ("CONFLICT", "EXHAUSTED", "NOT_APPLIED"):
                raise self._refusal(ruling)
            if ruling.status == "REPLAY":
                return self._stored_result(record)
            if ruling.status == "WAIT":
                yield (poll_seconds := min(poll_seconds * 2, 0.25))
                continue
            is_done, result = yield from (
                self._attempt(record, asked) if ruling.status == "STARTED" else self._settle_doubt(ruling, record)
            )
            if is_done:
                return result

    def _attempt(self, record: Effect, asked: float) -> Steps:
        limits, token = self.start.limits, self.start.token
        renewal = Renew(record.job, record.key, token, limits.lease)
        self.heartbeat.keep(renewal, limits.deadline and record.budget_since + limits.deadline)
        current = self._current(record)
        try:
            try:
                # A worker that was paused since it asked may have been replaced.
                if time.monotonic() - asked > limits.lease / 2 and not (yield renewal):
                    raise NeverDispatchedError("the lease ran out before the attempt began")
                result = yield Invoke(self.work, record.ignored, current)
            except GeneratorExit:
                raise
            except BaseException as error:
                yield from self._fail(record, error, current)
                return False, None
            try:
                yield from self._finish(record, "COMMITTED", _storable(result))
            except StoreError as error:
                message = f"{record.key} ran, but its receipt could not be recorded: {error}"
                raise InDoubt(message, key=record.key, job=record.job) from error
            return True, result
        finally:
            self.heartbeat.drop(token)

    def _fail(self, record: Effect, error: BaseException, current: Current) -> Steps:
        # Another effect's NotApplied says nothing of what this one did before calling it.
        is_certain = isinstance(error, NeverDispatchedError) or (
            isinstance(error, (NotApplied, *self.not_applied)) and error not in current.inner_errors
        )
        try:
            held_lease = yield from self._finish(record, "NOT_APPLIED" if is_certain else "IN_DOUBT", None, error)
        except StoreError as failure:
            if not isinstance(error, Exception):
                raise error from failure
            raise InDoubt(f"{record.key} is in doubt: {failure}", key=record.key, job=record.job) from error
        if not isinstance(error, Exception):
            raise error
        self._last_error = error
        pause = getattr(error, "retry_after", None)
        pause = pause if isinstance(pause, int | float) else None
        wants_retry = pause is not None if is_certain else self.policy.replay_safe
        has_budget = record.budget_spent < self.start.limits.max_attempts
        self.start.may_attempt = held_lease and wants_retry and has_budget and (yield from self._back_off(pause))

    def _finish(
        self, record: Effect, outcome: Outcome, result: str | None, error: BaseException | None = None
    ) -> Steps:
        name = None if error is None else type(error).__name__
        token, grant = self.start.token, self.start.caller.grant
        finish = Finish(record.job, record.key, token, record.attempts, record.digest, outcome, result, name, grant)
        for pause in _RECORDING_PAUSES:
            try:
                return (yield finish)
            except StoreError:
                yield pause
        return (yield finish)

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
            if not isinstance(error, NeverDispatchedError) and (yield from self._back_off()):
                return False, None
            raise self._doubt(ruling, f"Looking it up failed with {type(error).__name__}. ") from error
        if is_found:
            yield replace(report, answer="FOUND", result=_storable(found))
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
        return Current(record.job, record.key, record.attempts, running.get())

    def _refuse_recursion(self) -> None:
        outer = running.get()
        while outer is not None:
            if (outer.job, outer.name) == (self.start.caller.job, self.start.key):
                raise RuntimeError(f"{outer.name} was called from inside itself, and would wait for ever")
            outer = outer.outer

    def _stored_result(self, record: Effect) -> Any:
        if record.result is None:
            why = "has been pruned" if record.payload is None else "could not be stored"
            raise ResultUnavailable(f"{record.key} was committed, and its result {why}", key=record.key, job=record.job)
        return values.decode(record.result, self.result_type)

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
            fields = values.differing_fields(record.payload, self.start.payload) if record.payload else []
            error = Conflict(
                f"{key} is already {record.state.replace('_', ' ')} with another {', '.join(fields) or 'payload'}"
            )
            error.fields = fields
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


def _storable(result: object) -> str | None:
    try:
        return values.encode(result)
    except TypeError:  # the effect happened all the same
        return None
