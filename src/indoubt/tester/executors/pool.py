"""Runs plans on lanes, keeping every core busy."""

import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from indoubt.common.inputs import InputError
from indoubt.history.schedule import Schedule
from indoubt.tester.contract.model import Contract
from indoubt.tester.options import Options
from indoubt.tester.runner.runner import Outcome, Plan, Run
from indoubt.tester.runner.setup import Setup, make_scratch
from indoubt.tester.runtimes.program import resolve_program
from indoubt.tester.sandbox.sandbox import Chore, Lane, NoNamespaceError

# A run that sleeps in real time lends its core to another, up to these limits.
LANES_PER_CORE = 16
MAX_LANES = 64
MAX_CHORES = 5_000  # an agent that compiles a new pattern in every run must not grow its parent for ever


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    def __init__(self, setup: Setup, jobs: int | None = None) -> None:
        self.setup = setup
        self.can_fork = setup.can_fork
        jobs = 1 if setup.needs_turns else jobs
        self._cores = min(jobs or count_cores(), MAX_LANES)
        self._most_lanes = self._cores if jobs else min(self._cores * LANES_PER_CORE, MAX_LANES)
        self._threads = ThreadPoolExecutor(self._most_lanes + 1)
        self._lanes: list[Lane] = []
        self._free: list[Lane] = []
        self._asleep: set[Lane] = set()
        self._chores: dict[Chore, None] = {}  # in the order that workers did them
        self._template: Lane | None = None
        self._template_lock = threading.Lock()
        self._lock = threading.Lock()
        self._is_closed = False

    def open(self) -> None:
        """Set up the first lane, which shows whether this system permits the setup at all."""
        lane = self._add_lane()
        if self.setup.isolate:
            self._template = lane
        else:
            self._free.append(lane)

    def run_first(self, plan: Plan) -> Outcome:
        """Run a fresh worker, while another keeper loads each library as soon as that worker has."""
        lane = self._take_lane()
        running = self._threads.submit(self._run_on, lane, plan)
        follower = self._template or self._take_lane()
        while self.can_fork and not wait([running], timeout=0.005).done:
            self._warm(follower)
        outcome = running.result()
        if self._template is None:
            self._free += [lane, follower]
        else:
            lane.close()  # a new copy of the template is quicker than catching up
        return outcome

    def run(self, plan: Plan) -> Outcome:
        return self._threads.submit(self._run_anywhere, plan).result()

    def map(self, plans: Iterable[Plan]) -> Iterator[tuple[int, Outcome]]:
        """Each plan's position and outcome, as it finishes."""
        pending = enumerate(plans)
        running: dict[Future[Outcome], int] = {}
        finished: list[tuple[int, Outcome]] = []
        while True:
            room = min(self._cores + len(self._asleep), self._most_lanes) - len(running)
            for index, plan in islice(pending, max(0, room)):
                running[self._threads.submit(self._run_anywhere, plan)] = index
            yield from finished
            if not running:
                return
            done = wait(running, timeout=0.05, return_when=FIRST_COMPLETED).done
            finished = [(running.pop(future), future.result()) for future in done]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for lane in self._lanes:
            lane.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for lane in self._lanes:
            lane.close()
        shutil.rmtree(self.setup.scratch, ignore_errors=True)

    def _take_lane(self) -> Lane:
        with suppress(IndexError):
            return self._free.pop()
        return self._add_lane()

    def _add_lane(self) -> Lane:
        with self._template_lock:
            if self._template is not None:
                self._warm(self._template)
            lane = Lane(self.setup, self._template)
        with self._lock:
            self._lanes.append(lane)
            if self._is_closed:
                lane.interrupt()
        return lane

    def _add_chore(self, chore: Chore) -> None:
        if len(self._chores) < MAX_CHORES:
            self._chores.setdefault(chore)

    def _warm(self, lane: Lane) -> None:
        self.can_fork = self.can_fork and lane.preload(list(self._chores))

    def _run_anywhere(self, plan: Plan) -> Outcome:
        lane = self._take_lane()
        if plan.forks:
            self._warm(lane)
        outcome = self._run_on(lane, replace(plan, forks=plan.forks and self.can_fork))
        self._free.append(lane)
        return outcome

    def _run_on(self, lane: Lane, plan: Plan) -> Outcome:
        def on_sleep(is_asleep: bool) -> None:
            (self._asleep.add if is_asleep else self._asleep.discard)(lane)

        try:
            return Run(lane, plan, self._add_chore, on_sleep).perform()
        finally:
            on_sleep(False)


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
