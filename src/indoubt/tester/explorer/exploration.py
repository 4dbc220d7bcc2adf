"""Level by level: every fault at every point of the runs before, less those that are pruned."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from indoubt.history.events import AnyEvent
from indoubt.history.record import History
from indoubt.history.report import GradedRun, Skip, unpack_events
from indoubt.history.schedule import Fault, Fingerprint, Schedule
from indoubt.tester.executors.local import Result, Runs, can_save
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.baseline import Baseline
from indoubt.tester.explorer.derived import DerivedSample
from indoubt.tester.explorer.frontier import Frontier, Level
from indoubt.tester.explorer.tally import Tally

RANDOM_LEVELS = 3
# Without --max-runs.
MAX_SINGLE_FAULT_RUNS = 20_000
DEEPER_RUNS = 2_000
# Of those, the pairs with a fault at a file or a second copy get as many as make this many events of the clean run.
LOCAL_PAIR_EVENTS = 5_000

_CUT_SHORT = ("limit", "deadline", "retry_storm")

Progress = Callable[[int, int, int], None]  # the depth, its finished runs, and all its runs
MakeHistory = Callable[[Schedule, list[AnyEvent], str], History]


class Exploration:
    def __init__(self, pool: Pool, baseline: Baseline, tally: Tally, history: MakeHistory, progress: Progress) -> None:
        self.tried: set[Fingerprint] = set()
        self.depth = self.left_out = 0
        self.skipped: Counter[Skip] = Counter()
        self.derived = DerivedSample()
        setup = pool.setup
        self._options, self._baseline, self._tally = setup.options, baseline, tally
        self._history, self._progress, self._agent = history, progress, setup.contract.agent
        self._can_save = can_save(pool, baseline.plan)
        self._frontier = Frontier(setup.contract, setup.options, baseline.history, baseline.traits)
        self._regressions: dict[Fingerprint, tuple[Schedule, Result]] = {}

    def perform(self, runs: Runs) -> None:
        options = self._options
        self._run_regressions(runs)
        self.tried.add(())
        self._frontier.extend(0, self._baseline.history, [])
        most_runs, most_local = options.max_runs or MAX_SINGLE_FAULT_RUNS, None
        is_full = False
        while self.depth < options.depth and not is_full:
            runs_so_far = sum(self._tally.verdicts.values())
            if self.depth == 1 and options.max_runs is None:
                most_runs = runs_so_far + DEEPER_RUNS
                most_local = LOCAL_PAIR_EVENTS // len(self._baseline.history.events)
            level = self._frontier.take(most_runs - runs_so_far, most_local=most_local)
            self.left_out += level.left_out
            is_full = level.left_out > 0 and runs_so_far + len(level.schedules) >= most_runs
            self.skipped += level.skipped
            if level.left_out and not self.depth:
                needed = runs_so_far + len(level.schedules) + level.left_out
                self._tally.add_doubt(f"not every single fault was tried. For that, pass:\n  --max-runs {needed}")
            if not level.schedules:
                break
            self.depth += 1
            is_last = self.depth == options.depth or is_full
            self._run_level(runs, level, goes_on=not is_last or options.random_runs > 0)
        # Those that exploration reached were counted there, and one that no longer fires tests nothing.
        for schedule, result in self._regressions.values():
            if result.grade.violations or not result.grade.unfired:
                self._count(schedule, result, 0)
        if options.random_runs:
            self._run_random(runs)

    def _run_regressions(self, runs: Runs) -> None:
        schedules = [each for each in self._options.regressions if all(map(self._is_still_possible, each.faults))]
        failing = 0
        for position, result in runs.run(schedules, saves=self._can_save):
            self._regressions[schedules[position].fingerprint()] = schedules[position], result
            failing += bool(result.grade.violations)
        if schedules:
            self._baseline.notes.append(f"Saved failures ran first: {failing} of {len(schedules)} still fail.")

    def _is_still_possible(self, fault: Fault) -> bool:
        """The contract may have ruled it out since it was saved."""
        if fault.event == "worker.exit":
            return self._agent.redeliver
        return {"overlap": self._agent.overlap, "machine_loss": self._agent.machine_loss}.get(fault.kind, True)

    def _run_random(self, runs: Runs) -> None:
        options, verdicts = self._options, self._tally.verdicts
        if verdicts["unrecoverable"] or verdicts["inconclusive"]:
            self._baseline.notes.append("Random schedules wait until the systematic ones pass.")
            return
        before = sum(verdicts.values())
        for level in range(RANDOM_LEVELS):
            share = (options.random_runs + RANDOM_LEVELS - 1 - level) // RANDOM_LEVELS
            self._run_level(runs, self._frontier.take(share, f"{options.seed} {level}"), goes_on=True)
        count, deepest = sum(verdicts.values()) - before, self.depth + RANDOM_LEVELS
        self._baseline.notes.append(
            f"{count} of the runs were random, with seed {options.seed} and up to {deepest} faults."
        )

    def _run_level(self, runs: Runs, level: Level, *, goes_on: bool) -> None:
        schedules = level.schedules
        if goes_on:  # only a smaller schedule is ever looked up
            self.tried.update(schedule.fingerprint() for schedule in schedules)
        depth = max((len(schedule.faults) for schedule in schedules), default=0)
        self._progress(depth, 0, len(schedules))
        for finished, (position, result) in enumerate(self._results(runs, schedules, self._can_save and goes_on), 1):
            self._count(schedules[position], result, level.ranks[position])
            if goes_on and not result.grade.unfired:
                history = self._unpack(schedules[position], result)
                if getattr(history.events[-1], "reason", None) not in _CUT_SHORT:
                    self._frontier.extend(level.ranks[position], history, result.states)
            self._progress(depth, finished, len(schedules))

    def _count(self, schedule: Schedule, result: Result, rank: int) -> None:
        grade, terms = result.grade, self._baseline.history.contract
        run = GradedRun(terms, schedule, result.packed_events, grade.verdict, grade.violations, grade.reasons)
        self._tally.add_packed(run, grade, rank, partial(self._unpack, schedule, result))
        if result.is_derived:
            self.derived.add(run)

    def _unpack(self, schedule: Schedule, result: Result) -> History:
        return self._history(schedule, unpack_events(result.packed_events), result.run_id)

    def _results(self, runs: Runs, schedules: list[Schedule], saves: bool) -> Iterator[tuple[int, Result]]:
        fresh = []
        for position, schedule in enumerate(schedules):
            earlier = self._regressions.pop(schedule.fingerprint(), None) if self._regressions else None
            if earlier is not None and earlier[0] == schedule:
                yield position, earlier[1]
            else:
                fresh.append(position)
        for index, result in runs.run([schedules[position] for position in fresh], saves=saves):
            yield fresh[index], result
