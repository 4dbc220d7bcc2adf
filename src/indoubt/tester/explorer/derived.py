"""Whether a check may derive runs from recorded lives, and the test that the derived runs equal real ones."""

import random
import time
from collections.abc import Sequence
from dataclasses import replace

from indoubt.history.events import FileLock, FileWrite
from indoubt.history.record import History
from indoubt.history.report import Finding, Grade, GradedRun
from indoubt.history.timeline import compare_timelines
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.baseline import CLOCK_SHIFT_SECONDS, Baseline
from indoubt.tester.explorer.shrink import RunAll
from indoubt.tester.explorer.tally import Kind, kind_of
from indoubt.tester.runner.lives import Lives
from indoubt.tester.runner.plan import Plan

LEAST_SAMPLE, MOST_SAMPLE, RUNS_PER_SAMPLED = 2, 20, 50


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
        self._kept: list[GradedRun] = []
        self._kinds: set[Kind] = set()
        self._chance = random.Random(0)

    def add(self, run: GradedRun) -> None:
        self.count += 1
        place = self._chance.randrange(self.count)
        if place < MOST_SAMPLE:
            self._kept.insert(place, run)
            del self._kept[MOST_SAMPLE:]
        self._kinds.update(map(kind_of, run.violations))

    def find_difference(self, findings: Sequence[Finding], run_all: RunAll) -> str | None:
        """The findings have been replayed for real. An agent whose real runs differ too is not held to more."""
        for finding in findings:
            if finding.flaky and kind_of(finding) in self._kinds:
                return f"showed {finding.code}, and its replay did not"
        sample = self._kept[: LEAST_SAMPLE + self.count // RUNS_PER_SAMPLED]
        for position, history, grade in list(run_all([run.schedule for run in sample])):
            first = _as_run(history, grade)
            difference = _compare(sample[position], first)
            if difference and not _compare(first, _as_run(*next(run_all([first.schedule]))[1:])):
                return f"differed from a real one: {difference}"
        return None


def _as_run(history: History, grade: Grade) -> GradedRun:
    return GradedRun.of(history, grade.verdict, grade.violations, grade.reasons)


def _compare(first: GradedRun, second: GradedRun) -> str | None:
    verdicts = [" ".join([run.verdict, *sorted({each.code for each in run.violations})]) for run in (first, second)]
    if verdicts[0] != verdicts[1]:
        return f"one is {verdicts[0]}, and the other {verdicts[1]}"
    return compare_timelines(first.history, second.history)
