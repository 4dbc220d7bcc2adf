"""The fault catalog. Validation, exploration, injection and the story all read a fault's one entry here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from indoubt.history.events import (
    AnyEvent,
    BranchJoin,
    CheckpointWrite,
    DatabaseCall,
    DatabaseCommit,
    DatabaseQuery,
    FaultKind,
    FileWrite,
    HttpRequest,
    ModelRequest,
    Outbound,
    Phase,
    ToolCall,
    WorkerStart,
)
from indoubt.history.schedule import Fault
from indoubt.tester.contract.model import Contract, Workflow

# What the caller sees. Each boundary says which of these it can render.
Sees = Literal[
    "answer",
    "nothing",
    "silence",
    "disconnect",
    "server_death",
    "error",
    "denial",
    "garbage",
    "refusal",
    "in_flight",
    "half_answer",
    "old_answer",
    "long_list",
    "partial_batch",
    "expired_token",
    "full_disk",
    "conflict",
]
# Of those, the ones for which the call is performed, and its boundary answers it in another way.
OTHER_ANSWERS: tuple[Sees, ...] = ("old_answer", "long_list", "partial_batch", "expired_token")
SideEffect = Literal[
    "outage", "attempts_outage", "revokes_job", "damages_state", "outlasts_keys", "holds_key", "loses_unsynced"
]
FaultVariant = dict[str, Any]  # the fields of a scheduled fault beyond its address

_SHORT_OUTAGE_CALLS = 3


@dataclass(frozen=True)
class CallType:
    """One sort of call that a boundary serves, as far as faults are concerned."""

    event: str
    renders: frozenset[Sees]
    # For each phase in which it can answer with an error, the statuses to explore. The first is the default.
    errors: Mapping[Phase, tuple[int | None, ...]] = field(default_factory=dict, hash=False)
    via: str | None = None  # tells apart types that share an event
    is_request: bool = True  # rather than a point inside the agent, at which it only stops to ask
    can_commit: bool = True
    can_land_late: bool = False
    is_past: bool = False  # it is seen only once it has happened
    is_local: bool = False  # a system call on a file, which is held until the engine lets it go

    def commits(self, event: AnyEvent) -> bool:
        return self.can_commit and not (isinstance(event, Outbound) and event.role in ("lookup", "read"))

    def error_status(self, fault: Fault) -> int | None:
        return fault.status or self.errors[fault.phase or "before"][0]


@dataclass(frozen=True)
class Traits:
    """What the clean runs show of the agent, and what else decides which faults are worth trying."""

    has_clock: bool = False
    handles_sigterm: bool = False  # otherwise SIGTERM is just another kill
    concurrent_routes: frozenset[str] = frozenset()
    usual_paths: frozenset[str] = frozenset()  # the files whose names are the same in every run
    tries_every_order: bool = False
    only_kinds: tuple[FaultKind, ...] = ()

    def allows(self, kind: FaultKind) -> bool:
        return not self.only_kinds or kind in self.only_kinds


def route_of(event: AnyEvent) -> str:
    return event.route if isinstance(event, Outbound | DatabaseCall) else event.name


@dataclass(frozen=True)
class Point:
    """An event of a finished run, at which a further fault could strike."""

    event: AnyEvent
    type: CallType | None  # None for the start, resumption or exit of a worker
    contract: Contract
    traits: Traits

    @property
    def is_request(self) -> bool:
        return self.type is not None and self.type.is_request

    @property
    def workflow(self) -> Workflow:
        return self.contract.workflow or Workflow()

    @property
    def is_service_call(self) -> bool:
        return self.is_request and not isinstance(self.event, ToolCall | DatabaseCall)

    @property
    def is_service_write(self) -> bool:
        return self.is_service_call and self.type is not None and self.type.commits(self.event)


@dataclass(frozen=True, kw_only=True)
class FaultType:
    """What one kind of fault means."""

    words: str
    family: str  # what a summary calls it
    explore: Callable[[Point], Iterable[FaultVariant]]  # those that do not fit the point are dropped
    on_requests: bool = False  # it strikes every request whose boundary can render what the caller sees
    events: tuple[str, ...] = ()  # and these
    applied: Literal["by_phase", "never", "always", "late", "untouched"] = "untouched"
    sees: Sees = "answer"
    worker: Literal["lives", "dies", "dies_at_next_effect", "gets_sigterm", "is_overtaken", "gives_way", "stalls"] = (
        "lives"
    )
    # What else it changes. An outage lasts for its span, or for the effect's attempts.
    also: SideEffect | None = None
    rarity: int = 0  # added to how unlikely it is that a pair with it finds something new

    @property
    def starts_copy(self) -> bool:
        return self.worker in ("gives_way", "stalls")

    def is_applied_first(self, fault: Fault) -> bool:
        return self.applied == "always" or (self.applied == "by_phase" and fault.phase == "after")

    def strikes(self, event: str, call_type: CallType | None) -> bool:
        if event in self.events:
            return True
        if not self.on_requests or call_type is None or not call_type.is_request:
            return False
        if self.applied == "late" and not call_type.can_land_late:
            return False
        return self.sees in ("answer", "nothing") or self.sees in call_type.renders


def _phases(_: Point) -> list[FaultVariant]:
    return [{"phase": "after"}, {"phase": "before"}]


def _crashes(point: Point) -> list[FaultVariant]:
    if isinstance(point.event, FileWrite):
        return [] if point.event.is_same_state else [{"phase": "before"}]
    # A kill at a query leaves what a kill at the commit or the call before it does.
    return _phases(point) if point.is_request and not isinstance(point.event, DatabaseQuery) else []


def _machine_losses(point: Point) -> list[FaultVariant]:
    if not point.contract.agent.machine_loss or isinstance(point.event, DatabaseQuery):
        return []
    return [{"phase": "before"}] if isinstance(point.event, FileWrite) else _phases(point)


def _takes_space(point: Point) -> bool:
    return isinstance(point.event, FileWrite) and point.event.change in ("create", "write", "commit")


def _can_switch(point: Point) -> bool:
    """A model's answer depends on nothing that another copy does, so a switch there equals one at the next point."""
    is_shared = point.traits.tries_every_order or not isinstance(point.event, ModelRequest)
    return point.contract.agent.overlap and is_shared


