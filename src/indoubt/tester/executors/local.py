"""Where schedules become results: here, on a cluster, or from what an interrupted check wrote down."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import msgspec
from msgspec import Struct

from indoubt.checker import grade
from indoubt.history.record import History, Terms
from indoubt.history.report import Grade, pack_events
from indoubt.history.schedule import Fault, Fingerprint, Schedule
from indoubt.tester.executors.pool import Pool
from indoubt.tester.faults import CATALOG
from indoubt.tester.runner.plan import Plan, RunOutcome
from indoubt.tester.runner.savepoint import Savepoint, latest_for

MAX_SAVEPOINT_BYTES = 256 * 1024 * 1024


class Result(Struct):
    """Of an outcome, only what holds no secret. It is judged where it ran, and most are never unpacked."""

    packed_events: bytes
    grade: Grade
    run_id: str
    states: list[tuple[int, str]]  # between workers: how many events came before, and a digest of files and world
    is_derived: bool

    @classmethod
    def of(cls, outcome: RunOutcome, schedule: Schedule, terms: Terms) -> Result:
        states = [(len(point.events), point.state) for point in outcome.savepoints if point.state]
        graded = grade(History(contract=terms, schedule=schedule, explored=True, events=outcome.events))
        return cls(pack_events(outcome.events), graded, outcome.run_id, states, outcome.is_derived)


class Runs(Protocol):
    def run(self, schedules: Sequence[Schedule], *, saves: bool) -> Iterator[tuple[int, Result]]:
        """Each one's position and result, as it finishes. `saves` says that deeper schedules will follow."""


def parent_of(schedule: Schedule) -> Schedule:
    return Schedule(schedule.seed, schedule.faults[:-1])


def can_save(pool: Pool, plan: Plan) -> bool:
    return pool.can_save and pool.setup.has_clock and plan.jumps


class LocalRuns:
    """A schedule goes on from where its parent's run stood between two workers."""

    def __init__(self, pool: Pool, plan: Plan, terms: Terms) -> None:
        self._pool, self._plan, self._terms = pool, plan, terms
        self._savepoints: dict[Fingerprint, list[Savepoint]] = {}

    def run(self, schedules: Sequence[Schedule], *, saves: bool) -> Iterator[tuple[int, Result]]:
        least = min((len(schedule.faults) for schedule in schedules), default=0) - 1
        self._savepoints = {parent: points for parent, points in self._savepoints.items() if len(parent) >= least}
        room = MAX_SAVEPOINT_BYTES
        order = range(len(schedules)) if self._plan.lives is None else _put_twins_apart(schedules)
        for index, outcome in self._pool.map(self._plan_for(schedules[position], saves) for position in order):
            position = order[index]
            room -= sum(savepoint.size for savepoint in outcome.savepoints)
            if saves and room > 0:
                self._savepoints[schedules[position].fingerprint()] = outcome.savepoints
            yield position, Result.of(outcome, schedules[position], self._terms)

    def _plan_for(self, schedule: Schedule, saves: bool) -> Plan:
        resume = latest_for(schedule, self._savepoints.get(parent_of(schedule).fingerprint(), ()))
        return replace(self._plan, schedule=schedule, resume=resume, saves=saves)


def _put_twins_apart(schedules: Sequence[Schedule]) -> list[int]:
    """Of those that may look the same from inside, one goes ahead, so that the others find its life recorded."""
    seen: Counter[bytes] = Counter()
    turns = []
    for schedule in schedules:
        view = msgspec.json.encode([_as_seen(fault) for fault in schedule.faults])
        turns.append(seen[view] + sum(map(_lateness, schedule.faults[-1:])))
        seen[view] += 1
    return sorted(range(len(schedules)), key=turns.__getitem__)


def _lateness(fault: Fault) -> int:
    """A kill can be cut from a longer life, such as the whole one that a second delivery follows."""
    if fault.event == "worker.exit":
        return -1
    return int(CATALOG[fault.kind].worker == "dies")


def _as_seen(fault: Fault) -> object:
    entry = CATALOG[fault.kind]
    return msgspec.structs.replace(fault, kind="crash", phase=None), entry.sees, entry.worker
