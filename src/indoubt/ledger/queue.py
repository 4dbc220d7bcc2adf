"""Effects that are rows in a durable queue, written in the very transaction that commits them."""

from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from indoubt.history.ledger import OTHER_FUNCTION, READ_ACTION, Effect, Message, Reason, Request
from indoubt.ledger import values
from indoubt.ledger.authority import find_denial
from indoubt.ledger.operation import Caller, Operation, log
from indoubt.ledger.tables import EFFECTS, REQUESTS, address, queue_space
from indoubt.store.transactions import Transaction

DEFAULT_MAX_DELIVERIES = 10
NEVER = 1e18  # when a dead letter is due: it stays in the index, where it can be listed and is never claimed


class CommitReceipt(Struct, frozen=True):
    id: str | None
    job: str
    key: str
    digest: str
    payload: Any
    result: Any


class Decision(Struct, frozen=True):
    status: Literal["PENDING", "COMMITTED", "REPLAY", "CONFLICT", "DENIED", "FOUND", "ABSENT", "IN_DOUBT"]
    reason: Reason | None = None
    request: str | None = None
    receipt: CommitReceipt | None = None
    fields: list[str] = []


class Delivery(Struct, frozen=True):
    id: str
    queue: str
    job: str
    key: str
    payload: Any
    number: int


class Begin(Operation[Decision]):
    hopeful: ClassVar[bool] = True

    request: Request

    def decide(self, transaction: Transaction) -> Decision:
        request = self.request
        caller = Caller(request.job, request.subject, request.grant)
        if reason := find_denial(transaction, caller, request.action, request.resource):
            _log(transaction, "begin", "DENIED", request, reason=reason)
            return Decision("DENIED", reason)
        if transaction.get(REQUESTS, request.id) is None:
            transaction.put(REQUESTS, request.id, request)
            _log(transaction, "begin", "PENDING", request)
        return Decision("PENDING", request=request.id)


class Commit(Operation[Decision]):
    request: str
    effect_id: str
    subject: str | None = None  # None is the subject that began it

    def decide(self, transaction: Transaction) -> Decision:
        request = transaction.get(REQUESTS, self.request)
        if request is None:
            raise LookupError(f"no request has the id {self.request!r}; `begin` gives one")
        acting = replace(request, subject=self.subject or request.subject)
        caller = Caller(acting.job, acting.subject, acting.grant)
        if reason := find_denial(transaction, caller, request.action, request.resource):
            _log(transaction, "commit", "DENIED", acting, reason=reason)
            return Decision("DENIED", reason, request.id)
        record = self.find_earlier(transaction, request)
        if record is not None and record.id == self.effect_id:
            transaction.put(REQUESTS, request.id, request)  # a confirmed commit vouches for the one that was not
            return Decision("COMMITTED", request=request.id, receipt=_receipt(record))
        if record is not None and (record.action, record.resource) != (request.action, request.resource):
            _log(transaction, "commit", "CONFLICT", acting, reason=OTHER_FUNCTION)
            fields = ["action" if record.action != request.action else "queue"]
            return Decision("CONFLICT", request=request.id, fields=fields)
        if record is not None and (record.state, record.digest) == ("committed", request.digest):
            _log(transaction, "commit", "REPLAY", acting, id=record.id)
            return Decision("REPLAY", request=request.id, receipt=_receipt(record))
        if record is not None:
            _log(transaction, "commit", "CONFLICT", acting)
            fields = (
                values.differing_fields(record.payload, request.payload) if record.payload and request.payload else []
            )
            return Decision("CONFLICT", request=request.id, fields=fields)
        _log(transaction, "commit", "COMMITTED", acting, id=self.effect_id)
        return Decision("COMMITTED", request=request.id, receipt=_receipt(self._enqueue(transaction, request)))

    def find_earlier(self, transaction: Transaction, request: Request) -> Effect | None:
        record = transaction.get(EFFECTS, address(request.job, request.key))
        return None if record is None or record.state == "not_applied" else record

    def _enqueue(self, transaction: Transaction, request: Request) -> Effect:
        shared: dict[str, Any] = {name: getattr(request, name) for name in ("job", "key", "digest", "payload")}
        shared["id"], now = self.effect_id, transaction.now
        record = Effect(action=request.action, resource=request.resource, state="committed", updated=now, **shared)
        transaction.put(EFFECTS, address(request.job, request.key), record)
        message = Message(queue=request.resource, available=now, **shared)
        transaction.put(queue_space(message.queue), message.id, message, now)
        return record


