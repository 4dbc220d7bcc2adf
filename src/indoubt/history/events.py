"""What can happen in a run. Events state facts; only the checker draws conclusions."""

from typing import Literal, TypeGuard

from msgspec import Struct

from indoubt.history.ledger import Effect, Entry, Grant, Job, Message, Request

Identity = dict[str, str]
ClaimStatus = Literal["committed", "failed", "revoked", "unknown"]
WireKind = Literal["crash", "reset", "timeout", "error", "late_commit", "stream_cut", "server_crash"]
# Those that only some services can give, and only at some requests.
ServiceKind = Literal["slow_write", "token_expiry", "refusal", "batch_failure", "stale_read", "older_pages"]
MachineKind = Literal["disk_full", "machine_loss", "sigterm", "overlap", "delay", "pause"]
AnswerKind = Literal["denial", "invalid_output", "in_flight", "outage", "exhaustion"]
StateKind = Literal["checkpoint_missing", "checkpoint_stale", "checkpoint_corrupt", "checkpoint_newer", "memory_loss"]
FaultKind = Literal[
    WireKind,
    ServiceKind,
    MachineKind,
    AnswerKind,
    StateKind,
    "serialization_failure",
    "restart",
    "lost",
    "partial_failure",
    "revoke",
    "key_expiry",
]
State = Literal[
    "created",
    "running",
    "checkpointed",
    "waiting_for_tool",
    "recovering",
    "resumed",
    "completed",
    "failed",
    "timed_out",
]
BranchState = Literal["succeeded", "failed", "timed_out", "not_started"]
Phase = Literal["before", "after"]
# A relay is a tool whose own effect is a write to a service, and is judged there.
Role = Literal["write", "undeclared_write", "relay", "acknowledge", "lookup", "read"]
EventName = Literal[  # those that a schedule can count
    "http.request",
    "smtp.message",
    "tool.call",
    "model.request",
    "worker.start",
    "worker.resume",
    "worker.exit",
    "checkpoint.write",
    "branch.join",
    "file.write",
    "file.lock",
    "database.query",
    "database.commit",
]
RowChangeKind = Literal["insert", "move", "update", "delete"]
FileChange = Literal["create", "truncate", "write", "rename", "remove", "commit"]
Outcome = Literal["applied", "not_applied", "unknown"]
Transport = Literal["function", "stdio", "http"]
Ending = Literal["exit", "no_restarts_left", "endless_wait", "deadline", "limit", "retry_storm"]


class Event(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="event"):
    seq: int = -1
    time: float = -1.0  # seconds on the run's clock
    actor: str = ""
    # Derived for readers when a history is saved. No rule depends on them.
    state_before: State | None = None
    state_after: State | None = None
    attempt: int | None = None
    checkpoint_seq: int | None = None
    retry_remaining: int | None = None
    deadline_remaining_ms: int | None = None
    evidence_ref: str | None = None

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)


class WorkerStart(Event, tag="worker.start"):
    pid: int
    pause: float = 0.0  # the restart delay that the virtual clock added; it does not count against a deadline
    step: int = 0  # which of the job's commands it runs
    is_subgraph: bool = False  # started inside the worker, rather than being one
    is_copy: bool = False  # another worker is at the same job, and has not ended


class WorkerTrigger(Event, tag="worker.trigger"):
    """A server has been sent its job."""


class WorkerResume(Event, tag="worker.resume"):
    """A job is about to be taken up again from what it stored."""


class WorkerPause(Event, tag="worker.pause"):
    is_waiting: bool = False  # it stopped by itself, as for a lock, and no fault holds it


class WorkerWake(Event, tag="worker.wake"):
    pass


class FileWrite(Event, tag="file.write"):
    """A worker is about to change a file. A whole SQLite transaction is one `commit`."""

    path: str
    change: FileChange
    source: str | None = None  # of a rename
    is_same_state: bool = False  # a kill here would leave the same files, and effects, as at an earlier point


class FileLock(Event, tag="file.lock"):
    """A worker asks for a lock on a file, or begins to write to a SQLite database."""

    path: str


class DatabaseCall(Event):
    """A worker is about to ask a database server. Only the rows that it changes are judged."""

    service: str
    route: str


class DatabaseQuery(DatabaseCall, tag="database.query"):
    """Its route is a verb, and a table or a key."""


class DatabaseCommit(DatabaseCall, tag="database.commit"):
    """Its route is the tables that the transaction has changed, or else a command of Redis."""

    is_command: bool = False
    can_conflict: bool = False  # at its level of isolation, the server may refuse it because of another


class CheckpointWrite(Event, tag="checkpoint.write"):
    """Checkpoints and their tasks are numbered as they first appear."""

    number: int
    task: int = 1
    parent: int | None = None
    is_subgraph: bool = False


class CheckpointSaved(Event, tag="checkpoint.saved"):
    request: int


class BranchJoin(Event, tag="branch.join"):
    """One branch of a fan-out has ended, and arrives at the join."""

    branch: str
    state: BranchState
    siblings: list[str] = []


class LedgerEntry(Event, tag="ledger.entry"):
    position: int
    entry: Entry


class LedgerTables(Event, tag="ledger.tables"):
    """As the run left them. A payload that is withheld is empty."""

    effects: list[Effect]
    requests: list[Request]
    messages: list[Message]
    grants: list[Grant]
    jobs: list[Job]


class Note(Event, tag="note"):
    """Evidence that the agent printed, for the rules that a contract can require."""

    note: Literal["unknown", "reconciled", "notice", "dispatch", "model_request"]
    job: str | None = None
    node: str | None = None
    operation: str | None = None
    pid: int | None = None
    provider: bool = False
    lookup: int | None = None  # which of the job's lookups, counted from 1
    effects: list[str] = []


