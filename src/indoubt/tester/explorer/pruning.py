"""Which of a run's points need no further fault."""

import hashlib
from collections import Counter

from msgspec.structs import replace

from indoubt.checker import residue
from indoubt.history.events import (
    AnyEvent,
    DatabaseCall,
    FaultFired,
    FileLock,
    FileWrite,
    ModelRequest,
    Outbound,
    RowWrite,
    WorkerStart,
)
from indoubt.history.record import History

Signature = tuple[object, ...]


def state_keys(history: History, states: list[tuple[int, str]]) -> list[tuple[int, bytes]]:
    """No process is alive between two workers. So two runs with the same files, the same world and the same past in
    the checker's eyes have the same futures, and only one of them needs further faults from there on.
    """
    events, keys = history.events, []
    last_fault = max((event.seq for event in events if isinstance(event, FaultFired)), default=0)
    for length, state in states:
        if length >= last_fault:
            # What did follow must be equal too. That guards against state in a place that is not watched.
            sequel = sorted(Counter(repr(_signature(event)) for event in _beyond_files(events[length:])).items())
            past = residue(replace(history, events=events[:length]))
            keys.append((length, hashlib.sha256(repr((state, past, sequel)).encode()).digest()))
    return keys


class Rejoining:
    """Finds where a run is back on the clean run's path, past the call that was struck.

    A fault there most likely does what it did alone. That is not certain, since the agent may remember the first.
    """

    def __init__(self, clean: History) -> None:
        self._path = [_signature(event) for event in _calls(clean.events)]

    def first_call(self, history: History) -> int | None:
        events = history.events
        struck = max((event.target for event in events if isinstance(event, FaultFired)), default=0)
        if not struck:
            return None
        start = max((event.seq for event in events[:struck] if _is_new_worker(event)), default=0)
        ahead = self._path[len(_calls(events[start:struck])) :]
        rejoined = None
        for call, expected in zip(reversed(_calls(events[struck:])), reversed(ahead), strict=False):
            if _signature(call) != expected:
                break
            rejoined = call.seq
        return rejoined


def _is_new_worker(event: AnyEvent) -> bool:
    return isinstance(event, WorkerStart) and not event.is_subgraph


def _beyond_files(events: list[AnyEvent]) -> list[AnyEvent]:
    """A first run of a library may make files that later ones find."""
    return [event for event in events if not isinstance(event, FileWrite | FileLock)]


def _calls(events: list[AnyEvent]) -> list[AnyEvent]:
    calls = (event for event in events if isinstance(event, Outbound | ModelRequest | DatabaseCall))
    return [call for call in calls if not isinstance(call, RowWrite)]


def _signature(event: AnyEvent) -> Signature:
    if isinstance(event, Outbound):
        return event.service, event.route, sorted(event.identity.items())
    if isinstance(event, DatabaseCall):
        return event.service, event.route
    return event.name, getattr(event, "status", None), getattr(event, "code", None)
