"""The life of one key, as operations. No I/O happens here.

Invariants:
- `committed` is final.
- An attempt starts only if no earlier one may have been applied, or the service will recognise its key.
- The service's key changes only while no attempt is in doubt.
- An attempt's doubt ends only with its own definite answer, a settled lookup, or a person's word.
- An attempt that has lost its lease changes nothing that a newer one wrote, but a success is never thrown away.
"""

from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from indoubt.history.ledger import OTHER_FUNCTION, Attempt, Effect, Reason
from indoubt.ledger.authority import find_denial
from indoubt.ledger.operation import Caller, Operation, log
from indoubt.ledger.owners import describe_owner, is_dead
from indoubt.ledger.tables import EFFECTS, address
from indoubt.store.transactions import Transaction

Outcome = Literal["COMMITTED", "NOT_APPLIED", "IN_DOUBT"]
# Why an attempt was not applied. Only a refusal spends the service's key, and a pause costs no attempt.
Cause = Literal["REFUSED", "POSTPONED", "PAUSED"]
Status = Literal["STARTED", "REPLAY", "CONFLICT", "WAIT", "DENIED", "EXHAUSTED", "NOT_APPLIED", "IN_DOUBT"]


ANY_FUNCTION = "*"
UNNAMED_ACTION = "effect"  # of a worker in another language that gives none


class Limits(Struct, frozen=True, gc=False):
    lease: float
    max_attempts: int
    deadline: float | None = None
    key_lifetime: float | None = None  # None unless the effect is replay-safe


class Ruling(Struct, gc=False):
    status: Status
    now: float
    record: Effect | None = None
    reason: Reason | None = None


class Start(Operation[Ruling]):
    hopeful: ClassVar[bool] = True

    caller: Caller
    key: str
    action: str
    resource: str
    payload: str
    digest: str
    ignored: str | None
    limits: Limits
    owner: str
    token: str = ""
    may_attempt: bool = True
    origin: str | None = None  # as in Effect. ANY_FUNCTION if the author has named the action
    old_key: str | None = None  # how version 1 wrote this key, if otherwise
    same_as: str | None = None  # the digest of a record with no origin, which the caller has found to be this call's

    def decide(self, transaction: Transaction) -> Ruling:
        now = transaction.now
        denial = find_denial(transaction, self.caller, self.action, self.resource)
        # One who did hold the permission is still told what became of the effect: revoking hides nothing.
        if denial is not None and denial not in ("REVOKED", "EXPIRED"):
            return self._rule(transaction, "DENIED", None, denial)
        record = transaction.get(EFFECTS, address(self.caller.job, self.key))
        if self.old_key is not None:
            old = transaction.get(EFFECTS, address(self.caller.job, self.old_key))
            if old is not None and (record is None or old.state != "not_applied"):
                return replace(self, key=self.old_key, old_key=None).decide(transaction)
        if record is not None and record.running is not None:
            if record.running.token == self.token:
                # Its commit was not confirmed, and so may be on no standby. One that is confirmed vouches for it.
                save(transaction, record)
                return Ruling("STARTED", now, record)
            record = lapse_if_abandoned(transaction, record)
        if record is None or record.state == "not_applied":
            if denial is not None:
                return self._rule(transaction, "DENIED", None, denial)
            if record is not None and self._is_spent(record, now):
                return self._rule(transaction, "EXHAUSTED", record)
            if not self.may_attempt:
                return self._rule(transaction, "NOT_APPLIED", record)
            return self._launch(transaction, self._anew(record, now), None)
        if record.origin is None and record.digest == self.same_as:
            return replace(self, digest=record.digest)._repeat(transaction, record, denial)
        if is_another_function(record, self.action, self.origin):
            self._log(transaction, "CONFLICT", OTHER_FUNCTION, None)
            return Ruling("CONFLICT", now, record)
        if record.digest != self.digest:
            return self._rule(transaction, "CONFLICT", record)
        return self._repeat(transaction, record, denial)

    def _repeat(self, transaction: Transaction, record: Effect, denial: Reason | None) -> Ruling:
        now = transaction.now
        if record.state == "committed":
            return self._rule(transaction, "REPLAY", record)
        if record.state == "running":
            return Ruling("WAIT", now, record)
        is_known_to_service = self.limits.key_lifetime is not None and now < (record.key_expires or 0)
        if is_known_to_service and self.may_attempt and denial is None and not self._is_spent(record, now):
            return self._launch(transaction, record, "replay_safe")
        return self._rule(transaction, "IN_DOUBT", record, denial)

    def _is_spent(self, record: Effect, now: float) -> bool:
        deadline = self.limits.deadline
        is_late = deadline is not None and record.budget_spent > 0 and now >= record.budget_since + deadline
        return is_late or record.budget_spent >= self.limits.max_attempts

    def _anew(self, old: Effect | None, now: float) -> Effect:
        lifetime = self.limits.key_lifetime
        return Effect(
            job=self.caller.job,
            key=self.key,
            action=self.action,
            resource=self.resource,
            state="not_applied",
            digest=self.digest,
            updated=now,
            origin=self.origin,
            payload=self.payload,
            ignored=self.ignored,
            attempts=old.attempts if old else 0,
            budget_since=old.budget_since if old and old.budget_spent else now,
            budget_spent=old.budget_spent if old else 0,
            key_expires=None if lifetime is None else now + lifetime,
            key_number=old.key_number + old.key_is_spent if old else 0,
        )

    def _launch(self, transaction: Transaction, record: Effect, basis: str | None) -> Ruling:
        now = transaction.now
        attempt = Attempt(token=self.token, owner=self.owner, lease_until=now + self.limits.lease)
        attempts, spent = record.attempts + 1, record.budget_spent + 1
        record = replace(record, state="running", running=attempt, attempts=attempts, budget_spent=spent, updated=now)
        transaction.put(EFFECTS, address(record.job, record.key), record, attempt.lease_until)
        self._log(transaction, "STARTED", basis, attempts)
        return Ruling("STARTED", now, record)

    def _rule(
        self, transaction: Transaction, status: Status, record: Effect | None, reason: Reason | None = None
    ) -> Ruling:
        self._log(transaction, status, reason, None)
        return Ruling(status, transaction.now, record, reason)

    def _log(self, transaction: Transaction, status: Status, reason: str | None, attempt: int | None) -> None:
        caller = self.caller
        log(
            transaction,
            "call",
            status,
            caller.job,
            self.key,
            subject=caller.subject,
            grant=caller.grant,
            action=self.action,
            resource=self.resource,
            digest=self.digest,
            attempt=attempt,
            reason=reason,
        )


