"""Writes down a run's events as they happen."""

from collections.abc import Callable, Iterable

from indoubt.history.events import AnyEvent


class Journal:
    """A run's events so far."""

    def __init__(self, now: Callable[[], float], events: Iterable[AnyEvent] = ()) -> None:
        self.events = list(events)
        self.now = now
        self.on_event: Callable[[AnyEvent], None] | None = None

    def record[Recorded: AnyEvent](self, event: Recorded, actor: str) -> Recorded:
        event.seq = len(self.events) + 1
        event.time = round(self.now(), 6)
        event.actor = actor
        self.events.append(event)
        if self.on_event is not None:
            self.on_event(event)
        return event
