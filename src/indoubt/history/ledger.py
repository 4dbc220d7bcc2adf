"""What the ledger stores. The ledger writes these, and the checker reads them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

READ_ACTION = "read"
OTHER_FUNCTION = "other_function"  # the reason for a conflict that is not about the payload

State = Literal["running", "committed", "not_applied", "in_doubt"]
Reason = Literal["REVOKED", "EXPIRED", "SCOPE_MISMATCH", "SUBJECT_MISMATCH", "NO_GRANT"]
EffectStep = Literal["call", "lapse", "finish", "reconcile", "resolve", "prune"]
Step = EffectStep | Literal["begin", "commit", "lookup", "claim", "acknowledge", "redeliver", "grant", "revoke"]


class Stored(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    pass


class Grant(Stored, frozen=True, kw_only=True):
    id: str
    issuer: str
    subject: str
    job: str
    actions: tuple[str, ...]
    resources: tuple[str, ...]
    expires: float | None = None
    delegations: int = 0
    parent: str | None = None
    revoked: bool = False


class Job(Stored, frozen=True, kw_only=True):
    """Stored only once a job has grants or is revoked."""

    job: str
    has_grants: bool = False
    revoked: bool = False


class Attempt(Stored, frozen=True, kw_only=True):
    token: str
    owner: str
    lease_until: float


class Effect(Stored, frozen=True, kw_only=True):
    job: str
    key: str
    action: str
    resource: str
    state: State
    digest: str
    updated: float  # while it runs, when its attempt began
    origin: str | None = None  # the function, as module:name. None from version 1, the queue or another language
    payload: str | None = None  # canonical JSON; gone once pruned
    ignored: str | None = None  # the first values of ignored arguments, while they may be needed again
    result: str | None = None  # JSON; None if it could not be stored, or was pruned
    result_types: str | None = None  # None where only the declared type can say
    attempts: int = 0
    running: Attempt | None = None
    doubtful: tuple[int, ...] = ()  # attempts that may have been applied
    doubt_since: float = 0
    budget_since: float = 0
    budget_spent: int = 0
    key_expires: float | None = None  # until when the service will know the key
    key_number: int = 0  # how many keys the service has been sent before this one
    key_is_spent: bool = False  # the service may have saved a refusal under it
    succeeded: bool = False  # known while a newer attempt still runs; the record commits when that one ends
    id: str | None = None  # of a queued effect


class Request(Stored, frozen=True, kw_only=True):
    id: str
    job: str
    key: str
    subject: str | None = None
    grant: str | None = None
    action: str
    resource: str
    digest: str
    payload: str | None = None


class Message(Stored, frozen=True, kw_only=True):
    id: str
    queue: str
    job: str
    key: str
    digest: str
    payload: str | None = None
    deliveries: int = 0
    available: float | None = None  # None once acknowledged
    dead: bool = False  # it has used up its deliveries, and waits for a person
    deliveries_forgiven: int = 0


class Entry(Stored, frozen=True, kw_only=True):
    """One decision. It holds digests, never payloads."""

    time: float
    step: Step
    status: str
    job: str
    key: str | None = None
    subject: str | None = None
    grant: str | None = None
    action: str | None = None
    resource: str | None = None
    digest: str | None = None
    attempt: int | None = None
    reason: str | None = None
    request: str | None = None
    id: str | None = None
    issued: Grant | None = None
    note: str | None = None


class Snapshot(NamedTuple):
    """A ledger at one moment. The log must be read first, and each part only once."""

    log: Iterable[tuple[int, Entry]]
    effects: Iterable[Effect]
    requests: Iterable[Request]
    messages: Iterable[Message]
    grants: Iterable[Grant]
    jobs: Iterable[Job]
