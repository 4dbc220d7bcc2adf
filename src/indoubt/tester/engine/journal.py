"""Writes down a run's events as they happen."""

from collections.abc import Callable
from typing import TypeVar

from indoubt.history.events import AnyEvent

Recorded = TypeVar("Recorded", bound=AnyEvent)


class Journal:
    def __init__(self, now: Callable[[], float]) -> None:
        self.events: list[AnyEvent] = []
        self.worker = ""
        self.now = now

    def __getstate__(self) -> dict[str, object]:
        """A savepoint keeps the events itself, and the run that resumes brings its own clock."""
        return {"worker": self.worker}

    def record(self, event: Recorded, actor: str | None = None) -> Recorded:
        """Stamp the event and keep it. Its actor is the current worker unless another is named."""
        event.seq = len(self.events) + 1
        event.time = round(self.now(), 6)
        event.actor = actor or self.worker
        self.events.append(event)
        return event
