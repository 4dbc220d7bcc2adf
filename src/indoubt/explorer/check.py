"""A whole check: the clean runs, then every fault at every point, then the findings."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import msgspec

from indoubt.checker import grade
from indoubt.contract.model import Contract
from indoubt.explorer.baseline import Baseline, learn_baseline
from indoubt.explorer.points import Frontier
from indoubt.explorer.pool import Pool
from indoubt.explorer.provenance import describe_agent
from indoubt.explorer.shrink import mark_flaky, shrink
from indoubt.explorer.tally import Tally
from indoubt.history.events import Outbound
from indoubt.history.inputs import InputError, suggest
from indoubt.history.record import History, Terms
from indoubt.history.report import WORST_FIRST, Grade, Report
from indoubt.history.schedule import Schedule
from indoubt.history.timeline import compare_timelines
from indoubt.runner.lane import NoNamespaceError
from indoubt.runner.program import CannotStartError, resolve_program
from indoubt.runner.run import Outcome, Plan
from indoubt.runner.savepoint import Savepoint, latest_for
from indoubt.runner.setup import Setup, make_scratch
from indoubt.world.model.drafts import Draft

RANDOM_LEVELS = 3
MAX_SAVEPOINT_BYTES = 256 * 1024 * 1024

Progress = Callable[[int, int, int], None]  # the depth, its finished runs, and all its runs


@dataclass(frozen=True, kw_only=True)
class Options:
    depth: int = 2
    max_runs: int = 2000
    random_runs: int = 0
    seed: str = "default"
    jobs: int | None = None
    schedule: Schedule | None = None  # run this alone, instead of exploring
    regressions: tuple[Schedule, ...] = ()  # these run first
    shrinks: bool = True
    cold: bool = False
    unguarded: bool = False
    keep_payloads: bool = False
    program: str | None = None
    draft: Draft | None = None


def run_check(contract: Contract, options: Options, progress: Progress = lambda *_: None) -> Report:
    started, cpu_at_start = time.monotonic(), _cpu_seconds()
    for index, fault in enumerate(options.schedule.faults if options.schedule else ()):
        if contract.effects and fault.effect is not None and fault.effect not in contract.effects:
            problem = f"the contract has no effect named {fault.effect!r}; {suggest(fault.effect, contract.effects)}"
            return inconclusive(f"faults[{index}] can never fire: {problem}")
    try:
        with closing(open_pool(contract, options)) as pool:
            report = _Check(pool, options, progress).perform()
    except CannotStartError as error:
        report = inconclusive(f"the agent could not be run: {error}")
    report.seconds = round(time.monotonic() - started, 3)
    report.cpu_seconds = round(_cpu_seconds() - cpu_at_start, 3)
    return report


def inconclusive(reason: str) -> Report:
    tally = Tally()
    tally.add(History(contract=Terms(), schedule=Schedule()), Grade(verdict="inconclusive", reasons=[reason]))
    return tally.report()


def open_pool(contract: Contract, options: Options, *, isolate: bool = True) -> Pool:
    program = resolve_program(contract, contract.agent.command, options.program)
    setup = Setup(
        contract=contract,
        program=program,
        scratch=make_scratch(),
        cold=options.cold,
        isolate=isolate,
        unguarded=options.unguarded,
        keep_payloads=options.keep_payloads,
        recorded_program=options.program,
        draft=options.draft,
        written_events=frozenset(fault.event for fault in (options.schedule or Schedule()).faults),
    )
    pool = Pool(setup, options.jobs)
    try:
        pool.open()
    except BaseException as error:
        pool.close()
        if not isinstance(error, NoNamespaceError):
            raise
        if program.is_python or options.unguarded:
            return open_pool(contract, options, isolate=False)
        raise InputError(
            f"no guard can hold {contract.agent.command[0]!r} here: it is not Python, and this system refuses a "
            f"network namespace ({error}). A crash test repeats writes hundreds of times. If the agent cannot "
            "reach a real service, pass --unguarded"
        ) from None
    return pool


class _Check:
    def __init__(self, pool: Pool, options: Options, progress: Progress) -> None:
        self._pool = pool
        self._options = options
        self._progress = progress
        self._tally = Tally()
        self._tried: set[tuple[bytes, ...]] = set()
        self._depth = self._left_out = 0
        self._baseline: Baseline = learn_baseline(pool)
        self._provenance = describe_agent(
            pool.setup, self._baseline.outcome.sources, self._baseline.outcome.tool_schemas
        )
        self._savepoints: dict[tuple[bytes, ...], list[Savepoint]] = {}
        self._can_resume = pool.setup.is_self_contained and pool.setup.program.is_python and self._baseline.plan.jumps

    def perform(self) -> Report:
        baseline, schedule = self._baseline, self._options.schedule
        history, clean = self._stamp(baseline.history, baseline.outcome), grade(baseline.history)
        timelines_equal = None
        if not baseline.can_explore:
            clean.reasons += [baseline.problem] if baseline.problem else []
            clean.verdict = "unrecoverable" if clean.violations else "inconclusive"
        if schedule is not None and baseline.can_explore:
            history, timelines_equal = self._run_written(schedule)
        else:
            self._tally.add(history, clean)
            self._tried.add(history.schedule.fingerprint())
            if baseline.can_explore:
                self._explore()
        report = self._tally.report()
        if baseline.can_explore and self._options.shrinks:
            report.findings = [shrink(finding, self._run_all, self._tried) for finding in report.findings]
            mark_flaky(report.findings, self._run_all)
        report.history, report.depth, report.left_out = history, self._depth, self._left_out
        report.timelines_equal = timelines_equal
        self._describe(report)
        return report

    def _run_written(self, schedule: Schedule) -> tuple[History, bool | None]:
        """Twice, unless it is a replay. The worse of the two is the one that counts."""
        runs = [next(self._run_all([schedule], explored=False))[1:] for _ in range(1 + self._options.shrinks)]
        history, graded = min(runs, key=lambda run: WORST_FIRST.index(run[1].verdict))
        self._tally.add(history, graded)
        if len(runs) == 1:
            return history, None
        if difference := compare_timelines(runs[0][0], runs[1][0]):
            self._baseline.notes.append(f"The schedule ran twice, and the timelines differ: {difference}")
        return history, difference is None

    def _explore(self) -> None:
        options = self._options
        regressions = [(history, graded) for _, history, graded in self._run_all(list(options.regressions))]
        if regressions:
            failing = sum(bool(graded.violations) for _, graded in regressions)
            self._baseline.notes.append(f"Saved failures ran first: {failing} of {len(regressions)} still fail.")
        frontier = self._new_frontier()
        frontier.extend(0, self._baseline.history)
        while self._depth < options.depth and not self._left_out:
            schedules, self._left_out = frontier.take(options.max_runs - sum(self._tally.verdicts.values()))
            if not schedules:
                break
            self._depth += 1
            frontier = self._run_level(schedules, goes_on=self._depth < options.depth or options.random_runs > 0)
        for history, graded in regressions:
            # Those that exploration reached are counted there, and one that no longer fires tests nothing.
            if history.schedule.fingerprint() not in self._tried and (graded.violations or not graded.unfired):
                self._tally.add(history, graded)
        verdicts = self._tally.verdicts
        if options.random_runs and (verdicts["unrecoverable"] or verdicts["inconclusive"]):
            self._baseline.notes.append("Random schedules wait until the systematic ones pass.")
        elif options.random_runs:
            before = sum(verdicts.values())
            for level in range(RANDOM_LEVELS):
                share = (options.random_runs + RANDOM_LEVELS - 1 - level) // RANDOM_LEVELS
                frontier = self._run_level(frontier.take(share, f"{options.seed} {level}")[0], goes_on=True)
            count, deepest = sum(verdicts.values()) - before, self._depth + RANDOM_LEVELS
            self._baseline.notes.append(
                f"{count} of the runs were random, with seed {options.seed} and up to {deepest} faults."
            )

    def _new_frontier(self) -> Frontier:
        setup = self._pool.setup
        return Frontier(setup.contract, owns_clock=setup.program.is_python and not setup.cold)

    def _run_level(self, schedules: list[Schedule], *, goes_on: bool) -> Frontier:
        self._tried.update(schedule.fingerprint() for schedule in schedules)
        frontier, depth = self._new_frontier(), max((len(schedule.faults) for schedule in schedules), default=0)
        self._progress(depth, 0, len(schedules))
        plans = [replace(self._plan_for(schedule), saves=self._can_resume and goes_on) for schedule in schedules]
        self._savepoints.clear()
        for finished, (position, history, graded) in enumerate(self._run_plans(plans), 1):
            self._tally.add(history, graded, position)
            if goes_on and not graded.unfired and not _was_cut_short(history):
                frontier.extend(position, history)
            self._progress(depth, finished, len(schedules))
        return frontier

    def _stamp(self, history: History, outcome: Outcome) -> History:
        history.provenance = msgspec.structs.replace(self._provenance, run_id=outcome.run_id)
        return history

    def _plan_for(self, schedule: Schedule) -> Plan:
        parent = Schedule(schedule.seed, schedule.faults[:-1])
        resume = latest_for(schedule, self._savepoints.get(parent.fingerprint(), ()))
        return replace(self._baseline.plan, schedule=schedule, resume=resume)

    def _run_all(self, schedules: list[Schedule], explored: bool = True) -> Iterator[tuple[int, History, Grade]]:
        """Each from its very beginning."""
        return self._run_plans([replace(self._baseline.plan, schedule=each) for each in schedules], explored)

    def _run_plans(self, plans: list[Plan], explored: bool = True) -> Iterator[tuple[int, History, Grade]]:
        terms = self._baseline.history.contract
        room = MAX_SAVEPOINT_BYTES
        for position, outcome in self._pool.map(plans):
            schedule = plans[position].schedule
            room -= sum(savepoint.size for savepoint in outcome.savepoints)
            if plans[position].saves and room > 0:
                self._savepoints[schedule.fingerprint()] = outcome.savepoints
            history = History(contract=terms, schedule=schedule, explored=explored, events=outcome.events)
            yield position, self._stamp(history, outcome), grade(history)

    def _describe(self, report: Report) -> None:
        baseline, setup = self._baseline, self._pool.setup
        report.guard = "namespace" if setup.isolate else "audit hook" if not setup.unguarded else "unguarded"
        report.workers = "forked" if baseline.plan.forks and self._pool.can_fork else "fresh"
        report.notes, report.next_step = list(baseline.notes), _next_step(report, setup.contract)
        outcome = baseline.outcome
        leftovers = max((getattr(event, "leftover_processes", 0) for event in outcome.events), default=0)
        if leftovers and not (setup.contract.mcp or setup.contract.agent.trigger):
            report.notes.append(f"Processes that outlived the agent were killed: {leftovers} in the clean run.")
        if not setup.contract.effects and any(sighting.key for sighting in outcome.sightings):
            report.notes.append("This assumes that the service honours Idempotency-Key. A contract can say otherwise.")
        made = {name for event in outcome.events if isinstance(event, Outbound) for name in event.effects}
        if baseline.can_explore and (unmade := [name for name in setup.contract.effects if name not in made]):
            report.notes.append(f"The clean run did not make {', '.join(unmade)}, so the job does not require it.")
        if not baseline.can_explore:
            report.agent_output = "" if baseline.problem else outcome.output
            report.notes += [
                f"A read was answered with {{}}. If the agent needs more, add:\n  {lines}"
                for lines in sorted(outcome.guessed_reads)[:5]
            ]


def _next_step(report: Report, contract: Contract) -> str:
    """The narrowest thing that is worth verifying next."""
    if report.findings:
        return f"fix {report.findings[0].code}, and run its replay until it exits 0"
    if report.verdict == "inconclusive":
        return "clear up the first inconclusive remark"
    if report.left_out:
        return f"the rest of this depth, with --max-runs {report.runs + report.left_out}"
    if keyed := [name for name, effect in contract.effects.items() if effect.key_header]:
        return f"that the real service honours the key of {keyed[0]}, which this pass assumes"
    return f"one more fault, with --depth {report.depth + 1}" if report.depth else "every single fault, with --depth 1"


def _was_cut_short(history: History) -> bool:
    return getattr(history.events[-1], "reason", None) in ("limit", "deadline")


def _cpu_seconds() -> float:
    return sum(os.times()[:4])