class Renew(Operation[bool]):
    hopeful: ClassVar[bool] = True

    job: str
    key: str
    token: str
    lease: float

    def decide(self, transaction: Transaction) -> bool:
        record = transaction.get(EFFECTS, address(self.job, self.key))
        if record is None or record.running is None or record.running.token != self.token:
            return False
        attempt = replace(record.running, lease_until=transaction.now + self.lease)
        transaction.put(EFFECTS, address(self.job, self.key), replace(record, running=attempt), attempt.lease_until)
        return True


class Finish(Operation[bool]):
    """Replies whether the attempt still held its lease."""

    hopeful: ClassVar[bool] = True

    job: str
    key: str
    token: str
    attempt: int
    digest: str
    outcome: Outcome
    result: str | None = None
    error: str | None = None  # the exception's type alone: its message may quote a secret
    grant: str | None = None  # for a server, which takes the word only of one who was allowed to try
    result_types: str | None = None
    cause: Cause = "REFUSED"

    def decide(self, transaction: Transaction) -> bool:
        record = transaction.get(EFFECTS, address(self.job, self.key))
        if record is None:
            return False
        holds_lease = record.running is not None and record.running.token == self.token
        late = {} if holds_lease else {"reason": "late", "digest": self.digest}
        log(transaction, "finish", self.outcome, self.job, self.key, attempt=self.attempt, note=self.error, **late)
        if record.state == "committed":
            return holds_lease
        changes: dict[str, Any] = {"running": None} if holds_lease else {}
        others = record.doubtful and tuple(attempt for attempt in record.doubtful if attempt != self.attempt)
        if self.outcome == "NOT_APPLIED":
            changes["doubtful"] = others
            if holds_lease and self.cause == "PAUSED":
                changes["budget_spent"] = record.budget_spent - 1
            elif holds_lease and self.cause == "REFUSED" and not others:
                changes["key_is_spent"] = True
        elif self.outcome == "COMMITTED" and self.digest == record.digest:
            changes |= {"succeeded": True, "result": self.result, "result_types": self.result_types}
        else:  # a success with a payload that has since been corrected is for a person to look at
            changes |= {"doubtful": (*others, self.attempt), "doubt_since": transaction.now}
        save(transaction, replace(record, **changes))
        return holds_lease


class Withdraw(Operation[bool]):
    """Ends an attempt whose caller never heard that it had started, and so ran nothing. False if there is none."""

    job: str
    key: str
    token: str

    def decide(self, transaction: Transaction) -> bool:
        record = transaction.get(EFFECTS, address(self.job, self.key))
        if record is None or record.running is None or record.running.token != self.token:
            return False
        finish = Finish(self.job, self.key, self.token, record.attempts, record.digest, "NOT_APPLIED", cause="PAUSED")
        return finish.decide(transaction)