class WorkerExit(Event, tag="worker.exit"):
    """The worker ended by itself; or it is a server, and was stopped because its job had ended."""

    code: int
    error: str | None = None  # the exception's type alone, since its message may quote a secret
    leftover_processes: int = 0
    has_next_step: bool = False  # it has done its part of the job, and another command follows
    answer: int | None = None  # the status with which a server answered its trigger
    is_after_sigterm: bool = False
    idle_seconds: float = 0.0  # after which a queue's worker was stopped, with nothing to do
    has_queued_work: bool = False  # its queue will deliver a job again
    has_failed_job: bool = False  # its queue or its log shows one

    @property
    def implies_success(self) -> bool:
        """After SIGTERM, exit 0 means only that it stopped as it was told to."""
        return self.code == 0 and not (self.has_next_step or self.is_after_sigterm or self.has_queued_work)


class WorkerKill(Event, tag="worker.kill"):
    signal: int


class Outbound(Event):
    """A request to a service, or a call of a tool, whose name is then its route."""

    service: str
    route: str
    role: Role
    effects: list[str] = []  # the one that a write makes, or those that a lookup lists
    identity: Identity = {}
    details: Identity = {}  # fields that `expect` names beyond the identity
    key: int | None = None  # idempotency keys are numbered as they first appear, never stored
    digest: str | None = None
    site: str | None = None
    payload: object = None  # only when the user asks for it


class HttpRequest(Outbound, tag="http.request"):
    sdk: str | None = None  # if it is one that retries writes by itself
    could_meet: list[ServiceKind] = []  # as the service's profile, or the contract, shows


class SmtpMessage(Outbound, tag="smtp.message"):
    pass


class ToolCall(Outbound, tag="tool.call"):
    via: Transport = "function"


class RowWrite(Outbound, tag="row.write"):
    """A change that a database has committed. It comes from the database, and its route is the table."""

    change: RowChangeKind = "insert"
    is_redis: bool = False


class Commit(Event, tag="effect.commit"):
    request: int
    id: str


class Undo(Event, tag="effect.undo"):
    """A later change to a row has taken this commit back."""

    id: str


class Reply(Event):
    request: int
    status: int
    shows: list[str] = []  # the commits whose existence this reply proves
    refuses: bool = False  # whatever its status says
    is_bare: bool = False  # a gateway's, with no Retry-After to say that the request was turned away

    @property
    def outcome(self) -> Outcome:
        """What it tells the caller about its request."""
        # A 5xx other than 503 may come from a gateway that lost the real answer, and 409 means "in flight".
        if self.status == 409 or self.is_bare or (self.status >= 500 and self.status != 503):
            return "unknown"
        return "applied" if self.status < 300 and not self.refuses else "not_applied"


class HttpReply(Reply, tag="http.reply"):
    pass


class SmtpReply(Reply, tag="smtp.reply"):
    @property
    def outcome(self) -> Outcome:
        return "applied" if self.status < 300 else "not_applied"  # no gateway stands between


class ToolReply(Reply, tag="tool.reply"):
    """Its status is the HTTP one that means the same: 200, 503 for "not run", 500 for any other error."""


class ModelRequest(Event, tag="model.request"):
    site: str | None = None
    streams: bool = False


class ModelReply(Event, tag="model.reply"):
    request: int
    action: Literal["call", "say", "give_up", "refuse"]
    tools: list[str] = []


class FaultFired(Event, tag="fault"):
    fault_id: int  # its position in the schedule
    target: int
    kind: FaultKind
    phase: Phase | None = None


class Hangup(Event, tag="connection.end"):
    """A request that was getting no reply stopped waiting."""

    request: int
    by: Literal["client", "time_limit"]


class Claim(Event, tag="claim"):
    status: ClaimStatus
    effects: list[str] | None = None
    job: str | None = None
    reason: str | None = None
    degraded: bool = False
    branches: dict[str, str] = {}


class Blocked(Event, tag="guard.block"):
    target: str
    advice: str


class Unserved(Event, tag="request.unserved"):
    """A stand-in could not answer as the real thing would, so what follows proves nothing."""

    problem: str


class RunEnd(Event, tag="run.end"):
    reason: Ending
    detail: str = ""


AnyEvent = (
    WorkerStart
    | WorkerTrigger
    | WorkerResume
    | WorkerPause
    | WorkerWake
    | FileWrite
    | FileLock
    | DatabaseQuery
    | DatabaseCommit
    | RowWrite
    | Undo
    | CheckpointWrite
    | CheckpointSaved
    | BranchJoin
    | LedgerEntry
    | LedgerTables
    | Note
    | WorkerExit
    | WorkerKill
    | HttpRequest
    | SmtpMessage
    | SmtpReply
    | ToolCall
    | ToolReply
    | Commit
    | HttpReply
    | ModelRequest
    | ModelReply
    | FaultFired
    | Hangup
    | Claim
    | Blocked
    | Unserved
    | RunEnd
)


def is_request(event: Event) -> TypeGuard[Outbound | ModelRequest]:
    """Whether it is a call that a worker sends, and that a reply of its own answers."""
    return isinstance(event, Outbound | ModelRequest) and not isinstance(event, RowWrite)


TOOL_FAILURES = ("denial", "timeout", "error", "invalid_output")


def describe_identity(effect: str, identity: Identity) -> str:
    fields = ", ".join(f"{name}={value}" for name, value in identity.items())
    return f"{effect}({fields})" if fields else effect