def _timeouts(point: Point) -> list[FaultVariant]:
    return _failures_of_branch(point) if isinstance(point.event, BranchJoin) else _phases(point)


def _errors(point: Point) -> list[FaultVariant]:
    errors = point.type.errors if point.type else {}
    return [{"phase": phase, "status": status} for phase, statuses in errors.items() for status in statuses]


def _once_if(condition: Callable[[Point], object]) -> Callable[[Point], list[FaultVariant]]:
    return lambda point: [{}] if condition(point) else []


def _is_workflow_tool(point: Point) -> bool:
    return bool(point.workflow.tools) and isinstance(point.event, ToolCall) and point.event.via == "function"


def _may_mislead(point: Point) -> bool:
    return point.is_service_write and "misleading_reply" in point.workflow.faults


def _if_service_can(
    kind: FaultKind, or_else: Callable[[Point], bool] | None = None
) -> Callable[[Point], list[FaultVariant]]:
    def is_possible(point: Point) -> bool:
        if isinstance(point.event, HttpRequest) and kind in point.event.could_meet:
            return True
        return or_else is not None and or_else(point)

    return _once_if(is_possible)


def _has_budget(point: Point) -> bool:
    names = point.event.effects if isinstance(point.event, Outbound) else []
    return any(point.contract.effects[name].max_attempts for name in names if name in point.contract.effects)


def _pauses(point: Point) -> list[FaultVariant]:
    return _phases(point) if point.is_service_write and "overlap" in point.workflow.faults else []


def _outages(point: Point) -> list[FaultVariant]:
    if point.is_service_call and "outage" in point.workflow.faults:
        return [{"span": None}, {"span": _SHORT_OUTAGE_CALLS}]
    return []


def _restarts(point: Point) -> list[FaultVariant]:
    if isinstance(point.event, WorkerStart):
        return [{}] if point.workflow.checkpoints else []
    return _phases(point) if point.workflow.checkpoints == "langgraph" else [{"phase": "after"}]


def _revocations(point: Point) -> list[FaultVariant]:
    can_strike = point.is_request or isinstance(point.event, WorkerStart | CheckpointWrite)
    if "revocation" in point.workflow.faults and can_strike:
        return [{"job": job} for job in point.contract.jobs or [None]]
    return []


_failures_of_branch = _once_if(lambda point: isinstance(point.event, BranchJoin) and point.event.state == "succeeded")


def _checkpoint_damage(words: str) -> FaultType:
    explore = _once_if(lambda point: point.workflow.checkpoints)
    return FaultType(
        words=words, family="damaged checkpoints", events=("worker.resume",), also="damages_state", explore=explore
    )


