"""One run: its workers, one after another, in a world of their own."""

import pickle
import signal
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from indoubt.contract.model import seconds
from indoubt.history.events import AnyEvent, RunEnd, WorkerExit, WorkerKill, WorkerStart
from indoubt.history.schedule import Schedule
from indoubt.runner.clock import RunClock
from indoubt.runner.dialer import Dialer
from indoubt.runner.lane import Chore, Lane
from indoubt.runner.limits import MAX_EVENTS, Limits
from indoubt.runner.notes import Notes
from indoubt.runner.output import ClaimReader, Stream
from indoubt.runner.patience import Patience
from indoubt.runner.processes import Process, Processes
from indoubt.runner.savepoint import Savepoint
from indoubt.runner.stage import Memory, Stage
from indoubt.runner.stillness import is_asleep
from indoubt.runner.trigger import Job
from indoubt.world.call import Lessons, Sighting
from indoubt.world.gate import Gate
from indoubt.world.injector import Injector
from indoubt.world.journal import Journal
from indoubt.world.model.stand_in import ModelStandIn
from indoubt.world.reactor import Reactor
from indoubt.world.wire import Wire

RESTART_PAUSE_SECONDS = 1.0

_DIAL_SECONDS = 0.003
_WIND_DOWN_SECONDS = 5.0


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    lessons: Lessons = field(default_factory=Lessons)
    forks: bool = False
    jumps: bool = False
    shift_seconds: float = 0.0
    resume: Savepoint | None = None
    saves: bool = False


