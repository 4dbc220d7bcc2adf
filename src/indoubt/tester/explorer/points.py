"""The points in a history where a further fault could strike."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, cast, get_args

from msgspec.structs import replace

from indoubt.history.events import (
    AnyEvent,
    BranchJoin,
    DatabaseCall,
    DatabaseQuery,
    EventName,
    FaultFired,
    FileLock,
    FileWrite,
    Outbound,
    RunEnd,
    ToolCall,
    WorkerExit,
    WorkerStart,
    WorkerTrigger,
)
from indoubt.history.record import History
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.registry import type_of
from indoubt.tester.contract.model import Contract
from indoubt.tester.faults import CATALOG, FaultVariant, Point, Traits, variants_at

_EVENT_NAMES = frozenset(get_args(EventName))


class FaultPoint(NamedTuple):
    """An event's address, and the faults that are worth trying there."""

    address: Fault  # all but the kind, phase and status
    variants: list[FaultVariant]
    seq: int
    is_call: bool = False
    is_lookup: bool = False


def find_points(history: History, contract: Contract, traits: Traits) -> Iterator[FaultPoint]:
    events = history.events
    last_struck = max((event.target for event in events if isinstance(event, FaultFired)), default=0)
    identities = defaultdict(set)
    for event in events:
        if isinstance(event, Outbound):
            identities[event.route].add(frozenset(event.identity.items()))
    ordinals = _Ordinals()
    end = events[-1]
    exits = [event for event in events if isinstance(event, WorkerExit)]
    starts = [
        event for event in events if isinstance(event, WorkerStart) and not event.is_subgraph and not event.is_copy
    ]
    workers = len(starts) - max((start.step for start in starts), default=0)
    can_redeliver = (
        contract.agent.redeliver
        and traits.allows("crash")
        and workers <= contract.agent.restarts
        and isinstance(end, RunEnd)
        and end.reason == "exit"
    )
    has_job = True
    for event in events:
        ordinals.count(event)
        if isinstance(event, WorkerTrigger):
            has_job = True
        elif isinstance(event, WorkerStart) and not (event.is_subgraph or event.is_copy):
            has_job = contract.agent.trigger is None
        if event.seq <= last_struck or event.name not in _EVENT_NAMES:
            continue
        variants = variants_at(Point(event, type_of(event), contract, traits))
        if not has_job:
            variants = [variant for variant in variants if not CATALOG[variant["kind"]].starts_copy]
        if can_redeliver and isinstance(event, WorkerExit) and (event is exits[-1] or event.has_next_step):
            variants = [{"kind": "crash"}]
        if isinstance(event, Outbound):
            # By identity where there are several, so that a race cannot move the fault to another write.
            by_identity = bool(event.identity) and len(identities[event.route]) > 1
            yield FaultPoint(ordinals.address(event, by_identity), variants, event.seq, True, event.role == "lookup")
        elif isinstance(event, DatabaseCall):
            name = cast(EventName, event.name)
            address = Fault(event=name, ordinal=ordinals.of[name, event.route], kind="crash", route=event.route)
            yield FaultPoint(address, variants, event.seq, is_call=isinstance(event, DatabaseQuery))
        elif variants and isinstance(event, FileWrite | FileLock):
            # By its path, so that another thread cannot move the fault. A temporary file's name will not come again.
            path = event.path if event.path in traits.usual_paths else None
            name = cast(EventName, event.name)
            address = Fault(event=name, ordinal=ordinals.of[name, path], kind="crash", path=path)
            yield FaultPoint(address, variants, event.seq)
        elif variants:
            branch = event.branch if isinstance(event, BranchJoin) else None
            name = cast(EventName, event.name)
            address = Fault(event=name, ordinal=ordinals.of[name, branch], kind="crash", branch=branch)
            yield FaultPoint(address, variants, event.seq, is_call=name == "model.request")


class _Ordinals:
    def __init__(self) -> None:
        self.of: Counter[object] = Counter()

    def count(self, event: AnyEvent) -> None:
        self.of[event.name, getattr(event, "branch", None)] += 1
        if isinstance(event, FileWrite | FileLock):
            self.of[event.name, event.path] += 1
        if isinstance(event, DatabaseCall):
            self.of[event.name, event.route] += 1
        if isinstance(event, Outbound):
            for group in {event.route, self._group(event)}:
                self.of[group, None] += 1
                self.of[group, frozenset(event.identity.items())] += 1

    def address(self, request: Outbound, by_identity: bool) -> Fault:
        identity = request.identity if by_identity else None
        ordinal = self.of[self._group(request), identity and frozenset(identity.items())]
        effect, route = (request.effects[0], None) if request.role == "write" else (None, request.route)
        address = Fault(event=cast(EventName, request.name), ordinal=ordinal, kind="crash", effect=effect)
        if isinstance(request, ToolCall):
            return replace(address, tool=route, identity=identity)
        return replace(address, route=route, identity=identity)

    @staticmethod
    def _group(request: Outbound) -> object:
        return ("effect", request.effects[0]) if request.role == "write" else request.route
