"""The points in a history where a further fault could strike, and the schedules that follow from them."""

import bisect
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from indoubt.history.events import (
    AnyEvent,
    FaultFired,
    FaultKind,
    ModelRequest,
    Outbound,
    Phase,
    RunEnd,
    ToolCall,
    Transport,
    WorkerExit,
)
from indoubt.history.record import History
from indoubt.history.schedule import ERROR_STATUSES, Fault, Schedule

_Strike = tuple[FaultKind, Phase | None, int | None]


def _strikes(phase: Phase) -> list[_Strike]:
    errors: list[_Strike] = [("error", phase, status) for status in ERROR_STATUSES[phase]]
    return [("crash", phase, None), ("reset", phase, None), ("timeout", phase, None), *errors]


# In the order that makes the best story, since the first schedule to show a finding becomes its example.
_ON_WRITE = [*_strikes("after"), ("late_commit", None, None), *_strikes("before")]
_ON_READ = _strikes("before")
_ON_MODEL = _ON_READ[:-1]  # model SDKs treat 429 and 503 alike; an agent's own code may not
_ON_STREAM: list[_Strike] = [*_ON_MODEL, ("stream_cut", None, None)]
_TOOL_KINDS: dict[Transport, tuple[FaultKind, ...]] = {
    "function": ("crash", "timeout", "error"),
    "stdio": ("crash", "timeout", "error", "server_crash"),
    "http": ("crash", "reset", "timeout", "error", "server_crash"),
}
_ON_EXIT: list[_Strike] = [("crash", None, None)]


def _strikes_on(request: Outbound) -> list[_Strike]:
    changes = request.role not in ("lookup", "read")
    if not isinstance(request, ToolCall):
        return _ON_WRITE if changes else _ON_READ
    phases: list[Phase] = ["after", "before"] if changes else ["before"]
    return [(kind, phase, None) for phase in phases for kind in _TOOL_KINDS[request.via]]


class Point(NamedTuple):
    address: Fault  # all but the kind, phase and status
    strikes: list[_Strike]


class Frontier:
    """The schedules one fault deeper than some finished runs. They are counted without being built."""

    def __init__(self) -> None:
        self._points: dict[int, list[tuple[Schedule, Point]]] = {}

    def extend(self, position: int, history: History, *, redeliver: bool, restarts: int) -> None:
        points = sorted(find_points(history, redeliver=redeliver, restarts=restarts), key=lambda p: -len(p.strikes))
        self._points[position] = [(history.schedule, point) for point in points]

    def take(self, most: int) -> tuple[list[Schedule], int]:
        """Up to `most` schedules, and how many were left out. A seeded sample spreads them over all points."""
        points = [point for position in sorted(self._points) for point in self._points[position]]
        starts = [0, *itertools.accumulate(len(point.strikes) for _, point in points)]
        total = starts[-1]
        chosen = range(total) if total <= most else sorted(random.Random(0).sample(range(total), most))
        schedules: dict[tuple[bytes, ...], Schedule] = {}
        for number in chosen:
            at = bisect.bisect_right(starts, number) - 1
            parent, point = points[at]
            kind, phase, status = point.strikes[number - starts[at]]
            fault = msgspec.structs.replace(point.address, kind=kind, phase=phase, status=status)
            schedule = Schedule(parent.seed, [*parent.faults, fault])
            # Concurrent requests can yield the same faults in either order.
            schedules.setdefault(schedule.fingerprint(), schedule)
        return list(schedules.values()), total - len(chosen)


def find_points(history: History, *, redeliver: bool, restarts: int) -> Iterator[Point]:
    events = history.events
    last_struck = max((event.target for event in events if isinstance(event, FaultFired)), default=0)
    identities = defaultdict(set)
    for event in events:
        if isinstance(event, Outbound):
            identities[event.route].add(frozenset(event.identity.items()))
    ordinals = _Ordinals()
    end = events[-1]
    exits = [event for event in events if isinstance(event, WorkerExit)]
    workers = sum(event.name == "worker.start" for event in events)
    can_redeliver = redeliver and workers <= restarts and isinstance(end, RunEnd) and end.reason == "exit"
    for event in events:
        ordinals.count(event)
        if event.seq <= last_struck:
            continue
        if isinstance(event, Outbound):
            # By identity where there are several, so that a race cannot move the fault to another write.
            by_identity = bool(event.identity) and len(identities[event.route]) > 1
            yield Point(ordinals.address(event, by_identity), _strikes_on(event))
        elif isinstance(event, ModelRequest):
            yield Point(
                Fault(event="model.request", ordinal=ordinals.of[event.name], kind="crash"),
                _ON_STREAM if event.streams else _ON_MODEL,
            )
        elif can_redeliver and event is exits[-1]:
            yield Point(Fault(event="worker.exit", ordinal=len(exits), kind="crash"), _ON_EXIT)


class _Ordinals:
    def __init__(self) -> None:
        self.of: Counter[object] = Counter()

    def count(self, event: AnyEvent) -> None:
        self.of[event.name] += 1
        if isinstance(event, Outbound):
            for group in {event.route, self._group(event)}:
                self.of[group, None] += 1
                self.of[group, frozenset(event.identity.items())] += 1

    def address(self, request: Outbound, by_identity: bool) -> Fault:
        identity = request.identity if by_identity else None
        ordinal = self.of[self._group(request), identity and frozenset(identity.items())]
        effect, route = (request.effects[0], None) if request.role == "write" else (None, request.route)
        if isinstance(request, ToolCall):
            return Fault(event="tool.call", ordinal=ordinal, kind="crash", effect=effect, tool=route, identity=identity)
        return Fault(event="http.request", ordinal=ordinal, kind="crash", effect=effect, route=route, identity=identity)

    @staticmethod
    def _group(request: Outbound) -> object:
        return ("effect", request.effects[0]) if request.role == "write" else request.route
