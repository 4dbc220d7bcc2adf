"""A whole check: the clean runs, then every fault at every point, then the findings."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from indoubt.checker import grade
from indoubt.common.inputs import InputError, suggest
from indoubt.history.events import AnyEvent
from indoubt.history.record import History, Terms
from indoubt.history.report import WORST_FIRST, Grade, Report
from indoubt.history.schedule import Fingerprint, Schedule
from indoubt.history.timeline import compare_timelines
from indoubt.tester.contract.model import Contract
from indoubt.tester.errors import CannotStartError
from indoubt.tester.executors.local import LocalRuns, Runs
from indoubt.tester.executors.pool import Pool
from indoubt.tester.executors.resumable import ResumableRuns
from indoubt.tester.explorer.baseline import Baseline, learn_baseline
from indoubt.tester.explorer.coverage import describe_file_limit
from indoubt.tester.explorer.derived import plan_exploration
from indoubt.tester.explorer.exploration import Exploration, Progress
from indoubt.tester.explorer.notes import describe_check
from indoubt.tester.explorer.provenance import describe_agent
from indoubt.tester.explorer.shrink import replay, shrink
from indoubt.tester.explorer.tally import Tally
from indoubt.tester.options import Options
from indoubt.tester.runner.setup import Setup
lazy from indoubt.tester.explorer.cluster import ClusterRuns
lazy from indoubt.tester.explorer.cluster_worker import pack


class CheckInterrupted(KeyboardInterrupt):
    """Ctrl-C, or SIGTERM, with a report of the runs that had finished."""

    def __init__(self, report: Report) -> None:
        self.report = report


def run_check(contract: Contract, options: Options, progress: Progress = lambda *_: None) -> Report:
    started, cpu_at_start = time.monotonic(), _cpu_seconds()
    for index, fault in enumerate(options.schedule.faults if options.schedule else ()):
        if contract.effects and fault.effect is not None and fault.effect not in contract.effects:
            problem = f"the contract has no effect named {fault.effect!r}; {suggest(fault.effect, contract.effects)}"
            return inconclusive(f"faults[{index}] can never fire: {problem}")
    try:
        with ExitStack() as stack:
            check = _Check(contract, options, progress, stack)
            try:
                report = check.perform()
            except KeyboardInterrupt:
                raise CheckInterrupted(check.report_so_far()) from None
    except CannotStartError as error:
        report = inconclusive(f"the agent could not be run: {error}")
    report.seconds = round(time.monotonic() - started, 3)
    report.cpu_seconds = round(_cpu_seconds() - cpu_at_start, 3)
    return report


def inconclusive(reason: str) -> Report:
    tally = Tally()
    tally.add(History(contract=Terms(), schedule=Schedule()), Grade(verdict="inconclusive", reasons=[reason]))
    return tally.report()


def _connect(address: str) -> Any:
    try:
        from indoubt.tester.explorer.cluster import connect
    except ImportError as error:
        raise InputError(f"--cluster needs Dask: install indoubt with its [cluster] extra ({error})") from None
    return connect(address)


class _Check:
    def __init__(self, contract: Contract, options: Options, progress: Progress, stack: ExitStack) -> None:
        self._options, self._progress, self._stack = options, progress, stack
        self._client = options.cluster and stack.enter_context(closing(_connect(options.cluster)))
        self._pool = pool = stack.enter_context(closing(Pool(Setup(contract, options))))
        if self._client and pool.takes_turns:
            raise InputError("--cluster: this contract's runs meet at one address, so they must take turns")
        self._tally = Tally(options.on_finding)
        self._baseline: Baseline = learn_baseline(pool)
        clean = self._baseline.outcome.observations
        self._provenance = describe_agent(pool.setup, clean.sources, clean.tool_schemas)
        self._resumable: ResumableRuns | None = None

    def perform(self) -> Report:
        baseline, options = self._baseline, self._options
        history = self._history(baseline.history.schedule, baseline.history.events, baseline.outcome.run_id, False)
        if not baseline.can_explore:
            self._tally.add(history, grade(history))
            report = self._tally.report()
        elif options.schedule is not None:
            history, timelines_equal = self._run_written(options.schedule)
            report = self._confirm(self._tally.report(), set())
            report.timelines_equal = timelines_equal
        else:
            report = self._explore(history, derives=options.prune != "none")
        if self._resumable is not None:
            self._resumable.finish()
            if self._resumable.note is not None:
                baseline.notes.append(self._resumable.note)
        report.history = history
        report.shard = options.shard and f"{options.shard[0]}/{options.shard[1]}"
        describe_check(report, self._pool, baseline)
        return report

    def report_so_far(self) -> Report:
        self._tally.add_doubt(
            "the check was interrupted, so its other runs were never made. Run it again to go on from here"
        )
        report = self._tally.report()
        describe_check(report, self._pool, self._baseline)
        return report

    def _explore(self, clean: History, *, derives: bool) -> Report:
        baseline, notes = self._baseline, list(self._baseline.notes)
        self._tally.add(clean, grade(clean))
        exploration = Exploration(self._pool, baseline, self._tally, self._history, self._progress)
        exploration.perform(self._open_runs(derives=derives))
        if doubt := describe_file_limit(baseline):
            self._tally.add_doubt(doubt)
        report = self._confirm(self._tally.report(), exploration.tried)
        if difference := exploration.derived.find_difference(report.findings, self._run_all):
            baseline.notes[:] = [*notes, f"Every worker ran for real, because a derived run {difference}."]
            self._tally = Tally()
            return self._explore(clean, derives=False)
        report.depth, report.left_out = exploration.depth, exploration.left_out
        report.skipped, report.derived_runs = dict(exploration.skipped), exploration.derived.count
        return report

    def _confirm(self, report: Report, tried: set[Fingerprint]) -> Report:
        if not self._options.is_replay:
            smallest = [shrink(finding, self._run_all, tried) for finding in report.findings]
            report.findings = replay(smallest, partial(self._run_all, finds_sites=True))
        return report

    def _open_runs(self, *, derives: bool) -> Runs:
        options, baseline, setup = self._options, self._baseline, self._pool.setup
        runs: Runs = LocalRuns(
            self._pool, plan_exploration(self._pool, baseline, derives=derives), baseline.history.contract
        )
        if self._client:
            sources = [Path(os.path.normpath(setup.contract.folder / name)) for name in self._provenance.sources]
            runs = self._stack.enter_context(
                closing(ClusterRuns(self._client, pack(setup, options, baseline, sources, derives=derives)))
            )
        if options.progress_file is None:
            return runs
        plan, ways = baseline.plan, (options.depth, options.cold, options.keep_payloads, setup.program.command)
        subject = self._provenance, ways, plan.forks, plan.jumps, plan.restart_seconds, derives
        digest = hashlib.sha256(msgspec.json.encode(subject, order="sorted")).hexdigest()
        if self._resumable is not None:  # what it has written down was derived
            self._resumable.finish()
        self._resumable = ResumableRuns(runs, options.progress_file, digest, setup.contract.folder)
        return self._stack.enter_context(closing(self._resumable))

    def _run_written(self, schedule: Schedule) -> tuple[History, bool | None]:
        """Twice, unless it is a replay. The worse of the two is the one that counts."""
        times = 1 if self._options.is_replay else 2
        runs = [next(self._run_all([schedule], explored=False, finds_sites=True))[1:] for _ in range(times)]
        history, graded = min(runs, key=lambda run: WORST_FIRST.index(run[1].verdict))
        self._tally.add(history, graded)
        if len(runs) == 1:
            return history, None
        if difference := compare_timelines(runs[0][0], runs[1][0]):
            self._baseline.notes.append(f"The schedule ran twice, and the timelines differ: {difference}")
        return history, difference is None

    def _history(self, schedule: Schedule, events: list[AnyEvent], run_id: str, explored: bool = True) -> History:
        provenance = msgspec.structs.replace(self._provenance, run_id=run_id)
        clean = self._baseline.history
        return msgspec.structs.replace(
            clean, schedule=schedule, explored=explored, provenance=provenance, events=events
        )

    def _run_all(
        self, schedules: list[Schedule], *, explored: bool = True, finds_sites: bool = False
    ) -> Iterator[tuple[int, History, Grade]]:
        """Each from its very beginning, with real workers, and on this machine."""
        plan = replace(self._baseline.plan, finds_sites=finds_sites)
        for position, outcome in self._pool.map(replace(plan, schedule=each) for each in schedules):
            history = self._history(schedules[position], outcome.events, outcome.run_id, explored)
            yield position, history, grade(history)


def _cpu_seconds() -> float:
    return sum(os.times()[:4])