@dataclass
class Outcome:
    events: list[AnyEvent]
    cpu_seconds: float
    savepoints: list[Savepoint]
    # The rest may hold secrets. It is for learning from clean runs, and stays in memory.
    output: str
    sightings: list[Sighting]
    tool_results: dict[str, set[str]]
    relays: frozenset[str]
    guessed_reads: set[str]
    sources: set[str]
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
        self._wire = Wire(journal, self._injector, self._listen, self._kill)
        self._gate = Gate(contract, journal)
        self._notes = Notes(lane.link, self._clock, self._gate, contract.folder, on_chore)
        self._processes = Processes(lane, self._reactor, plan.forks, self._clock.forget_dead_sleepers)
        self._dialer = Dialer(self._processes)
        self._services = self._reactor, self._processes, self._dialer
        self._stage = Stage(
            lane, self._memory, self._wire, self._services, lambda port: self._notes.sites.pop(port, None)
        )
        self._claim_reader = ClaimReader(contract.claims)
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
        self._worker = Process(0, code=0)
        self._job: Job | None = None
        self._was_killed = self._has_claimed = False

    def perform(self) -> Outcome:
        with closing(self._reactor), ExitStack() as cleanup:
            cleanup.callback(self._processes.kill_all)
            self._reactor.watch(self._lane.link.fileno(), self._notes.drain)
            self._stage.open(cleanup, self._gate)
            last = self._contract.agent.restarts + 1
            for number in range(self._plan.resume.workers + 1 if self._plan.resume else 1, last + 1):
                if end := self._run_worker(number):
                    break
                if self._plan.saves and number < last:
                    self._save(number)
            else:
                end = RunEnd("no_restarts_left")
            self._stage.end_run()
            self._processes.stop_all()
            self._notes.drain()
        self._journal.record(end, "runner")
        memory = self._memory
        return Outcome(
            events=self._journal.events,
            cpu_seconds=self._processes.cpu_seconds,
            savepoints=self._savepoints,
            output=((self._stderr.tail or self._stdout.tail) + self._stage.log.tail).decode(errors="replace"),
            sightings=[sighting for desk in memory.desks.values() for sighting in desk.sightings],
            tool_results=dict(memory.model.script.results_seen) if memory.model.script else {},
            relays=frozenset(name for tools in self._stage.tools.values() for name in tools.relays),
            guessed_reads={read for service in memory.services.values() for read in service.guessed_reads},
            sources=self._notes.sources,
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
        if self._wire.has_late_writes() or self._notes.outside_writes or (files := self._lane.save_files()) is None:
            return
        events, memory = list(self._journal.events), pickle.dumps(self._memory)
        self._savepoints.append(Savepoint(workers, events, memory, files, self._clock.save(), self._deadline))

    def _run_worker(self, number: int) -> RunEnd | None:
        """Returns the end of the run, or None if the job is to be started again."""
        self._stdout, self._stderr = Stream(self._reactor, self._hear_claims), Stream(self._reactor)
        with closing(self._stdout), closing(self._stderr):
            self._start_worker(number)
            stop = self._supervise()
            job_is_over = self._job is not None and self._job.is_over(self._has_claimed) and not self._was_killed
            self._wind_down(job_is_over)
            self._stage.end_worker()
        if self._was_killed and not job_is_over:
            self._journal.record(WorkerKill(int(signal.SIGKILL)))
            return stop
        exit_ = self._journal.record(self._describe_exit(job_is_over))
        if self._injector.fault_at(exit_):
            self._injector.fire(exit_)
            return None
        return RunEnd("exit") if exit_.code == 0 or self._has_claimed else None

    def _start_worker(self, number: int) -> None:
        pause = RESTART_PAUSE_SECONDS if number > 1 and self._plan.jumps else 0.0
        self._clock.advance(pause)
        if self._deadline is not None:
            self._deadline += pause
        self._was_killed = self._has_claimed = False
        # Different for each worker, as in life, and the same for each replay.
        self._processes.hash_seed = str(zlib.crc32(f"{self._plan.schedule.seed} {number}".encode()) or 1)
        setup, output = self._lane.setup, (self._stdout, self._stderr)
        self._worker = self._processes.start(setup.program, [stream.writer for stream in output])
        self._journal.worker = f"worker-{number}"
        self._journal.record(WorkerStart(self._worker.pid, pause))
        trigger = self._contract.agent.trigger
        self._job = Job(setup, trigger, self._worker, output, self._services, self._hear_claims) if trigger else None

    def _supervise(self) -> RunEnd | None:
        while self._worker.code is None and not self._was_killed:
            if self._job is not None:
                self._job.advance()
                if self._job.is_over(self._has_claimed):
                    break
            if stop := self._wait() or self._find_reason_to_stop():
                self._kill()
                return stop
        return None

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
            self._job is None
            and self._notes.listening_port
            and self._lane.setup.draft
            and is_asleep(self._lane.keeper_pid)
        ):
            return RunEnd("limit", "the agent is a server, and needs a trigger")
        printed = max(self._stdout.size, self._stderr.size)
        problem = self._job and self._job.failure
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
            self._kill()
        self._processes.stop(self._worker)
        self._dialer.retry()
        while self._poll(0):
            pass
        self._wire.withheld.clear()
        self._stage.drop_connections()  # a tool may be waiting on one
        while self._wire.under_way and time.monotonic() < deadline:
            self._poll(0.002)
        if self._wire.under_way:
            self._wire.report_unserved("runner", "a real tool was still running when its worker ended")

    def _describe_exit(self, job_is_over: bool) -> WorkerExit:
        if self._job is not None and job_is_over:
            return WorkerExit(int((self._job.status or 200) >= 300), answer=self._job.status)
        # A server that exits has not finished a job, whatever its code.
        code = self._worker.code or int(self._job is not None)
        return WorkerExit(code, self._stderr.exception_type() if code else None, self._worker.leftovers)

    def _listen(self) -> bool:
        self._stdout.drain()
        self._notes.drain()
        return not self._was_killed

    def _kill(self) -> None:
        self._was_killed = True
        self._wire.withheld.clear()
        self._worker.kill()

    def _hear_claims(self, lines: bytes) -> None:
        if len(self._journal.events) <= MAX_EVENTS:
            for claim in self._claim_reader.read(lines):
                self._journal.record(claim)
                self._has_claimed = True
