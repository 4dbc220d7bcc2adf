"""What can happen in a run. Events state facts; only the checker draws conclusions."""

from typing import Literal

from msgspec import Struct

Identity = dict[str, str]
ClaimStatus = Literal["committed", "failed", "revoked", "unknown"]
FaultKind = Literal["crash", "reset", "timeout", "error", "late_commit", "stream_cut", "server_crash"]
Phase = Literal["before", "after"]
# A relay is a tool whose own effect is a write to a service, and is judged there.
Role = Literal["write", "undeclared_write", "relay", "lookup", "read"]
Transport = Literal["function", "stdio", "http"]
Ending = Literal["exit", "no_restarts_left", "endless_wait", "deadline", "limit"]


class Event(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="event"):
    seq: int = -1
    time: float = -1.0  # seconds on the run's clock
    actor: str = ""

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)


class WorkerStart(Event, tag="worker.start"):
    pid: int
    pause: float = 0.0  # the restart delay that the virtual clock added; it does not count against a deadline


class WorkerExit(Event, tag="worker.exit"):
    """The worker ended by itself; or it is a server, and was stopped because its job had ended."""

    code: int
    error: str | None = None  # the exception's type alone, since its message may quote a secret
    leftover_processes: int = 0
    answer: int | None = None  # the status with which a server answered its trigger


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
    pass


class ToolCall(Outbound, tag="tool.call"):
    via: Transport = "function"


class Commit(Event, tag="effect.commit"):
    request: int
    id: str


class Reply(Event):
    request: int
    status: int
    shows: list[str] = []  # the commits whose existence this reply proves


class HttpReply(Reply, tag="http.reply"):
    pass


class ToolReply(Reply, tag="tool.reply"):
    """Its status is the HTTP one that means the same: 200, 503 for "not run", 500 for any other error."""


class ModelRequest(Event, tag="model.request"):
    site: str | None = None
    streams: bool = False


class ModelReply(Event, tag="model.reply"):
    request: int
    action: Literal["call", "say", "give_up"]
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
    | WorkerExit
    | WorkerKill
    | HttpRequest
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


def describe_identity(effect: str, identity: Identity) -> str:
    fields = ", ".join(f"{name}={value}" for name, value in identity.items())
    return f"{effect}({fields})" if fields else effect
