"""Where schedules become results: here, on a cluster, or from what an interrupted check wrote down."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from msgspec import Struct

from indoubt.history.events import AnyEvent
from indoubt.history.schedule import Fingerprint, Schedule
from indoubt.tester.executors.pool import Pool
from indoubt.tester.runner.plan import Plan, RunOutcome
from indoubt.tester.runner.savepoint import Savepoint, latest_for

MAX_SAVEPOINT_BYTES = 256 * 1024 * 1024


class Result(Struct):
    """Of an outcome, only what holds no secret."""

    events: list[AnyEvent]
    run_id: str
    states: list[tuple[int, str]]  # between workers: how many events came before, and a digest of files and world

    @classmethod
    def of(cls, outcome: RunOutcome) -> Result:
        states = [(len(point.events), point.state) for point in outcome.savepoints if point.state]
        return cls(outcome.events, outcome.run_id, states)


class Runs(Protocol):
    def run(self, schedules: Sequence[Schedule], *, saves: bool) -> Iterator[tuple[int, Result]]:
        """Each one's position and result, as it finishes. `saves` says that deeper schedules will follow."""


class LocalRuns:
    """A schedule goes on from where its parent's run stood between two workers."""

    def __init__(self, pool: Pool, plan: Plan) -> None:
        self._pool, self._plan = pool, plan
        self._savepoints: dict[Fingerprint, list[Savepoint]] = {}

    def run(self, schedules: Sequence[Schedule], *, saves: bool) -> Iterator[tuple[int, Result]]:
        least = min((len(schedule.faults) for schedule in schedules), default=0) - 1
        self._savepoints = {parent: points for parent, points in self._savepoints.items() if len(parent) >= least}
        room = MAX_SAVEPOINT_BYTES
        for position, outcome in self._pool.map(self._plan_for(schedule, saves) for schedule in schedules):
            room -= sum(savepoint.size for savepoint in outcome.savepoints)
            if saves and room > 0:
                self._savepoints[schedules[position].fingerprint()] = outcome.savepoints
            yield position, Result.of(outcome)

    def _plan_for(self, schedule: Schedule, saves: bool) -> Plan:
        parent = Schedule(schedule.seed, schedule.faults[:-1])
        resume = latest_for(schedule, self._savepoints.get(parent.fingerprint(), ()))
        return replace(self._plan, schedule=schedule, resume=resume, saves=saves)
