"""Whether a check may derive runs from recorded lives, and the test that the derived runs equal real ones."""

import random
import time
from collections.abc import Sequence
from dataclasses import replace

from indoubt.history.events import FileLock, FileWrite
from indoubt.history.record import History
from indoubt.history.report import Finding, Grade
from indoubt.history.schedule import Fingerprint
from indoubt.history.timeline import compare_timelines
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.baseline import CLOCK_SHIFT_SECONDS, Baseline
from indoubt.tester.explorer.shrink import RunAll
from indoubt.tester.explorer.tally import Kind, kind_of
from indoubt.tester.runner.lives import Lives
from indoubt.tester.runner.plan import Plan

LEAST_SAMPLE, MOST_SAMPLE, RUNS_PER_SAMPLED = 2, 20, 50

Graded = tuple[History, Grade]


def plan_exploration(pool: Pool, baseline: Baseline, *, derives: bool) -> Plan:
    setup, plan = pool.setup, baseline.plan
    agent, options = setup.contract.agent, setup.options
    if not all(needs.is_self_contained for needs in setup.needs.values()):
        return plan
    # Workers of several runs meet in one, by a savepoint or a recording, and the agent may build its keys on this.
    plan = replace(plan, run_id=baseline.outcome.run_id)
    is_plain = not (agent.trigger or agent.enqueue or setup.has_storage or setup.stdio_servers or setup.functions)
    if not (derives and is_plain and pool.spec.has_filter) or options.cold or options.watcher:
        return plan
    uses_files = any(isinstance(event, FileWrite | FileLock) for event in baseline.history.events)
    shows_time = uses_files or bool(plan.calibration.volatile_fields) or plan.restart_seconds == CLOCK_SHIFT_SECONDS
    has_clock = setup.has_clock and plan.jumps
    lives = Lives(
        epoch=time.monotonic() if has_clock and shows_time else None,
        is_sequential=not (plan.kills_at_rest or baseline.traits.concurrent_routes),
    )
    return replace(plan, lives=lives)


class DerivedSample:
    """Of a check's derived runs."""

    def __init__(self) -> None:
        self.count = 0
        self._kept: list[Graded] = []
        self._violating: dict[Kind, set[Fingerprint]] = {}
        self._chance = random.Random(0)

    def add(self, history: History, grade: Grade) -> None:
        self.count += 1
        place = self._chance.randrange(self.count)
        if place < MOST_SAMPLE:
            self._kept.insert(place, (history, grade))
            del self._kept[MOST_SAMPLE:]
        for violation in grade.violations:
            self._violating.setdefault(kind_of(violation), set()).add(history.schedule.fingerprint())

    def find_difference(self, findings: Sequence[Finding], run_all: RunAll) -> str | None:
        """The findings have been replayed for real. An agent whose real runs differ too is not held to more."""
        for finding in findings:
            if finding.flaky and finding.schedule.fingerprint() in self._violating.get(kind_of(finding), ()):
                return f"showed {finding.code}, and its replay did not"
        sample = self._kept[: LEAST_SAMPLE + self.count // RUNS_PER_SAMPLED]
        for result in list(run_all([history.schedule for history, _ in sample])):
            derived, real = sample[result[0]], result[1:]
            difference = _compare(derived, real)
            if difference and not _compare(real, next(run_all([derived[0].schedule]))[1:]):
                return f"differed from a real one: {difference}"
        return None


def _compare(first: Graded, second: Graded) -> str | None:
    verdicts = [(grade.verdict, sorted({each.code for each in grade.violations})) for _, grade in (first, second)]
    if verdicts[0] != verdicts[1]:
        return f"one is {verdicts[0][0]}, and the other {verdicts[1][0]}"
    return compare_timelines(first[0], second[0])
