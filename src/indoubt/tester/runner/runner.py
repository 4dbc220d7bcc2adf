"""One run: its workers, one after another, in a world of their own."""

import os
import pickle
import signal
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from indoubt.history.events import (
    AnyEvent,
    Claim,
    RunEnd,
    WorkerKill,
    WorkerPause,
    WorkerResume,
    WorkerStart,
    WorkerWake,
)
from indoubt.history.schedule import Schedule
from indoubt.tester.boundaries.model.stand_in import ModelStandIn
from indoubt.tester.boundaries.workflow.framework_events import WorkflowEvents
from indoubt.tester.contract.model import seconds
from indoubt.tester.engine.calls import Lessons, Sighting
from indoubt.tester.engine.engine import Wire
from indoubt.tester.engine.injector import Injector
from indoubt.tester.engine.journal import Journal
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.dialer import Dialer
from indoubt.tester.runner.durables import Durables
from indoubt.tester.runner.idle_handler import Patience
from indoubt.tester.runner.limits import IDLE_SERVER, MAX_EVENTS, MAX_IDLE_SERVER_SECONDS, Limits
from indoubt.tester.runner.notes import Notes
from indoubt.tester.runner.output import ClaimReader, Stream
from indoubt.tester.runner.processes import Processes
from indoubt.tester.runner.savepoint import Savepoint, digest_state
from indoubt.tester.runner.stage import Stage
from indoubt.tester.runner.trigger import Job
from indoubt.tester.runner.worker import Worker
from indoubt.tester.runner.world_state import Memory
from indoubt.tester.sandbox.idleness import is_asleep
from indoubt.tester.sandbox.network_guard import Gate
from indoubt.tester.sandbox.sandbox import Chore, Lane

_DIAL_SECONDS = 0.003
_WIND_DOWN_SECONDS = 5.0


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    lessons: Lessons = field(default_factory=Lessons)
    forks: bool = False
    jumps: bool = False
    shift_seconds: float = 0.0
    restart_seconds: float = 1.0  # on the virtual clock
    resume: Savepoint | None = None
    saves: bool = False
    run_id: str | None = None  # a new one by default


@dataclass
class Outcome:
    events: list[AnyEvent]
    cpu_seconds: float
    savepoints: list[Savepoint]
    run_id: str
    # The rest may hold secrets. It is for learning from clean runs, and stays in memory.
    output: str
    sightings: list[Sighting]
    tool_results: dict[str, set[str]]
    tool_schemas: dict[str, Any]
    relays: frozenset[str]
    guessed_reads: set[str]
    sources: set[str]
    functions: set[str]
    outside_writes: set[str]
    listening_port: int | None
    model_host: str | None


