"""The workers of one run: when one starts, pauses, wakes and ends, and when the run is over."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from indoubt.history.events import (
    AnyEvent,
    Claim,
    FaultFired,
    RunEnd,
    WorkerExit,
    WorkerKill,
    WorkerPause,
    WorkerResume,
    WorkerStart,
    WorkerWake,
)
from indoubt.tester.engine import commands, inputs
from indoubt.tester.engine.commands import Command
from indoubt.tester.engine.injector import Injector
from indoubt.tester.engine.journal import Journal
from indoubt.tester.faults import CATALOG

_SIGKILL = 9


@dataclass(frozen=True)
class RestartRules:
    """How the job is started again."""

    restarts: int = 2
    steps: int = 1
    seconds: float = 0.0  # that a restart takes on the virtual clock
    jobs: frozenset[str] = frozenset()
    records_resume: bool = False
    key_lifetime: float = 0.0  # the longest, if the clock can skip it


@dataclass
class Worker:
    """One life of the agent."""

    name: str
    state: Literal["running", "paused", "killed", "ended"] = "running"
    step: int = 0
    has_claimed: bool = False
    dies_at: float = math.inf
    stop: RunEnd | None = None
    held: list[inputs.Input] = field(default_factory=list)  # what it is to go on with when it wakes


class Workers:
    """Any number may be alive. A paused one wakes when those after it have come to the end of the job."""

    def __init__(self, rules: RestartRules, injector: Injector, journal: Journal) -> None:
        self._rules, self._injector, self._journal = rules, injector, journal
        names = [event.actor for event in journal.events if isinstance(event, WorkerStart) and not event.is_subgraph]
        self.by_name = {name: Worker(name, "ended") for name in names}
        exits = (event for event in journal.events if isinstance(event, WorkerExit) and event.has_next_step)
        struck = {event.target for event in journal.events if isinstance(event, FaultFired)}
        self.step = sum(event.seq not in struck for event in exits)  # of the next worker
        self.current = ""  # the one that started or woke last
        self._paused: list[Worker] = []
        self._claimed_jobs = {event.job for event in journal.events if isinstance(event, Claim)}
        self._damaged_resume: AnyEvent | None = None

    @property
    def is_current_killed(self) -> bool:
        return self.by_name[self.current].state == "killed"

    def start_next(self) -> Iterator[Command]:
        name, rules = f"worker-{len(self.by_name) + 1}", self._rules
        pause = rules.seconds if self.by_name else 0.0
        if self.by_name and rules.records_resume:
            event = self._journal.record(WorkerResume(), "runner")
            fault = self._injector.fault_at(event)
            also = fault and CATALOG[fault.kind].also
            if fault and also == "damages_state":
                self._damaged_resume = event
                yield commands.DamageState(fault.kind)
            elif fault and also == "revokes_job":
                self._injector.fire(event)
                yield commands.RevokeJob(fault.job)
            elif also == "outlasts_keys" and rules.key_lifetime:
                self._injector.fire(event)
                pause += rules.key_lifetime
        yield commands.StartWorker(name, pause, self.step)

    def note_damage(self) -> None:
        """Only now does the fault count as fired: one that changed nothing accuses nobody."""
        if self._damaged_resume is not None:
            self._injector.fire(self._damaged_resume)
        self._damaged_resume = None

    def add(self, started: inputs.WorkerStarted) -> Iterator[Command]:
        worker = self.by_name[started.worker] = Worker(started.worker, step=self.step)
        self.current = worker.name
        event = self._journal.record(WorkerStart(started.pid, started.pause, self.step), worker.name)
        if fault := self._injector.fault_at(event):
            self._injector.fire(event)
            if CATALOG[fault.kind].also == "revokes_job":
                yield commands.RevokeJob(fault.job)
            else:
                yield from self.kill(worker)

    def record_said(self, worker: Worker, said: AnyEvent) -> None:
        self._journal.record(said, worker.name)
        if isinstance(said, Claim):
            worker.has_claimed = True
            self._claimed_jobs.add(said.job)

    def kill(self, worker: Worker) -> Iterator[Command]:
        if worker.state == "running":
            worker.state = "killed"
            yield commands.KillWorker(worker.name)

    def pause(self, worker: Worker) -> Iterator[Command]:
        worker.state = "paused"
        self._paused.append(worker)
        self._journal.record(WorkerPause(), worker.name)
        yield commands.PauseWorker(worker.name)
        yield from self._restart()

    def end(self, worker: Worker, ended: inputs.WorkerEnded) -> Iterator[Command]:
        was_killed = worker.state == "killed" and not ended.has_finished_job
        worker.state = "ended"
        if was_killed:
            self._journal.record(WorkerKill(_SIGKILL), worker.name)
            yield from self._finish(worker.stop) if worker.stop else self._restart()
            return
        ended.exit.has_next_step = ended.exit.code == 0 and worker.step == self.step < self._rules.steps - 1
        exit_ = self._journal.record(ended.exit, worker.name)
        has_reported = worker.has_claimed and (None in self._claimed_jobs or self._claimed_jobs >= self._rules.jobs)
        has_crashed = exit_.error is not None or exit_.code < 0
        if self._injector.fault_at(exit_):
            self._injector.fire(exit_)
            yield from self._restart()
        elif exit_.has_next_step:
            self.step += 1
            yield commands.NeedWorker()
        elif exit_.code == 0 or has_reported or (has_crashed and not self._injector.has_fired):
            # A worker that crashes with no fault behind it is broken, and what a restart then does proves nothing.
            yield from self._finish(RunEnd("exit"))
        else:
            yield from self._restart()

    def _restart(self) -> Iterator[Command]:
        if len(self.by_name) - self.step <= self._rules.restarts:
            yield commands.NeedWorker()
        else:
            yield from self._finish(RunEnd("no_restarts_left"))

    def _finish(self, end: RunEnd) -> Iterator[Command]:
        if not self._paused:
            yield commands.EndRun(end)
            return
        worker = self._paused.pop()
        worker.state, self.current = "running", worker.name
        self._journal.record(WorkerWake(), worker.name)
        yield commands.WakeWorker(worker.name)
