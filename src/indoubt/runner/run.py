"""One run: its workers, one after another, in a world of their own."""

import os
import pickle
import signal
import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from indoubt.contract.model import seconds
from indoubt.history.events import AnyEvent, Claim, RunEnd, WorkerExit, WorkerKill, WorkerStart
from indoubt.history.schedule import Schedule
from indoubt.runner.clock import RunClock
from indoubt.runner.lane import Chore, Lane
from indoubt.runner.notes import Notes
from indoubt.runner.output import MAX_OUTPUT_BYTES, ClaimReader, Stream
from indoubt.runner.patience import Patience
from indoubt.runner.program import CannotStartError
from indoubt.runner.savepoint import Savepoint
from indoubt.world.call import Lessons, Sighting
from indoubt.world.gate import Gate, forward
from indoubt.world.http import Connection, Request, Server
from indoubt.world.injector import Injector
from indoubt.world.journal import Journal
from indoubt.world.model.stand_in import ModelStandIn
from indoubt.world.reactor import Reactor
from indoubt.world.service import ServiceStandIn
from indoubt.world.wire import StandIn, Wire

MAX_EVENTS = 100_000
RESTART_PAUSE_SECONDS = 1.0
# Real seconds without an event, by whether a fault has fired: recovery may include a long backoff.
MAX_SILENCE_SECONDS = {False: 30.0, True: 120.0}
MAX_RUN_SECONDS = 600.0

_World = tuple[Journal, dict[str, ServiceStandIn], ModelStandIn]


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
    # The rest may hold secrets. It is for comparing clean runs, and stays in memory.
    output: str
    sightings: list[Sighting]
    tool_results: dict[str, set[str]]
    guessed_reads: set[str]
    sources: set[str]
    outside_writes: set[str]