# In the order that makes the best story, since the first schedule to show a finding becomes its example.
CATALOG: dict[FaultKind, FaultType] = {
    "crash": FaultType(
        words="the worker is killed",
        family="kills",
        on_requests=True,
        events=("worker.start", "worker.exit", "checkpoint.write", "branch.join", "file.write"),
        applied="by_phase",
        sees="nothing",
        worker="dies",
        explore=_crashes,
    ),
    "reset": FaultType(
        words="the connection is cut",
        family="lost replies",
        on_requests=True,
        applied="by_phase",
        sees="disconnect",
        explore=_phases,
    ),
    "partial_failure": FaultType(
        words="the branch fails",
        family="failed branches",
        events=("branch.join",),
        applied="never",
        sees="error",
        explore=_failures_of_branch,
    ),
    "timeout": FaultType(
        words="no reply ever comes",
        family="lost replies",
        on_requests=True,
        events=("branch.join",),
        applied="by_phase",
        sees="silence",
        explore=_timeouts,
    ),
    "error": FaultType(
        words="an error is sent",
        family="error replies",
        on_requests=True,
        applied="by_phase",
        sees="error",
        explore=_errors,
    ),
    "server_crash": FaultType(
        words="the MCP server is killed",
        family="killed MCP servers",
        on_requests=True,
        applied="by_phase",
        sees="server_death",
        explore=_phases,
    ),
    "late_commit": FaultType(
        words="no reply comes, and the write will land late",
        family="late writes",
        on_requests=True,
        applied="late",
        sees="silence",
        explore=_once_if(lambda point: point.is_service_write),
    ),
    "stream_cut": FaultType(
        words="the model's stream is cut half way",
        family="cut streams",
        on_requests=True,
        applied="always",
        sees="half_answer",
        explore=_once_if(lambda point: getattr(point.event, "streams", False)),
    ),
    "denial": FaultType(
        words="the sandbox denies the tool",
        family="denied tools",
        on_requests=True,
        applied="never",
        sees="denial",
        explore=_once_if(_is_workflow_tool),
    ),
    "invalid_output": FaultType(
        words="the answer cannot be parsed",
        family="garbled answers",
        on_requests=True,
        applied="always",
        sees="garbage",
        explore=_once_if(lambda point: _is_workflow_tool(point) or _may_mislead(point)),
    ),
    "refusal": FaultType(
        words="a refusal comes inside a 200",
        family="refusals inside a 200",
        on_requests=True,
        applied="never",
        sees="refusal",
        explore=_if_service_can("refusal", or_else=_may_mislead),
    ),
    "in_flight": FaultType(
        words="409 says that the write is in flight",
        family="409 in flight",
        on_requests=True,
        applied="late",
        sees="in_flight",
        explore=_once_if(lambda point: _may_mislead(point) and getattr(point.event, "key", None)),
    ),
    "slow_write": FaultType(
        words="no reply comes, and a retry under the same key is told 409 while the write is in flight",
        family="409 in flight",
        on_requests=True,
        applied="late",
        sees="silence",
        also="holds_key",
        explore=_if_service_can("slow_write"),
        rarity=1,
    ),
    "token_expiry": FaultType(
        words="the token has expired",
        family="expired tokens",
        on_requests=True,
        applied="never",
        sees="expired_token",
        explore=_if_service_can("token_expiry"),
    ),
    "batch_failure": FaultType(
        words="the last entry of the batch fails, inside a 200",
        family="batches that partly fail",
        on_requests=True,
        sees="partial_batch",
        explore=_if_service_can("batch_failure"),
    ),
    "older_pages": FaultType(
        words="the list begins with a whole page of older entries",
        family="older pages",
        on_requests=True,
        sees="long_list",
        explore=_if_service_can("older_pages"),
    ),
    "serialization_failure": FaultType(
        words="the database refuses the commit, as after a concurrent update",
        family="serialization failures",
        on_requests=True,
        applied="never",
        sees="conflict",
        explore=lambda _: [{}],
    ),
    "sigterm": FaultType(
        words="SIGTERM comes while the call is in flight, as in a deploy",
        family="SIGTERM",
        on_requests=True,
        applied="always",
        worker="gets_sigterm",
        explore=_once_if(lambda point: point.traits.handles_sigterm and not isinstance(point.event, DatabaseQuery)),
    ),
    "disk_full": FaultType(
        words="the disk is full",
        family="a full disk",
        events=("file.write",),
        applied="never",
        sees="full_disk",
        explore=_once_if(_takes_space),
        rarity=1,
    ),
    "machine_loss": FaultType(
        words="the machine is lost, with all that was never synced",
        family="machine loss",
        on_requests=True,
        events=("file.write",),
        applied="by_phase",
        sees="nothing",
        worker="dies",
        also="loses_unsynced",
        explore=_machine_losses,
    ),
    "delay": FaultType(
        words="the call is slow, and the worker's other calls overtake it",
        family="other orders of concurrent calls",
        on_requests=True,
        worker="is_overtaken",
        explore=_once_if(lambda point: route_of(point.event) in point.traits.concurrent_routes),
    ),
    "overlap": FaultType(
        words="another copy of the job goes first",
        family="two copies at once",
        on_requests=True,
        events=("file.write", "file.lock"),
        worker="gives_way",
        explore=_once_if(_can_switch),
        rarity=1,
    ),
    "pause": FaultType(
        words="the worker is paused",
        family="long pauses",
        on_requests=True,
        applied="by_phase",
        worker="stalls",
        explore=_pauses,
    ),
    "exhaustion": FaultType(
        words="every attempt fails, and the worker is killed on the last",
        family="exhausted attempts",
        on_requests=True,
        applied="never",
        sees="error",
        also="attempts_outage",
        explore=_once_if(
            lambda point: point.is_service_write and "exhaustion" in point.workflow.faults and _has_budget(point)
        ),
    ),
    "stale_read": FaultType(
        words="the lookup lags behind",
        family="lagging lookups",
        on_requests=True,
        sees="old_answer",
        explore=_if_service_can("stale_read", or_else=lambda point: "stale_read" in point.workflow.faults),
    ),
    "outage": FaultType(
        words="the service goes down",
        family="outages",
        on_requests=True,
        applied="never",
        sees="error",
        also="outage",
        explore=_outages,
    ),
    "restart": FaultType(
        words="the worker is killed",
        family="kills",
        events=("worker.start", "checkpoint.write"),
        applied="by_phase",
        sees="nothing",
        worker="dies",
        explore=_restarts,
    ),
    "lost": FaultType(
        words="the checkpoint's write never finishes, and the worker is killed at its next effect",
        family="lost checkpoints",
        events=("checkpoint.write",),
        applied="never",
        sees="nothing",
        worker="dies_at_next_effect",
        explore=_once_if(lambda point: point.workflow.checkpoints == "langgraph"),
    ),
    "checkpoint_missing": _checkpoint_damage("the checkpoint is gone"),
    "checkpoint_stale": _checkpoint_damage("the checkpoint is an older one"),
    "checkpoint_corrupt": _checkpoint_damage("the checkpoint is corrupt"),
    "checkpoint_newer": _checkpoint_damage("the checkpoint is from a newer version"),
    "memory_loss": FaultType(
        words="scratch memory is cleared",
        family="lost memory",
        events=("worker.resume",),
        also="damages_state",
        explore=_once_if(lambda point: point.workflow.memory),
    ),
    "key_expiry": FaultType(
        words="the restart takes longer than the service keeps keys",
        family="expired keys",
        events=("worker.resume",),
        also="outlasts_keys",
        explore=_once_if(lambda point: point.traits.has_clock and point.contract.longest_key_lifetime),
    ),
    "revoke": FaultType(
        words="the job is revoked, and is not told",
        family="revocations",
        on_requests=True,
        events=("worker.start", "worker.resume", "checkpoint.write", "branch.join"),
        also="revokes_job",
        explore=_revocations,
    ),
}


