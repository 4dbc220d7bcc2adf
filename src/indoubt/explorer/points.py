"""The points in a history where a further fault could strike, and the schedules that follow from them."""

import bisect
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, cast

import msgspec

from indoubt.contract.model import Contract
from indoubt.explorer.strikes import Strike, strikes_at
from indoubt.history.events import (
    AnyEvent,
    BranchJoin,
    FaultFired,
    Outbound,
    RunEnd,
    ToolCall,
    WorkerExit,
    WorkerStart,
)
from indoubt.history.record import History
from indoubt.history.schedule import EventName, Fault, Schedule


class Point(NamedTuple):
    address: Fault  # all but the kind, phase and status
    strikes: list[Strike]


class Frontier:
    """The schedules one fault deeper than some finished runs. They are counted without being built."""

    def __init__(self, contract: Contract, *, owns_clock: bool = True) -> None:
        self._contract, self._owns_clock = contract, owns_clock
        self._points: dict[int, list[tuple[Schedule, Point]]] = {}

    def extend(self, position: int, history: History) -> None:
        points = sorted(find_points(history, self._contract, self._owns_clock), key=lambda p: -len(p.strikes))
        self._points[position] = [(history.schedule, point) for point in points]

    def take(self, most: int, seed: str = "") -> tuple[list[Schedule], int]:
        """Up to `most` schedules, and how many were left out. A seeded sample spreads them over all points."""
        points = [point for position in sorted(self._points) for point in self._points[position]]
        starts = [0, *itertools.accumulate(len(point.strikes) for _, point in points)]
        total = starts[-1]
        chosen = range(total) if total <= most else sorted(random.Random(seed).sample(range(total), most))
        schedules: dict[tuple[bytes, ...], Schedule] = {}
        for number in chosen:
            at = bisect.bisect_right(starts, number) - 1
            parent, point = points[at]
            fault = msgspec.structs.replace(point.address, **point.strikes[number - starts[at]])
            schedule = Schedule(parent.seed, [*parent.faults, fault])
            # Concurrent requests can yield the same faults in either order.
            schedules.setdefault(schedule.fingerprint(), schedule)
        return list(schedules.values()), total - len(chosen)


def find_points(history: History, contract: Contract, owns_clock: bool) -> Iterator[Point]:
    events = history.events
    last_struck = max((event.target for event in events if isinstance(event, FaultFired)), default=0)
    identities = defaultdict(set)
    for event in events:
        if isinstance(event, Outbound):
            identities[event.route].add(frozenset(event.identity.items()))
    ordinals = _Ordinals()
    end = events[-1]
    exits = [event for event in events if isinstance(event, WorkerExit)]
    workers = sum(isinstance(event, WorkerStart) and not event.is_subgraph for event in events)
    can_redeliver = (
        contract.agent.redeliver
        and workers <= contract.agent.restarts
        and isinstance(end, RunEnd)
        and end.reason == "exit"
    )
    for event in events:
        ordinals.count(event)
        if event.seq <= last_struck:
            continue
        strikes = strikes_at(event, contract, owns_clock=owns_clock)
        if can_redeliver and event is exits[-1]:
            strikes = [{"kind": "crash"}]
        if isinstance(event, Outbound):
            # By identity where there are several, so that a race cannot move the fault to another write.
            by_identity = bool(event.identity) and len(identities[event.route]) > 1
            yield Point(ordinals.address(event, by_identity), strikes)
        elif strikes:
            branch = event.branch if isinstance(event, BranchJoin) else None
            name = cast(EventName, event.name)
            yield Point(Fault(event=name, ordinal=ordinals.of[name, branch], kind="crash", branch=branch), strikes)


class _Ordinals:
    def __init__(self) -> None:
        self.of: Counter[object] = Counter()

    def count(self, event: AnyEvent) -> None:
        self.of[event.name, getattr(event, "branch", None)] += 1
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