class Run:
    def __init__(
        self, lane: Lane, plan: Plan, on_chore: Callable[[Chore], None], on_sleep: Callable[[bool], None]
    ) -> None:
        resume = plan.resume
        lane.prepare(resume.files if resume else None)
        self._lane, self._plan = lane, plan
        self._contract = contract = lane.setup.contract
        self._reactor = Reactor()
        self._clock = RunClock(lane.clock_offset, lane.link, plan.shift_seconds)
        self._deadline = resume.deadline if resume else seconds(contract.agent.deadline)
        self._savepoints = [resume] if resume else []
        self._journal, self._services, self._model = self._resume_world(resume) if resume else self._new_world()
        journal = self._journal
        self._injector = Injector(plan.schedule, journal)
        self._injector.catch_up(journal.events)
        self._wire = Wire(journal, self._injector, self._kill)
        self._gate = Gate(contract, journal)
        self._notes = Notes(lane.link, self._clock, self._gate, contract.folder, on_chore)
        self._claim_reader = ClaimReader(contract.claims)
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
        self._started = time.monotonic()
        self._last_event = (0, self._started)
        self._cpu_seconds = 0.0
        self._servers: list[Server] = []
        self._pid = 0
        self._was_killed = self._has_claimed = False
        self._ending: dict[str, Any] | None = None

    def perform(self) -> Outcome:
        with closing(self._reactor):
            self._listen()
            last = self._contract.agent.restarts + 1
            for number in range(self._plan.resume.workers + 1 if self._plan.resume else 1, last + 1):
                if end := self._run_worker(number):
                    break
                if self._plan.saves and number < last:
                    self._save(number)
            else:
                end = RunEnd("no_restarts_left")
        self._wire.land_all()
        self._journal.record(end, "runner")
        return Outcome(
            events=self._journal.events,
            cpu_seconds=self._cpu_seconds,
            savepoints=self._savepoints,
            output=(self._stderr.tail or self._stdout.tail).decode(errors="replace"),
            sightings=[sighting for service in self._services.values() for sighting in service.sightings],
            tool_results=dict(self._model.script.results_seen) if self._model.script else {},
            guessed_reads={read for service in self._services.values() for read in service.guessed_reads},
            sources=self._notes.sources,
            outside_writes=self._notes.outside_writes,
        )

    def _new_world(self) -> _World:
        journal, contract, lessons = Journal(self._clock.now), self._contract, self._plan.lessons
        services = {
            name: ServiceStandIn(name, contract, lessons, journal, keep_payloads=self._lane.setup.keep_payloads)
            for name in contract.services
        }
        return journal, services, ModelStandIn(contract.model, self._plan.schedule.seed, lessons, journal)

    def _resume_world(self, savepoint: Savepoint) -> _World:
        self._clock.restore(savepoint.clock)
        world: _World = pickle.loads(savepoint.stand_ins)
        world[0].events, world[0].now = list(savepoint.events), self._clock.now
        return world

    def _save(self, workers: int) -> None:
        if self._wire.has_late_writes() or self._notes.outside_writes or (files := self._lane.save_files()) is None:
            return
        world = pickle.dumps((self._journal, self._services, self._model))
        events = list(self._journal.events)
        self._savepoints.append(Savepoint(workers, events, world, files, self._clock.save(), self._deadline))

    def _listen(self) -> None:
        lane, reactor = self._lane, self._reactor
        stand_ins: list[tuple[str, StandIn]] = [*self._services.items(), ("model", self._model)]
        for (name, stand_in), listener in zip(stand_ins, [*lane.services.values(), lane.model], strict=True):
            serve = partial(self._serve, name, stand_in)
            self._servers.append(Server(reactor, listener, serve, partial(self._wire.report_unreadable, name)))
        self._servers.append(Server(reactor, lane.proxy, self._gate.refuse_proxied, lambda _: None))
        for target, listener in lane.forwards.items():
            reactor.watch(listener.fileno(), partial(forward, listener, target))
        if lane.resolver and lane.refusals:
            reactor.watch(lane.resolver.fileno(), partial(self._gate.refuse_name, lane.resolver))
            reactor.watch(lane.refusals.fileno(), partial(self._gate.note_refusal, lane.refusals))
        reactor.watch(lane.link.fileno(), self._notes.drain)
        reactor.watch(lane.channel.line.fileno(), self._hear_ending)

    def _serve(self, name: str, stand_in: StandIn, connection: Connection, request: Request) -> None:
        if self._was_killed:
            return
        # What the worker said before it sent the request goes on record before the request does.
        self._stdout.drain()
        self._notes.drain()
        self._wire.serve(name, stand_in, connection, request, self._notes.sites.pop(request.client_port, None))

    def _run_worker(self, number: int) -> RunEnd | None:
        """Returns the end of the run, or None if the job is to be started again."""
        self._stdout, self._stderr = Stream(self._reactor, self._hear_claims), Stream(self._reactor)
        try:
            self._start_worker(number)
            stop = self._supervise()
        finally:
            self._stdout.close()
            self._stderr.close()
            self._wire.withheld.clear()
            for server in self._servers:
                server.drop_all()
        self._clock.forget_sleepers()
        assert self._ending is not None
        self._cpu_seconds += self._ending["cpu_seconds"]
        if self._was_killed:
            self._journal.record(WorkerKill(int(signal.SIGKILL)))
            return stop
        code = self._ending["code"]
        error = self._stderr.exception_type() if code else None
        exit_ = self._journal.record(WorkerExit(code, error, self._ending["leftovers"]))
        if self._injector.fault_at(exit_):
            self._injector.fire(exit_)
            return None
        return RunEnd("exit") if code == 0 or self._has_claimed else None

    def _start_worker(self, number: int) -> None:
        pause = RESTART_PAUSE_SECONDS if number > 1 and self._plan.jumps else 0.0
        self._clock.advance(pause)
        if self._deadline is not None:
            self._deadline += pause
        self._was_killed = self._has_claimed = False
        self._ending = None
        program = self._lane.setup.program
        # Different for each worker, as in life, and the same for each replay.
        hash_seed = str(zlib.crc32(f"{self._plan.schedule.seed} {number}".encode()) or 1)
        order = {
            "command": program.command,
            "entry": program.entry if self._plan.forks else None,
            "environment": {"PYTHONHASHSEED": self._contract.agent.env.get("PYTHONHASHSEED", hash_seed)},
        }
        try:
            self._lane.tell(order, (self._stdout.writer, self._stderr.writer))
            self._pid = self._lane.hear()[0]["pid"]
        finally:
            os.close(self._stdout.writer)
            os.close(self._stderr.writer)
        self._journal.worker = f"worker-{number}"
        self._journal.record(WorkerStart(self._pid, pause))
        if self._lane.channel.has_message():
            self._hear_ending()

    def _supervise(self) -> RunEnd | None:
        stop = None
        while self._ending is None:
            if self._was_killed:
                self._reactor.poll(1.0)
            elif stop := (RunEnd("endless_wait") if self._patience.wait(self._deadline) else self._check_limits()):
                self._kill()
        # A request sent just before an exit still reaches its service.
        while self._reactor.poll(0):
            pass
        return stop

    def _check_limits(self) -> RunEnd | None:
        now, count = time.monotonic(), len(self._journal.events)
        if count != self._last_event[0]:
            self._last_event = (count, now)
        if self._deadline is not None and self._clock.now() > self._deadline + 1e-5:
            return RunEnd("deadline")
        if max(self._stdout.size, self._stderr.size) > MAX_OUTPUT_BYTES:
            return RunEnd("limit", f"the agent printed more than the limit of {MAX_OUTPUT_BYTES // 2**20} MiB")
        silence = MAX_SILENCE_SECONDS[self._injector.has_fired]
        if count > MAX_EVENTS:
            problem = f"went past the limit of {MAX_EVENTS:,} events"
        elif self._deadline is None and now - self._last_event[1] > silence:
            problem = f"hung: it made no request for {silence:g} s"
        elif self._deadline is None and now - self._started > MAX_RUN_SECONDS:
            problem = f"was still running after {MAX_RUN_SECONDS:g} s"
        else:
            return None
        return RunEnd(
            "limit", f'the agent {problem}. To say how long it may take, add under [agent]:\n  deadline = "5m"'
        )

    def _kill(self) -> None:
        self._was_killed = True
        self._wire.withheld.clear()
        if self._ending is None:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
            with suppress(ProcessLookupError):  # in case it has left its own group
                os.kill(self._pid, signal.SIGKILL)

    def _hear_claims(self, lines: bytes) -> None:
        if len(self._journal.events) <= MAX_EVENTS:
            claims: list[Claim] = self._claim_reader.read(lines)
            for claim in claims:
                self._journal.record(claim)
                self._has_claimed = True

    def _hear_ending(self) -> None:
        try:
            self._ending, _ = self._lane.hear()
        except CannotStartError:
            self._kill()
            raise