class Reconcile(Operation[Effect | None]):
    """What the service said when it was asked at `asked`, about a key that had had `attempts` attempts."""

    job: str
    key: str
    digest: str
    attempts: int
    asked: float
    settle: float | None
    answer: Literal["FOUND", "ABSENT", "FAILED"]
    result: str | None = None
    grant: str | None = None
    result_types: str | None = None

    def decide(self, transaction: Transaction) -> Effect | None:
        record = transaction.get(EFFECTS, address(self.job, self.key))
        if record is None:
            return None
        status: str = self.answer
        if self.answer == "FOUND" and record.state != "committed" and record.digest == self.digest:
            found = replace(record, succeeded=True, result=self.result, result_types=self.result_types)
            record = save(transaction, found)
        elif (
            self.answer == "ABSENT"
            and (record.state, record.attempts) == ("in_doubt", self.attempts)
            and self.settle is not None
            and self.asked >= record.doubt_since + self.settle
        ):
            status, record = "SETTLED", save(transaction, replace(record, doubtful=()))
        log(transaction, "reconcile", status, self.job, self.key, attempt=self.attempts, digest=self.digest)
        return record


class Resolve(Operation[Effect]):
    """A person's word on an effect in doubt. "Not applied" also gives it a new budget and a new service key."""

    job: str
    key: str
    committed: bool
    result: str | None = None
    subject: str | None = None
    note: str | None = None
    attempts: int | None = None  # as the person saw it: their word is not about an attempt made since
    only_in_doubt: bool = False  # nor is it meant to follow another person's

    def decide(self, transaction: Transaction) -> Effect:
        record = transaction.get(EFFECTS, address(self.job, self.key))
        if record is None:
            raise LookupError(f"job {self.job!r} has no effect with the key {self.key!r}")
        record = lapse_if_abandoned(transaction, record)
        if self.only_in_doubt and record.state in ("committed", "not_applied"):
            now = record.state.replace("_", " ")
            raise ValueError(
                f"{self.key} has been settled since, and is {now}. Yours was not stored; look at it once more"
            )
        if record.state == "committed" and self.committed:
            return record
        if record.running is not None:
            raise ValueError(
                f"{self.key} is running, and so cannot be resolved: it could still act. If it hangs, stop "
                f"{describe_owner(record.running.owner)} first"
            )
        if record.state == "committed":
            raise ValueError(f"{self.key} is committed, and so cannot be resolved")
        if self.attempts not in (None, record.attempts):
            raise ValueError(f"{self.key} has been attempted again since; look at it once more")
        status = "COMMITTED" if self.committed else "NOT_APPLIED"
        log(transaction, "resolve", status, self.job, self.key, subject=self.subject, note=self.note)
        if self.committed:
            return save(transaction, replace(record, succeeded=True, result=self.result))
        return save(transaction, replace(record, doubtful=(), budget_spent=0, key_is_spent=True))


def is_another_function(record: Effect, action: str, origin: str | None) -> bool:
    """A script's function has no module, and is taken for any function of its name."""
    if record.id is not None:
        return True
    if (UNNAMED_ACTION, None) in ((record.action, record.origin), (action, origin)):
        return False
    if record.action != action:
        return True
    origins = record.origin or ANY_FUNCTION, origin or ANY_FUNCTION
    if ANY_FUNCTION in origins or origins[0] == origins[1]:
        return False
    (first_module, _, first_name), (module, _, name) = (each.partition(":") for each in origins)
    return first_name != name or bool(first_module and module)


def is_abandoned(record: Effect, now: float) -> bool:
    attempt = record.running
    return attempt is not None and (attempt.lease_until <= now or is_dead(attempt.owner, attempt.token))


def lapse_if_abandoned(transaction: Transaction, record: Effect) -> Effect:
    if record.running is None or not is_abandoned(record, transaction.now):
        return record
    log(transaction, "lapse", "IN_DOUBT", record.job, record.key, attempt=record.attempts)
    since = max(record.doubt_since, min(transaction.now, record.running.lease_until))
    doubtful = (*record.doubtful, record.attempts)
    return save(transaction, replace(record, running=None, doubtful=doubtful, doubt_since=since))


def save(transaction: Transaction, record: Effect) -> Effect:
    """Store a record, in the state that its facts imply."""
    now, due = transaction.now, None
    if record.running is not None:
        due = record.running.lease_until
    elif record.succeeded:
        record = replace(record, state="committed", updated=now, **_FORGOTTEN_ON_COMMIT)
    elif record.doubtful:
        record, due = replace(record, state="in_doubt", updated=now), record.doubt_since
    else:
        record = replace(record, state="not_applied", updated=now, ignored=None)
    transaction.put(EFFECTS, address(record.job, record.key), record, due)
    return record


_FORGOTTEN_ON_COMMIT: dict[str, Any] = {
    "ignored": None,
    "doubtful": (),
    "doubt_since": 0,
    "budget_since": 0,
    "budget_spent": 0,
    "key_expires": None,
    "key_is_spent": False,
    "succeeded": False,
}