def fits(fault: Fault, event: AnyEvent, call_type: CallType | None) -> bool:
    """Whether the fault can be just what it says at this event. One that cannot never fires."""
    entry = CATALOG[fault.kind]
    if not entry.strikes(event.name, call_type):
        return False
    if call_type is None or entry.also == "revokes_job":
        return True
    if call_type.is_local:
        return fault.phase != "after"
    if call_type.is_past:
        return entry.worker == "dies" and fault.phase != "before"
    if call_type.is_request and not call_type.commits(event) and (fault.phase == "after" or entry.applied == "late"):
        return False
    if entry.sees in ("long_list", "partial_batch", "expired_token"):
        return isinstance(event, HttpRequest) and fault.kind in event.could_meet
    if entry.sees == "conflict":
        return isinstance(event, DatabaseCommit) and event.can_conflict
    if entry.sees == "old_answer":
        return isinstance(event, Outbound) and event.role == "lookup"
    return entry.sees != "error" or (fault.phase or "before") in call_type.errors


def variants_at(point: Point) -> list[FaultVariant]:
    """Those that come after the write go first."""
    name: Any = point.event.name
    variants = []
    for kind, entry in CATALOG.items():
        for fields in entry.explore(point) if point.traits.allows(kind) and entry.strikes(name, point.type) else ():
            if fits(Fault(event=name, ordinal=1, kind=kind, **fields), point.event, point.type):
                variants.append({"kind": kind, **fields})
    return sorted(variants, key=_story_order)


def leaves_doubt(kind: FaultKind, phase: Phase | None) -> bool:
    """Whether a write lands and its caller hears nothing true of it, which is the likeliest way to a finding."""
    entry = CATALOG[kind]
    return phase == "after" or (entry.applied == "late" and entry.sees == "silence")


def _story_order(variant: FaultVariant) -> tuple[bool, bool]:
    return not leaves_doubt(variant["kind"], variant.get("phase")), variant.get("phase") != "after"