class Run:
    def __init__(
        self, lane: Lane, plan: Plan, on_chore: Callable[[Chore], None], on_sleep: Callable[[bool], None]
    ) -> None:
        resume, contract = plan.resume, lane.setup.contract
        lane.prepare(resume.files if resume else None)
        self._lane, self._plan, self._contract = lane, plan, contract
        self._reactor = Reactor()
        self._clock = RunClock(lane.clock_offset, lane.link, plan.shift_seconds)
        self._deadline = resume.deadline if resume else seconds(contract.agent.deadline)
        self._savepoints = [resume] if resume else []
        self._memory = self._resume_memory(resume) if resume else self._new_memory()
        self._journal = journal = self._memory.journal
        self._injector = Injector(plan.schedule, journal)
        self._injector.catch_up(journal.events)
        self._wire = Wire(journal, self._injector, self)
        self._workflow_events = WorkflowEvents(journal, self._injector, self._wire, self)
        self._run_id = plan.run_id or f"run_{os.urandom(6).hex()}"
        self._durables = Durables(lane, journal, self._run_id)
        self._gate = Gate(contract, journal)
        self._notes = Notes(lane.link, self._clock, self._gate, contract.folder, on_chore)
        self._processes = Processes(lane, self._reactor, plan.forks, self._clock.forget_dead_sleepers)
        self._dialer = Dialer(self._processes)
        self._services = self._reactor, self._processes, self._dialer
        self._stage = Stage(
            lane,
            self._memory,
            self._wire,
            self._services,
            lambda port: self._notes.sites.pop(port, None),
            self._workflow_events,
        )
        self._claim_reader = ClaimReader(contract)
        self._limits = Limits(has_deadline=self._deadline is not None)
        # A reply that an allowed host owes would look like stillness.
        proves = not lane.setup.cold and not contract.network.allow
        self._patience = Patience(
            self._reactor,
            self._clock,
            self._wire,
            lane.keeper_pid,
            jumps=plan.jumps and proves,
            proves=proves,
            on_sleep=on_sleep,
        )
        self._worker: Worker
        self._started = resume.workers if resume else 0
        self._claimed_jobs: set[str | None] = set()

    def perform(self) -> Outcome:
        with closing(self._reactor), ExitStack() as cleanup:
            self._durables.open(cleanup)
            cleanup.callback(self._processes.kill_all)
            self._processes.variables = {"INDOUBT_RUN_ID": self._run_id, "INDOUBT_SEED": self._plan.schedule.seed}
            self._reactor.watch(self._lane.link.fileno(), self._notes.drain)
            self._stage.open(cleanup, self._gate)
            end = self._run_workers()
            self._stage.end_run()
            self._processes.stop_all()
            self._notes.drain()
            self._durables.finish()
        self._journal.record(end, "runner")
        memory = self._memory
        return Outcome(
            events=self._journal.events,
            cpu_seconds=self._processes.cpu_seconds,
            savepoints=self._savepoints,
            run_id=self._run_id,
            tool_schemas=memory.model.tool_schemas,
            output=((self._worker.stderr.tail or self._worker.stdout.tail) + self._stage.log.tail).decode(
                errors="replace"
            ),
            sightings=[sighting for desk in memory.desks.values() for sighting in desk.sightings],
            tool_results=dict(memory.model.script.results_seen) if memory.model.script else {},
            relays=frozenset(name for tools in self._stage.tools.values() for name in tools.relays),
            guessed_reads={read for service in memory.services.values() for read in service.guessed_reads},
            sources=self._notes.sources,
            functions=self._notes.functions,
            outside_writes=self._notes.outside_writes,
            listening_port=self._notes.listening_port,
            model_host=memory.model_host,
        )

    def _new_memory(self) -> Memory:
        journal, plan = Journal(self._clock.now), self._plan
        model = ModelStandIn(self._contract.model, plan.schedule.seed, plan.lessons, journal, self._lane.setup.draft)
        return Memory(journal, plan.lessons, model, {}, {})

    def _resume_memory(self, savepoint: Savepoint) -> Memory:
        self._clock.restore(savepoint.clock)
        memory: Memory = pickle.loads(savepoint.stand_ins)
        memory.journal.events, memory.journal.now = list(savepoint.events), self._clock.now
        return memory

    def _save(self, workers: int) -> None:
        if (
            self._wire.has_faults_in_progress()
            or self._notes.outside_writes
            or (files := self._lane.workspace.save()) is None
        ):
            return
        events, memory = list(self._journal.events), pickle.dumps(self._memory)
        state = digest_state(self._contract, self._memory, files, workers, self._clock.skipped)
        self._savepoints.append(Savepoint(workers, events, memory, files, self._clock.save(), self._deadline, state))

    def _run_workers(self) -> RunEnd:
        while self._started <= self._contract.agent.restarts:
            if end := self._run_worker():
                return end
            if self._plan.saves and self._started <= self._contract.agent.restarts:
                self._save(self._started)
        return RunEnd("no_restarts_left")

    def _run_worker(self) -> RunEnd | None:
        """Returns the end of the run, or None if the job is to be started again."""
        stdout, stderr = Stream(self._reactor, self._hear_claims), Stream(self._reactor)
        with closing(stdout), closing(stderr):
            worker = self._start_worker(stdout, stderr)
            stop = self._supervise(worker)
            job_is_over = worker.job is not None and worker.job.is_over(worker.has_claimed) and not worker.was_killed
            self._wind_down(job_is_over)
            self._stage.end_worker()
            self.listen()
        if worker.was_killed and not job_is_over:
            self._journal.record(WorkerKill(int(signal.SIGKILL)))
            return stop
        exit_ = self._journal.record(worker.describe_exit(job_is_over))
        if self._injector.fault_at(exit_):
            self._injector.fire(exit_)
            return None
        has_reported = worker.has_claimed and (
            None in self._claimed_jobs or self._claimed_jobs >= set(self._contract.jobs)
        )
        return RunEnd("exit") if exit_.code == 0 or has_reported else None

    def _start_worker(self, stdout: Stream, stderr: Stream) -> Worker:
        self._started += 1
        pause = self._prepare_resume() if self._started > 1 else 0.0
        self._clock.advance(pause)
        if self._deadline is not None:
            self._deadline += pause
        # Different for each worker, as in life, and the same for each replay.
        self._processes.hash_seed = str(zlib.crc32(f"{self._plan.schedule.seed} {self._started}".encode()) or 1)
        setup, trigger = self._lane.setup, self._contract.agent.trigger
        process = self._processes.start(setup.program, [stdout.writer, stderr.writer])
        job = Job(setup, trigger, process, (stdout, stderr), self._services, self._hear_claims) if trigger else None
        self._worker = Worker(process, stdout, stderr, job)
        self._wire.dies_at_next_commit = False
        self._journal.worker = f"worker-{self._started}"
        self._workflow_events.kills(self._journal.record(WorkerStart(process.pid, pause)))
        return self._worker

    def _prepare_resume(self) -> float:
        """Strike what the job stored, if the schedule says so. Returns how long the restart takes."""
        pause = self._plan.restart_seconds if self._plan.jumps else 0.0
        lifetimes = [seconds(effect.key_lifetime) or 0.0 for effect in self._contract.effects.values()]
        if self._contract.workflow is None and not any(lifetimes):
            return pause
        event = self._journal.record(WorkerResume(), "runner")
        fault = self._wire.fault_at(event)
        if fault is None or (fault.kind == "key_expiry" and self._lane.setup.cold):
            return pause
        self._injector.fire(event)
        if fault.kind == "key_expiry":
            return pause + max(lifetimes, default=0.0)
        self._durables.files.damage(fault.kind)
        self._workflow_events.damage = fault.kind
        return pause

    def _supervise(self, worker: Worker) -> RunEnd | None:
        while worker.process.code is None and not worker.was_killed:
            if worker.on_wake is not None:
                self._overlap(worker, worker.on_wake)
            if worker.job is not None:
                worker.job.advance()
                if worker.job.is_over(worker.has_claimed):
                    break
            stop = self._wait() or self._find_reason_to_stop()
            if self._clock.now() >= worker.dies_at:
                self.kill()
            elif stop is not None:
                self.kill()
                return stop
        return None

    def _overlap(self, worker: Worker, on_wake: Callable[[], None]) -> None:
        """The worker is stopped where it stands. Its replacement runs to the end, and then it goes on."""
        name, worker.on_wake = self._journal.worker, None
        self.listen()
        self._journal.record(WorkerPause())
        restorers = self._stage.set_connections_aside()
        self._run_workers()
        self._worker, self._journal.worker = worker, name
        self._journal.record(WorkerWake())
        for restore in restorers:
            restore()
        on_wake()
        self._processes.wake(worker.process)

    def _wait(self) -> RunEnd | None:
        if not self._dialer.pending:
            is_endless = self._patience.wait(self._deadline)
            return RunEnd("endless_wait") if is_endless and not self._dialer.pending else None
        self._poll(_DIAL_SECONDS)
        return None

    def _poll(self, seconds: float) -> bool:
        was_busy = self._reactor.poll(seconds)
        if self._dialer.pending and not was_busy:
            self._dialer.retry()
        return self._clock.wake_due() or was_busy

    def _find_reason_to_stop(self) -> RunEnd | None:
        if self._deadline is not None and self._clock.now() > self._deadline + 1e-5:
            return RunEnd("deadline")
        if name := self._stage.find_dead_server():
            return RunEnd("limit", f"the MCP server {name} exited by itself")
        if (
            self._worker.job is None
            and self._notes.listening_port
            and self._lane.setup.draft
            and is_asleep(self._lane.keeper_pid)
        ):
            return RunEnd("limit", "the agent is a server, and needs a trigger")
        idle_seconds = self._clock.now() - self._journal.events[-1].time
        if (
            self._worker.job
            and self._deadline is None
            and idle_seconds > MAX_IDLE_SERVER_SECONDS
            and not self._wire.withheld
        ):
            return RunEnd("limit", IDLE_SERVER)
        printed = max(self._worker.stdout.size, self._worker.stderr.size)
        problem = self._worker.job and self._worker.job.failure
        problem = problem or self._limits.find_breach(len(self._journal.events), printed, self._injector.has_fired)
        return RunEnd("limit", problem) if problem else None

    def _wind_down(self, job_is_over: bool) -> None:
        """See out what is still moving: a server's background task, a last request, a real tool that is running."""
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        while (
            job_is_over and time.monotonic() < deadline and (self._poll(0.001) or not is_asleep(self._lane.keeper_pid))
        ):
            pass
        if job_is_over:
            self.kill()
        self._processes.stop(self._worker.process)
        self._dialer.retry()
        while self._poll(0):
            pass
        self._wire.withheld.clear()
        self._stage.drop_connections()  # a tool may be waiting on one
        while self._wire.under_way and time.monotonic() < deadline:
            self._poll(0.002)
        if self._wire.under_way:
            self._wire.report_unserved("runner", "a real tool was still running when its worker ended")

    def listen(self) -> bool:
        self._durables.look()
        self._worker.stdout.drain()
        self._notes.drain()
        if not self._worker.was_killed and (write := self._durables.files.look()) and self._wire.fault_at(write):
            self._injector.fire(write)
            self.kill()
        return not self._worker.was_killed

    def kill(self) -> None:
        self._worker.was_killed = True
        self._wire.withheld.clear()
        self._worker.process.kill()

    def kill_in(self, seconds: float) -> None:
        self._worker.dies_at = self._clock.now() + seconds
        self._clock.set_timer(seconds)

    def pause(self, on_wake: Callable[[], None]) -> None:
        self._processes.pause(self._worker.process)
        self._worker.on_wake = on_wake

    def revoke(self, job: str | None) -> None:
        self._durables.revoke(job)

    def _hear_claims(self, lines: bytes) -> None:
        for said in self._claim_reader.read(lines) if len(self._journal.events) <= MAX_EVENTS else ():
            self._durables.look()
            self._journal.record(said)
            if isinstance(said, Claim):
                self._worker.has_claimed = True
                self._claimed_jobs.add(said.job)