class Lookup(Operation[Decision]):
    caller: Caller
    key: str
    resource: str | None = None

    def decide(self, transaction: Transaction) -> Decision:
        caller = self.caller
        record = transaction.get(EFFECTS, address(caller.job, self.key))
        # The stored resource, or a grant for one queue could read another's receipts by naming its own.
        resource = record.resource if record else self.resource or self.key
        facts = {"subject": caller.subject, "grant": caller.grant, "action": READ_ACTION, "resource": resource}
        if reason := find_denial(transaction, caller, READ_ACTION, resource):
            decision = Decision("DENIED", reason)
        elif record is None or record.state == "not_applied":
            decision = Decision("ABSENT")
        elif record.state == "committed":
            decision = Decision("FOUND", receipt=_receipt(record))
            facts |= {"id": record.id, "digest": record.digest}
        else:
            decision = Decision("IN_DOUBT")
        log(transaction, "lookup", decision.status, caller.job, self.key, reason=reason, **facts)
        return decision


class Claim(Operation[Delivery | None]):
    queue: str
    lease: float
    max_deliveries: int = DEFAULT_MAX_DELIVERIES

    def decide(self, transaction: Transaction) -> Delivery | None:
        space, now = queue_space(self.queue), transaction.now
        spent: set[str] = set()
        while ids := [key for key, _ in transaction.store.due(space.name, now, 2 * len(spent) + 1) if key not in spent]:
            for message in (transaction.get(space, each) for each in ids):
                if message is None or message.available is None or message.available > now:
                    continue
                if message.deliveries - message.deliveries_forgiven < self.max_deliveries:
                    return self._deliver(transaction, message)
                spent.add(message.id)
                transaction.put(space, message.id, replace(message, dead=True, available=NEVER), NEVER)
                log(transaction, "claim", "DEAD", message.job, message.key, id=message.id, attempt=message.deliveries)
        return None

    def _deliver(self, transaction: Transaction, message: Message) -> Delivery:
        message = replace(message, deliveries=message.deliveries + 1, available=transaction.now + self.lease)
        transaction.put(queue_space(self.queue), message.id, message, message.available)
        log(transaction, "claim", "CLAIMED", message.job, message.key, id=message.id, attempt=message.deliveries)
        return as_delivery(message)


class Redeliver(Operation[None]):
    """Gives a dead letter its deliveries anew."""

    queue: str
    id: str

    def decide(self, transaction: Transaction) -> None:
        message = _find_message(transaction, self.queue, self.id)
        if message.dead:
            message = replace(message, dead=False, available=transaction.now, deliveries_forgiven=message.deliveries)
            transaction.put(queue_space(self.queue), self.id, message, message.available)
            log(transaction, "redeliver", "WAITING", message.job, message.key, id=self.id)


class Acknowledge(Operation[bool]):
    """Replies False if the claim ran out and another consumer has the message."""

    queue: str
    id: str
    number: int

    def decide(self, transaction: Transaction) -> bool:
        message = _find_message(transaction, self.queue, self.id)
        is_latest = message.deliveries == self.number
        if is_latest:
            done = replace(message, available=None, payload=None, dead=False)
            transaction.put(queue_space(self.queue), self.id, done)
        status = "ACKNOWLEDGED" if is_latest else "STALE"
        log(transaction, "acknowledge", status, message.job, message.key, id=self.id, attempt=self.number)
        return is_latest


def as_delivery(message: Message) -> Delivery:
    payload = msgspec.json.decode(message.payload or "null")
    return Delivery(message.id, message.queue, message.job, message.key, payload, message.deliveries)


def _find_message(transaction: Transaction, queue: str, message_id: str) -> Message:
    if (message := transaction.get(queue_space(queue), message_id)) is None:
        raise LookupError(f"queue {queue!r} has no message {message_id!r}")
    return message


def _receipt(record: Effect) -> CommitReceipt:
    payload, result = (msgspec.json.decode(text or "null") for text in (record.payload, record.result))
    return CommitReceipt(record.id, record.job, record.key, record.digest, payload, result)


def _log(
    transaction: Transaction, step: Literal["begin", "commit"], status: str, request: Request, **facts: Any
) -> None:
    shared = {name: getattr(request, name) for name in ("subject", "grant", "action", "resource", "digest")}
    log(transaction, step, status, request.job, request.key, request=request.id, **shared, **facts)
