"""A run between two workers. No process is alive then, so its files and its boundaries' states are all there is to it.

A deeper schedule that starts with the same faults can go on from here, and need not run the same workers again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from indoubt.history.events import AnyEvent
from indoubt.history.schedule import Schedule
from indoubt.tester.engine.injector import Injector
from indoubt.tester.engine.journal import Journal
from indoubt.tester.sandbox.workspace import SavedFile

_EVENT_BYTES = 300


@dataclass(frozen=True)
class Savepoint:
    """It is not tied to the sandbox that it was taken in."""

    workdir: str  # it serves only where the project is seen at this path
    events: list[AnyEvent]
    world: bytes  # a pickled WorldState
    files: list[SavedFile]
    clock: tuple[float, float, float]
    deadline: float | None
    state: str | None  # equal for two runs only if their next workers would meet the same
    is_derived: bool

    @property
    def size(self) -> int:
        return len(self.world) + _EVENT_BYTES * len(self.events) + sum(len(file.content) for file in self.files)


def latest_for(schedule: Schedule, savepoints: Sequence[Savepoint]) -> Savepoint | None:
    """The last one by which `schedule` would have fired just the faults that did fire."""
    fitting = (point for point in reversed(savepoints) if Injector(schedule, Journal(float)).catch_up(point.events))
    return next(fitting, None)
