"""The ledger's requests over HTTP. Their docstrings are the OpenAPI description."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from indoubt.common.times import LATEST_TIME
from indoubt.history.ledger import Effect, Entry, Reason, State
from indoubt.ledger.attempts import UNNAMED_ACTION, Cause, Outcome, Status
from indoubt.ledger.authority import MAX_DELEGATIONS
from indoubt.ledger.operation import DEFAULT_JOB
from indoubt.ledger.queue import DEFAULT_MAX_DELIVERIES
from indoubt.ledger.tables import DEFAULT_QUEUE, check_name

PAGE_SIZE = 500

Seconds = Annotated[float, Meta(gt=0, lt=LATEST_TIME)]
Time = Annotated[float, Meta(ge=0, lt=LATEST_TIME)]
Count = Annotated[int, Meta(ge=1, lt=2**62)]
Note = Annotated[str, Meta(max_length=2000)]
_FOR_PYTHON = "Only the Python client sends this."
ForPython = Annotated[str | None, Meta(description=_FOR_PYTHON)]

_NAMES = {"job", "key", "subject", "issuer", "grant", "parent", "action", "resource", "queue", "id", "token", "request"}
_NAMES |= {"after_job", "after_key", "old_key", "origin", "same_as"}


class Problem(Struct):
    error: str
    message: str


class Identity(Struct):
    subject: str
    role: str
    jobs: tuple[str, ...]
    queues: tuple[str, ...]
    now: float


class Given(Struct, kw_only=True, forbid_unknown_fields=True):
    def __post_init__(self) -> None:
        for what in _NAMES.intersection(self.__struct_fields__):
            if (name := getattr(self, what)) is not None:
                check_name(what, name)


class AboutKey(Given, kw_only=True):
    key: str
    job: str = DEFAULT_JOB
    grant: str | None = None
    subject: Annotated[str | None, Meta(description="If given, it must be the token's.")] = None


class StartCall(AboutKey, kw_only=True):
    """Ask to attempt an effect. Act only on STARTED, and then call finish. On WAIT, ask again shortly."""

    token: Annotated[str, Meta(description="Random, and new for each attempt. Reuse it only to resend this request.")]
    payload: Raw
    action: str = UNNAMED_ACTION
    resource: str | None = None
    ignored: Annotated[str | None, Meta(description="Kept for later attempts, and never compared.")] = None
    lease: Seconds = 30.0
    max_attempts: Count = 10
    deadline: Seconds | None = None
    key_lifetime: Annotated[Seconds | None, Meta(description="Only if the service honours service_key.")] = None
    may_attempt: bool = True
    owner: Annotated[str, Meta(pattern=r"^([\w.-]{0,60}/[1-9]\d{0,8})?$", description=_FOR_PYTHON)] = ""
    origin: ForPython = None
    old_key: ForPython = None
    same_as: ForPython = None


class Started(Struct):
    status: Status
    now: float
    service_key: str
    record: Effect | None
    reason: Reason | None


class RenewCall(AboutKey, kw_only=True):
    """Extend an attempt's lease. False if it was lost."""

    token: str
    lease: Seconds = 30.0


class FinishCall(AboutKey, kw_only=True):
    """Say how an attempt ended. `attempt` is the record's `attempts` when it started. False if its lease was lost."""

    token: str
    attempt: Count
    outcome: Outcome
    digest: Annotated[str | None, Meta(description="The record's. Needed only once the lease is lost.")] = None
    result: Raw = field(default_factory=Raw)
    result_types: ForPython = None
    error: Note | None = None
    cause: Annotated[Cause, Meta(description="Of NOT_APPLIED. After REFUSED, service_key changes.")] = "REFUSED"


class WithdrawCall(AboutKey, kw_only=True):
    """Say that nothing ran under a start whose reply never came. False if that start has not been recorded."""

    token: str


class ReconcileCall(AboutKey, kw_only=True):
    """Report what the service said about an effect in doubt. `asked` is the `now` of the start that reported it."""

    digest: str
    attempts: Count
    asked: Time
    answer: Literal["FOUND", "ABSENT", "FAILED"]
    settle: Time | None = None
    result: Raw = field(default_factory=Raw)
    result_types: ForPython = None


class ResolveCall(AboutKey, kw_only=True):
    """Say what became of an effect in doubt. With `attempts`, it is refused if there has been another since."""

    committed: bool
    result: Raw = field(default_factory=Raw)
    note: Note | None = None
    attempts: int | None = None


class BeginCall(AboutKey, kw_only=True):
    """Ask to put a message in a queue. A random `id` makes the request safe to resend."""

    payload: Raw
    queue: str = DEFAULT_QUEUE
    action: str = "enqueue"
    id: str | None = None


class CommitCall(Given, kw_only=True):
    """Commit what begin returned. With a random `id`, a resent request is answered COMMITTED and not REPLAY."""

    request: str
    id: str | None = None
    subject: str | None = None


class LookupCall(AboutKey, kw_only=True):
    """Ask for an effect's receipt."""

    queue: str = DEFAULT_QUEUE


class ClaimCall(Given, kw_only=True):
    """Take a queue's oldest message, for the length of a lease. One that has had its deliveries is set aside."""

    queue: str = DEFAULT_QUEUE
    lease: Seconds = 30.0
    max_deliveries: Count = DEFAULT_MAX_DELIVERIES


class RedeliverCall(Given, kw_only=True):
    """Give a dead letter its deliveries anew."""

    id: str
    queue: str = DEFAULT_QUEUE


class AcknowledgeCall(Given, kw_only=True):
    """Say that a claimed message is dealt with. False if another consumer has it now."""

    id: str
    number: Count
    queue: str = DEFAULT_QUEUE


class GrantCall(Given, kw_only=True):
    """Issue a grant, or with `parent` delegate one. The reply is null, or the reason for a denial."""

    id: str
    subject: str
    actions: tuple[str, ...]
    job: str = DEFAULT_JOB
    resources: tuple[str, ...] = ("*",)
    issuer: str | None = None
    expires: Time | None = None
    delegations: Annotated[int, Meta(ge=0, le=MAX_DELEGATIONS)] = 0
    parent: str | None = None


class FindGrantCall(Given, kw_only=True):
    """Read one grant."""

    id: str


class RevokeCall(Given, kw_only=True):
    """Revoke either a grant, or every write of a job."""

    grant: str | None = None
    job: str | None = None
    note: Note | None = None


class PruneCall(Given, kw_only=True):
    """Drop the payloads and results of old committed effects."""

    older_than: Seconds


class EffectsQuery(Given, kw_only=True):
    """List effects. An empty page is the last."""

    job: str | None = None
    key: str | None = None
    state: State | None = None
    after_job: str | None = None
    after_key: str | None = None


class LogQuery(Given, kw_only=True):
    """List the decisions about one key of a job, or all of them. An empty page is the last."""

    job: str | None = None
    key: str | None = None
    after: Annotated[int, Meta(ge=0, lt=2**62)] = 0


LogPage = list[tuple[int, Entry]]
