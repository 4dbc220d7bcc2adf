"""How long one copy of a job may wait, while a fault holds the other."""

from collections.abc import Sequence
from typing import NamedTuple

from indoubt.history.events import (
    AnyEvent,
    DatabaseCall,
    FileLock,
    FileWrite,
    ModelRequest,
    Outbound,
    WorkerStart,
    WorkerTrigger,
)
from indoubt.tester.faults import route_of

PATIENCE_SECONDS = 1.0
STALL_SECONDS = 600.0  # which outlasts a lease

_STEPS = WorkerStart | WorkerTrigger | Outbound | ModelRequest | FileWrite | FileLock | DatabaseCall


class Patience(NamedTuple):
    seconds: float
    steps: int = 0  # that it has gone along the other's path. Its waiting is counted anew at each


def find_patience(events: Sequence[AnyEvent], current: str, held: str) -> Patience:
    """While it does just what the held one did, it may wait wherever that one waited.

    Anywhere else it is most likely waiting for the held one, whose lease must not run out meanwhile.
    """
    own, others = _steps(events, current), _steps(events, held)
    shared = 0
    while shared < min(len(own), len(others)) and route_of(own[shared]) == route_of(others[shared]):
        shared += 1
    if 0 < shared == len(own) < len(others):
        return Patience(PATIENCE_SECONDS + others[shared].time - others[shared - 1].time, shared)
    return Patience(PATIENCE_SECONDS, shared)


def _steps(events: Sequence[AnyEvent], worker: str) -> list[AnyEvent]:
    steps: list[AnyEvent] = []
    for event in (event for event in events if event.actor == worker):
        if isinstance(event, WorkerTrigger):  # what a server did before that is no part of the job
            steps.clear()
        if isinstance(event, _STEPS):
            steps.append(event)
    # Only the first copy finds a file missing, and has to create it.
    return [step for step in steps if step is steps[-1] or getattr(step, "change", None) != "create"]
