"""A worker that polls makes the same call without end. Only the first few in a row are points for a fault."""

from collections import Counter

from indoubt.history.events import ModelRequest, Outbound, WorkerStart
from indoubt.tester.boundaries.base import RunContext

MAX_REPEATS = 3


class Repeats:
    """Counts each route's calls since the job last moved on."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._counts: Counter[tuple[str | None, str]] = Counter()
        self._read_events = 0

    def is_point(self, route: str) -> bool:
        context, events = self._context, self._context.journal.events
        if context.is_seeding:
            return False
        for event in events[self._read_events :]:
            is_other_call = isinstance(event, Outbound | ModelRequest) and getattr(event, "route", None) != route
            if is_other_call or isinstance(event, WorkerStart) or event.name == "effect.commit":
                self._counts.clear()
        self._read_events = len(events)
        self._counts[call := (context.reactor.owner, route)] += 1
        if self._counts[call] > MAX_REPEATS:
            context.observations.repeated_routes.add(route)
        return self._counts[call] <= MAX_REPEATS
