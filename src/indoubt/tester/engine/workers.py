"""The workers of one run: when one starts, pauses, wakes and ends, and when the run is over."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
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
    WorkerTrigger,
    WorkerWake,
)
from indoubt.tester.engine import commands, inputs
from indoubt.tester.engine.calls import Call
from indoubt.tester.engine.commands import Command
from indoubt.tester.engine.injector import Injector
from indoubt.tester.engine.journal import Journal
from indoubt.tester.engine.patience import STALL_SECONDS, Patience, find_patience
from indoubt.tester.faults import CATALOG

_SIGKILL = 9
_TRY_AGAIN = 75

Sequel = Literal["finish", "next_step", "restart"]
_WORST_LAST: tuple[Sequel, ...] = ("finish", "next_step", "restart")


@dataclass(frozen=True)
class RestartRules:
    """How the job is started again."""

    restarts: int = 2
    steps: int = 1
    seconds: float = 0.0  # that a restart takes on the virtual clock
    jobs: frozenset[str] = frozenset()
    records_resume: bool = False
    key_lifetime: float = 0.0  # the longest, if the clock can skip it
    kills_at_rest: bool = False  # at a call too, for an agent whose other threads write files meanwhile
    is_server: bool = False  # a second copy is then a second request to the same process


@dataclass
class Worker:
    """One life of the agent."""

    name: str
    state: Literal["running", "paused", "killed", "ended"] = "running"
    step: int = 0
    has_trigger: bool = False
    has_claimed: bool = False
    has_had_sigterm: bool = False
    is_stalled: bool = False
    takes_machine: bool = False  # and so the other copy, when it dies
    dies_at: float = math.inf
    dies_at_next_effect: bool = False
    last_call: Call | None = None  # it dies at this one, once it is at rest
    stop: RunEnd | None = None
    held: list[inputs.Input] = field(default_factory=list)  # what it is to go on with when it wakes
    after_rest: list[inputs.CallArrived | inputs.CallPerformed] = field(default_factory=list)


class Workers:
    """At most two are alive, as copies of one job, and they take turns. What follows waits until both have ended."""

    def __init__(self, rules: RestartRules, injector: Injector, journal: Journal) -> None:
        self._rules, self._injector, self._journal = rules, injector, journal
        names = [event.actor for event in journal.events if isinstance(event, WorkerStart) and not event.is_subgraph]
        self.by_name = {name: Worker(name, "ended") for name in names}
        exits = (event for event in journal.events if isinstance(event, WorkerExit) and event.has_next_step)
        struck = {event.target for event in journal.events if isinstance(event, FaultFired)}
        self.step = sum(event.seq not in struck for event in exits)  # of the next worker
        self.current = ""  # the one that started or woke last
        self.other: Worker | None = None  # the copy that waits for its turn
        self._is_other_held = False  # by a fault, rather than having given up its turn
        self.turn = 0
        self.spare_restarts = 0  # for a fault that costs more than one worker
        self.copies = 0  # that have been started
        self._sequel: Sequel = "finish"  # as the copies that have ended call for
        self._claimed_jobs = {event.job for event in journal.events if isinstance(event, Claim)}
        self._damaged_resume: AnyEvent | None = None

    @property
    def is_current_killed(self) -> bool:
        return self.by_name[self.current].state == "killed"

    @property
    def is_other_ready(self) -> bool:
        return self.other is not None and bool(self.other.held)

    @property
    def _restarts_left(self) -> int:
        return self._rules.restarts + self.spare_restarts + 1 - (len(self.by_name) - self.step - self.copies)

    def start_next(self) -> Iterator[Command]:
        name, rules = f"worker-{len(self.by_name) + 1}", self._rules
        if self.other is not None:
            self.copies += 1
            yield commands.StartWorker(
                name, rules.seconds if self.other.is_stalled else 0.0, self.step, self.other.name
            )
            return
        pause = rules.seconds if self.by_name else 0.0
        backs_off = bool(self.by_name) and self._restarts_left == 1 and self._has_died_by_itself()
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
        yield commands.StartWorker(name, pause, self.step, backs_off=backs_off)

    def note_damage(self) -> None:
        """Only now does the fault count as fired: one that changed nothing accuses nobody."""
        if self._damaged_resume is not None:
            self._injector.fire(self._damaged_resume)
        self._damaged_resume = None

    def add(self, started: inputs.WorkerStarted) -> Iterator[Command]:
        worker = self.by_name[started.worker] = Worker(started.worker, step=self.step)
        self.current = worker.name
        event = WorkerStart(started.pid, started.pause, self.step, is_copy=self.other is not None)
        self._journal.record(event, worker.name)
        if fault := self._injector.fault_at(event):
            self._injector.fire(event)
            if CATALOG[fault.kind].also == "revokes_job":
                yield commands.RevokeJob(fault.job)
            else:
                yield from self.kill(worker)

    def record_said(self, worker: Worker, said: AnyEvent) -> None:
        self._journal.record(said, worker.name)
        worker.has_trigger |= isinstance(said, WorkerTrigger)
        if isinstance(said, Claim):
            worker.has_claimed = True
            self._claimed_jobs.add(said.job)

    def kill(self, worker: Worker, *, loses_unsynced: bool = False) -> Iterator[Command]:
        if worker.state == "running":
            worker.state, worker.takes_machine = "killed", loses_unsynced
            yield commands.KillWorker(worker.name, loses_unsynced)

    def can_be_copied(self, worker: Worker) -> bool:
        """A server that is still starting has no job yet."""
        return worker.has_trigger or not self._rules.is_server

    def pause(self, worker: Worker, *, stalls: bool) -> None:
        """The other copy's turn begins when this one is at rest."""
        worker.state, worker.is_stalled = "paused", stalls

    def patience(self, *, waits_for_lock: bool = False) -> Patience:
        """How long the current copy may wait before the other has its turn."""
        if self.other is None or not self._is_other_held:
            return Patience(0.0)
        if self.other.is_stalled:
            return Patience(STALL_SECONDS)
        if waits_for_lock:  # no time that passes would free it, and SQLite would soon give up
            return Patience(0.0)
        return find_patience(self._journal.events, self.current, self.other.name)

    def give_turn_back(self) -> Iterator[Command]:
        self.by_name[self.current].state = "paused"
        yield from self.hand_over(is_waiting=True)

    def hand_over(self, *, is_waiting: bool = False) -> Iterator[Command]:
        worker, successor = self.by_name[self.current], self.other
        self.other, self.turn, self._is_other_held = worker, self.turn + 1, not is_waiting
        self._journal.record(WorkerPause(is_waiting), worker.name)
        if worker.is_stalled and not self._rules.is_server:
            yield commands.PauseWorker(worker.name)
        if successor is None:
            yield commands.NeedWorker()
        else:
            yield from self._wake(successor)

    def end(self, worker: Worker, ended: inputs.WorkerEnded) -> Iterator[Command]:
        has_lost_server = self._rules.is_server and (worker.state == "killed" or not ended.has_finished_job)
        was_killed = worker.state == "killed" and not ended.has_finished_job
        worker.state = "ended"
        if was_killed:
            self._journal.record(WorkerKill(_SIGKILL), worker.name)
        if was_killed and worker.stop:
            yield commands.EndRun(worker.stop)
            return
        sequel = "restart" if was_killed else self._record_exit(worker, ended)
        self._sequel = max(self._sequel, sequel, key=_WORST_LAST.index)
        if self.other is not None:
            other, self.other, self.turn = self.other, None, self.turn + 1
            yield from self._wake(other)
            if worker.takes_machine or has_lost_server:
                other.held.clear()
                yield from self.kill(other)
            return
        sequel, self._sequel = self._sequel, "finish"
        if sequel == "next_step":
            self.step += 1
            yield commands.NeedWorker()
        elif sequel == "restart" and self._restarts_left > 0:
            yield commands.NeedWorker()
        else:
            yield commands.EndRun(RunEnd("exit" if sequel == "finish" else "no_restarts_left"))

    def _record_exit(self, worker: Worker, ended: inputs.WorkerEnded) -> Sequel:
        exit_ = ended.exit
        exit_.is_after_sigterm = worker.has_had_sigterm and not ended.has_finished_job
        is_done = exit_.code == 0 and not exit_.is_after_sigterm and not exit_.has_queued_work
        exit_.has_next_step = is_done and self.step < self._rules.steps - 1
        self._journal.record(exit_, worker.name)
        if self._injector.fault_at(exit_):
            self._injector.fire(exit_)
            return "restart"
        if exit_.has_next_step:
            return "next_step"
        has_reported = worker.has_claimed and (None in self._claimed_jobs or self._claimed_jobs >= self._rules.jobs)
        has_reported = has_reported and not exit_.has_queued_work
        has_crashed = exit_.error is not None or exit_.code < 0
        # A worker that crashes with no fault behind it is broken, and what a restart then does proves nothing.
        return "finish" if is_done or has_reported or (has_crashed and not self._injector.has_fired) else "restart"

    def _has_died_by_itself(self) -> bool:
        """Whether the last worker failed, though the faults had passed before it started."""
        *life, last = self._journal.events
        if not self._injector.has_fired or not isinstance(last, WorkerExit) or last.code in (0, _TRY_AGAIN):
            return False
        since_start = takewhile(lambda event: not isinstance(event, WorkerStart) or event.is_subgraph, reversed(life))
        return not any(isinstance(event, FaultFired | WorkerWake) for event in since_start)

    def _wake(self, worker: Worker) -> Iterator[Command]:
        worker.state, self.current = "running", worker.name
        self._journal.record(WorkerWake(), worker.name)
        if worker.is_stalled:
            worker.is_stalled = False
            yield commands.WakeWorker(worker.name)
