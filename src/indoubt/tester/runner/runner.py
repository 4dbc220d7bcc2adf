"""One run: the I/O loop that joins a sandbox and the boundaries to the engine, and carries out what the engine asks."""

import os
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from indoubt.history.events import Blocked, RunEnd, Unserved, WorkerExit
from indoubt.tester.boundaries.base import Accepted, Boundary, Caller, RunContext
from indoubt.tester.boundaries.data.boundary import DataBoundary
from indoubt.tester.boundaries.data.servers import Servers
from indoubt.tester.boundaries.files.boundary import FilesBoundary
from indoubt.tester.boundaries.learning import Observations
from indoubt.tester.boundaries.workflow.boundary import WorkflowBoundary
from indoubt.tester.contract.model import seconds
from indoubt.tester.engine import commands, inputs
from indoubt.tester.engine.calls import Call
from indoubt.tester.engine.engine import Engine
from indoubt.tester.engine.journal import Journal
from indoubt.tester.errors import CannotStartError
from indoubt.tester.faults import CATALOG
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.net.tls import Authority
from indoubt.tester.runner.backoff import BACKOFF_SECONDS, age_files
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.derivation import Derivation, can_be_derived
from indoubt.tester.runner.file_calls import FileCalls
from indoubt.tester.runner.guard_reports import GuardReports
from indoubt.tester.runner.http_front import HttpFront
from indoubt.tester.runner.idle_handler import IdleHandler
from indoubt.tester.runner.launcher import Launcher
from indoubt.tester.runner.life_player import Stage
from indoubt.tester.runner.life_recorder import LifeRecorder
from indoubt.tester.runner.limits import MAX_EVENTS, Limits
from indoubt.tester.runner.lives import Life
from indoubt.tester.runner.native_clock import NativeClock
from indoubt.tester.runner.notes import Notes
from indoubt.tester.runner.output import ClaimReader
from indoubt.tester.runner.plan import Plan, RunOutcome, Seed, restart_rules
from indoubt.tester.runner.preloading import Preloading
from indoubt.tester.runner.queue_worker import QueueWorker
from indoubt.tester.runner.savepoint import Savepoint
from indoubt.tester.runner.setup import HAND_OVER_ENDPOINT, Setup
from indoubt.tester.runner.switchboard import Switchboard
from indoubt.tester.runner.worker import WorkerProcess
from indoubt.tester.runner.worker_processes import WorkerProcesses
from indoubt.tester.runner.world_state import WorldState, digest_state
from indoubt.tester.runner.wrapped_python import WrappedPythons
from indoubt.tester.sandbox.idleness import is_asleep
from indoubt.tester.sandbox.sandbox import Sandbox

MAX_SEEDED_BYTES = 256 * 2**20

_DIAL_SECONDS = 0.003
_WIND_DOWN_SECONDS = 5.0


class Host(Protocol):
    """What a run shares with the others of its check."""

    setup: Setup
    authority: Authority | None
    servers: Servers
    seed: Seed | None
    preloading: Preloading

    def note_sleep(self, sandbox: Sandbox, is_asleep: bool) -> None: ...


class Runner:
    """It decides nothing about faults: what happens goes to the engine, and what the engine asks is done."""

    def __init__(self, host: Host, sandbox: Sandbox, plan: Plan) -> None:
        setup, resume, contract = host.setup, plan.resume, host.setup.contract
        if resume and resume.workdir != sandbox.workspace.workdir:
            resume = None
        seed, hidden = host.seed, [*contract.agent.hide, *plan.hidden]
        sandbox.workspace.reset(resume.files if resume else None, hidden, seed.files if seed else ())
        self._host, self._setup, self._contract, self._sandbox, self._plan = host, setup, contract, sandbox, plan
        self._run_id = plan.run_id or f"run_{os.urandom(6).hex()}"
        self._clock = RunClock(sandbox.clock_offset, plan.shift_seconds)
        if resume:
            self._clock.restore(resume.clock)
        elif plan.lives is not None and plan.lives.epoch is not None:
            self._clock.restore((plan.lives.epoch, 0.0, 0.0))
        self._deadline = resume.deadline if resume else seconds(contract.agent.deadline)
        self._savepoints = [resume] if resume else []
        self._world: WorldState = pickle.loads(start.world) if (start := resume or seed) else {}
        self._journal = Journal(self._clock.now, resume.events if resume else ())
        self._engine = Engine(
            plan.schedule, restart_rules(setup, plan), self._journal, finds_concurrency=plan.finds_concurrency
        )
        self._observations = observations = Observations()
        self._reactor = Reactor()
        self._launcher = Launcher(setup, plan, self._run_id, sandbox, self._reactor, self._clock.forget_dead_sleepers)
        self._notes = Notes(sandbox, self._clock, observations, host.preloading, self._report_unserved)
        self._guards = GuardReports(contract, sandbox, self._journal, observations, self._report_unserved)
        self._switchboard = Switchboard(self._dispatch, self._catch_up)
        self._claim_reader = ClaimReader(contract)
        self._limits = Limits(self._clock, has_deadline=self._deadline is not None, usual_calls=plan.usual_calls)
        self._boundaries: list[Boundary] = []
        self._queue = QueueWorker(contract, self._boundaries, self._clock, self._journal)
        self._workers = WorkerProcesses(
            setup,
            self._engine.workers,
            self._launcher,
            self._reactor,
            on_lines=self._take_claims,
            dispatch=self._dispatch,
        )
        self._native = NativeClock(sandbox, self._clock, self._skips_native_waits)
        self._derivation: Derivation | None = None
        self._life_to_play: Life | None = None
        self._is_derived = resume is not None and resume.is_derived
        self._front = HttpFront(self._notes, self._find_recorder, self._workers.read_output)
        self._needs_worker = True
        self._has_lost_machine = False
        self._end: RunEnd | None = None

    def perform(self) -> RunOutcome:
        if watcher := self._setup.options.watcher:
            self._journal.on_event = watcher.show_event
            watcher.begin_run(self._plan.schedule, self._journal.events)
        with closing(self._reactor), ExitStack() as cleanup:
            self._open_boundaries(cleanup)
            self._watch_sandbox(cleanup)
            self._open_shortcuts()
            cleanup.callback(self._close_processes)
            while self._end is None:
                self._step()
            self._dispatch(inputs.Finishing())
            for boundary in self._boundaries:
                boundary.end_run()
            self._launcher.processes.stop_all()
            self._notes.drain()
            self._guards.drain()
            self._workflow.copy_ledger_tables()
            seed = self._keep_as_seed() if self._plan.is_seeding else None
            self._observations.concurrent_routes = self._engine.concurrent_routes
            self._observations.has_read_stdin = self._launcher.has_read_stdin()
            if not self._plan.schedule.faults:
                self._observations.changed_files = self._sandbox.workspace.changed_project_files()
        self._journal.record(self._end, "runner")
        log = self._launcher.log.tail if self._launcher.log else b""
        last = self._workers.current
        output = (last.stdout.tail + last.stderr.tail + log).decode(errors="replace")
        cpu_seconds = self._launcher.processes.cpu_seconds
        ended = RunOutcome(
            self._journal.events,
            cpu_seconds,
            self._savepoints,
            self._run_id,
            output,
            self._observations,
            seed,
            self._is_derived,
        )
        vars(self).clear()  # its parts all refer back to it, and would keep their payloads until a full collection
        return ended

    def _open_boundaries(self, cleanup: ExitStack) -> None:
        sandbox, reactor, authority = self._sandbox, self._reactor, self._host.authority
        context = RunContext(
            contract=self._contract,
            run_id=self._run_id,
            seed=self._plan.schedule.seed,
            keeps_payloads=self._setup.options.keep_payloads,
            calibration=self._plan.calibration,
            observations=self._observations,
            substitutes=self._setup.substitutes,
            journal=self._journal,
            reactor=reactor,
            workspace=sandbox.workspace,
            helpers=self._launcher,
            cleanup=cleanup,
            tls=authority.context if authority else None,
            unix_time=self._clock.unix_time,
            site_of=self._notes.take_site,
            submit=self._submit,
            report_unserved=self._report_unserved,
            report_damage=partial(self._dispatch, inputs.StateDamaged()),
            answering_calls=sandbox.answering_calls,
            clock=self._clock,
            servers=self._host.servers,
            rows=lambda: self._data,
            is_seeding=self._plan.is_seeding,
        )
        for kind, needs in self._setup.needs.items():
            if needs.endpoints or needs.is_always_served:
                boundary = kind(context, self._world.setdefault(kind.TABLE, kind.new_state()))
                self._boundaries.append(boundary)
                if isinstance(boundary, WorkflowBoundary):
                    self._workflow = boundary
                if isinstance(boundary, FilesBoundary):
                    self._files = boundary
                if isinstance(boundary, DataBoundary):
                    self._data = boundary
                for endpoint in needs.endpoints:
                    self._front.add(boundary, endpoint.name)
                    accept = partial(self._accept, boundary, endpoint.name)
                    self._switchboard.listen(reactor, sandbox.listeners[endpoint.name], accept)

    def _watch_sandbox(self, cleanup: ExitStack) -> None:
        sandbox, reactor = self._sandbox, self._reactor
        if HAND_OVER_ENDPOINT in sandbox.listeners:
            wrapped = WrappedPythons(
                sandbox,
                reactor,
                self._launcher.processes,
                self._host.preloading,
                forks=self._plan.forks,
                worker_of=lambda accepted: self._workers.behind_connection(accepted).process,
            )
            self._switchboard.listen(reactor, sandbox.listeners[HAND_OVER_ENDPOINT], wrapped.accept)
        reactor.watch(sandbox.notes.fileno(), self._notes.drain)
        reactor.watch(sandbox.resolver.fileno(), sandbox.answer_name)
        if sandbox.supervisor is not None:
            reactor.watch(sandbox.supervisor.listener, partial(self._serve_trap, sandbox.supervisor.serve))
        self._files.can_lose_machine = any(
            CATALOG[each.kind].also == "loses_unsynced" for each in self._plan.schedule.faults
        )
        self._file_calls = FileCalls(
            self._files, self._engine, self._workers, self._launcher.processes, self._switchboard, self._read_stores
        )
        sandbox.on_file_call = self._file_calls.take
        sandbox.on_clock_call = self._native.take
        for name in ("on_file_call", "on_clock_call"):
            cleanup.callback(setattr, sandbox, name, None)

    def _open_shortcuts(self) -> None:
        sandbox, reactor = self._sandbox, self._reactor
        if self._plan.lives is not None and can_be_derived(self._plan):
            self._derivation = Derivation(
                self._plan,
                self._plan.lives,
                sandbox.workspace,
                engine=self._engine,
                journal=self._journal,
                clock=self._clock,
                is_jobs_file=self._files.is_jobs_file,
                real_offset=lambda: self._native.offset,
            )
        # A reply that an allowed host owes would look like idleness.
        proves = not self._setup.options.cold and not self._contract.network.allow
        self._idle = IdleHandler(
            reactor,
            self._clock,
            self._native,
            self._engine,
            sandbox.init_pid,
            jumps=self._plan.jumps and proves,
            proves=proves,
            held_threads=self._files.held_threads,
            boundaries=self._boundaries,
            least_jump=self._queue.least_jump,
            dispatch=self._dispatch,
            on_sleep=partial(self._host.note_sleep, sandbox),
        )

    def _skips_native_waits(self) -> bool:
        """A Python behind a wrapper has a clock of its own."""
        is_possible = self._plan.jumps and self._setup.has_native_clock and self._sandbox.supervisor is not None
        return is_possible and not self._observations.has_handshake and not self._queue.is_idle

    def _close_processes(self) -> None:
        self._launcher.close()
        for worker in self._workers.by_name.values():
            worker.close_output()

    def _step(self) -> None:
        if self._needs_worker:
            self._needs_worker = False
            if self._plan.saves and self._workers.by_name:
                self._save()
            self._dispatch(inputs.ReadyToStart())
            return
        if self._derivation is not None and self._life_to_play is not None:
            self._play(self._derivation, self._life_to_play)
            return
        self._file_calls.submit_held()
        worker = self._workers.current
        if self._engine.awaits_rest:
            self._idle.wait_for_rest()
            is_paused = self._engine.workers.by_name[worker.name].state == "paused"
            if is_paused or (self._engine.awaits_rest and worker.process.code is None):
                self._dispatch(inputs.AtRest())
                return
        if worker.process.code is not None or self._engine.workers.is_current_killed or self._has_finished_job():
            self._end_worker(worker)
            return
        if worker.trigger is not None:
            worker.trigger.advance()
        end = self._wait()
        self._guards.drain()
        if worker is self._workers.current and (end := end or self._find_reason_to_stop(worker)):
            self._dispatch(inputs.StopRequested(worker.name, end))

    def _play(self, derivation: Derivation, life: Life) -> None:
        self._is_derived, worker = True, self._workers.current
        stage = Stage(
            self._dispatch,
            self._front.serve,
            partial(self._switchboard.submit, worker.name, self._files, None),
            lambda: self._find_reason_to_stop(worker) is not None,
        )
        exit_ = self._queue.describe_exit(derivation.play(stage, life), worker, was_idle=False)
        self._life_to_play = None
        self._dispatch(inputs.WorkerGone(worker.name))
        self._clear_up()
        self._dispatch(inputs.WorkerEnded(worker.name, exit_, has_finished_job=False))

    def _find_recorder(self) -> LifeRecorder | None:
        return None if self._derivation is None else self._derivation.recorder

    def _dispatch(self, given: inputs.Input) -> None:
        if (recorder := self._find_recorder()) is not None and (action := recorder.describe(given)) is not None:
            with recorder.step(action):
                self._obey(self._engine.handle(given))
        else:
            self._obey(self._engine.handle(given))

    def _obey(self, ordered: list[commands.Command]) -> None:
        for command in ordered:
            if self._derivation is not None:
                self._derivation.hearing.note_command(command)
            match command:
                case commands.Perform(call):
                    self._switchboard.perform(call)
                case commands.Deliver(call):
                    self._switchboard.deliver(call)
                case commands.Render():
                    self._switchboard.render(command)
                case commands.NeedWorker():
                    self._needs_worker = True
                case commands.StartWorker():
                    self._start_worker(command)
                case commands.KillWorker(name, loses_unsynced):
                    self._workers.by_name[name].process.kill()
                    self._has_lost_machine |= loses_unsynced
                case commands.SendSigterm(name):
                    self._workers.by_name[name].process.send_sigterm()
                case commands.PauseWorker(name):
                    self._workers.by_name[name].process.send_signal(signal.SIGSTOP)
                case commands.WakeWorker(name):
                    self._workers.by_name[name].process.send_signal(signal.SIGCONT)
                case commands.SetTimer(name, delay):
                    self._clock.set_timer(name, delay)
                case commands.RevokeJob(job):
                    self._workflow.revoke(job)
                case commands.DamageState(kind):
                    self._workflow.damage(kind)
                case commands.EndRun(end):
                    self._end = end

    def _accept(self, boundary: Boundary, endpoint: str, accepted: Accepted) -> None:
        worker = self._workers.behind_connection(accepted)
        self._reactor.owner = worker.name
        if (pipe := self._front.accept(boundary, endpoint, accepted)) is not None:
            worker.connections.add(pipe)

    def _submit(self, boundary: Boundary, service: str, caller: Caller, open_call: Callable[[], Call]) -> None:
        worker = self._workers.behind_request()
        self._catch_up()
        if worker is self._workers.current and self._engine.workers.is_current_killed:
            caller.disconnect()
            return
        if self._plan.finds_concurrency and not self._observations.handles_sigterm:
            self._observations.handles_sigterm = worker.process.find_sigterm_handler() is not None
        if self._engine.has_timers:
            self._dispatch(inputs.TimePassed())
        with boundary.serving(service, caller):
            self._switchboard.submit(worker.name, boundary, caller, open_call())

    def _serve_trap(self, serve: Callable[[], None]) -> bool:
        serve()
        is_routine = not (self._files.arrived or self._sandbox.attempts)
        self._file_calls.submit_held()
        return is_routine

    def _catch_up(self) -> None:
        """What the worker said or saved before a call goes on record before the call does."""
        if self._life_to_play is not None:
            return
        self._read_stores()
        self._workers.read_output()
        self._notes.drain()
        self._guards.drain()
        if not self._engine.workers.is_current_killed and (call := self._workflow.find_state_file_write()):
            self._switchboard.submit(self._workers.current.name, self._workflow, None, call)

    def _read_stores(self) -> None:
        self._workflow.copy_ledger()
        self._data.read_sqlite_commits(self._files.is_locked)

    def _report_unserved(self, actor: str, problem: str) -> None:
        self._dispatch(inputs.CannotServe(actor, problem))

    def _take_claims(self, worker: str, lines: bytes) -> None:
        if len(self._journal.events) <= MAX_EVENTS:
            for said in self._claim_reader.read(lines):
                self._read_stores()
                self._dispatch(inputs.WorkerSaid(worker, said))

    def _start_worker(self, order: commands.StartWorker) -> None:
        self._native.stamp_files()
        if self._derivation is not None and order.backs_off:
            self._derivation.write_files()
        if order.backs_off and (self._setup.has_clock or age_files(self._sandbox.workspace)):
            order = replace(order, pause=order.pause + BACKOFF_SECONDS)
        if order.copy_of is None and self._workers.by_name:
            order = replace(order, pause=max(order.pause, self._queue.find_redelivery() or 0.0))
        self._clock.advance(order.pause)
        if self._deadline is not None:  # a second copy has a deadline of its own
            self._deadline += order.pause + ((seconds(self._contract.agent.deadline) or 0) if order.copy_of else 0)
        if self._derivation is None:
            self._workers.start(order)
        elif life := self._derivation.choose_life(order):
            self._life_to_play = life
            self._workers.start_played(order, life.pid)
        else:
            self._derivation.write_files()
            self._clock.release()
            self._workers.start(order)
            self._derivation.begin_recording(self._workers.current.process.pid)

    def _has_finished_job(self) -> bool:
        worker, engine = self._workers.current, self._engine
        if worker.trigger is None:
            is_waiting = worker.process.code is None and not (engine.workers.is_current_killed or engine.withheld)
            can_skip_time = self._observations.has_handshake and self._idle.jumps
            return is_waiting and not self._plan.is_seeding and self._queue.is_done(can_skip_time=can_skip_time)
        can_skip_time = self._setup.has_clock and self._idle.jumps
        return self._workers.has_finished_job(self._clock, self._journal, can_skip_time=can_skip_time)

    def _end_worker(self, worker: WorkerProcess) -> None:
        """See out what is still moving: a server's background task, a last request, a real tool that is running."""
        deadline, engine = time.monotonic() + _WIND_DOWN_SECONDS, self._engine
        while worker.trigger is not None and time.monotonic() < deadline and not engine.awaits_rest:
            if not self._poll(0.001) and self._is_asleep():
                break
        has_other, has_finished_job = engine.workers.other is not None, False
        if worker.process.code is None and not engine.workers.is_current_killed:  # a server, whose job was over
            if engine.awaits_rest or not self._has_finished_job():  # its background task has gone on
                return
            if has_other and worker.trigger is not None:
                self._dispatch(inputs.WorkerEnded(worker.name, worker.describe_exit(True), has_finished_job=True))
                return
            has_finished_job = True
            self._dispatch(inputs.StopRequested(worker.name))
        self._launcher.processes.stop(worker.process)
        self._clock.remove_timer(worker.name)
        self._launcher.dialer.retry()
        while self._poll(0):
            pass
        self._dispatch(inputs.WorkerGone(worker.name))
        worker.cut_connections()  # a tool may be waiting on one
        while any(call.worker == worker.name for call in engine.performing):
            if time.monotonic() > deadline:
                self._report_unserved("runner", "a real tool was still running when its worker ended")
            self._poll(0.002)
        if not has_other:
            self._clear_up()
        worker.cut_connections()
        self._catch_up()
        worker.close_output()
        has_finished_job = has_finished_job or self._has_finished_job()
        exit_ = worker.describe_exit(has_finished_job)
        if worker.trigger is None:
            exit_ = self._queue.describe_exit(exit_, worker, was_idle=has_finished_job)
        if self._derivation is not None:
            self._native.stamp_files()
            self._derivation.end_recording(exit_)
        self._dispatch(inputs.WorkerEnded(worker.name, exit_, has_finished_job))

    def _is_asleep(self) -> bool:
        if not is_asleep(self._sandbox.init_pid, self._files.held_threads):
            return False
        return not any(boundary.owes_reply() for boundary in self._boundaries) and not self._reactor.poll(0)

    def _clear_up(self) -> None:
        """No worker is left."""
        if self._has_lost_machine:
            self._files.lose_unsynced()
            self._data.note_lost_machine()
        self._has_lost_machine = False
        for boundary in self._boundaries:
            boundary.end_worker()
        self._switchboard.drop_waiting_connections()

    def _wait(self) -> RunEnd | None:
        if self._launcher.dialer.pending:
            self._poll(_DIAL_SECONDS)
            if not self._engine.workers.is_other_ready:
                return None
        is_endless = self._idle.wait(self._deadline)
        return RunEnd("endless_wait") if is_endless and not self._launcher.dialer.pending else None

    def _poll(self, seconds: float) -> bool:
        was_busy = self._reactor.poll(seconds)
        if self._launcher.dialer.pending and not was_busy:
            self._launcher.dialer.retry()
        return self._clock.wake_due() or was_busy

    def _find_reason_to_stop(self, worker: WorkerProcess) -> RunEnd | None:
        if self._deadline is not None and self._clock.now() > self._deadline + 1e-5 and not self._queue.is_idle:
            return RunEnd("deadline")
        may_be_server = self._plan.stops_idle_server and worker.trigger is None and self._guards.has_seen_listening
        if may_be_server and not self._reactor.poll(0.05) and self._is_asleep():
            return RunEnd("limit", "the agent is a server, and needs a trigger")
        for boundary in self._boundaries:
            if problem := boundary.find_problem():
                return RunEnd("limit", problem)
        if problem := self._limits.find_breach(worker, self._engine, self._journal.events):
            return RunEnd("limit", problem)
        return self._limits.find_storm(self._journal.events, self._engine.injector.has_fired)

    def _keep_as_seed(self) -> Seed | None:
        events = self._journal.events
        has_succeeded = any(isinstance(event, WorkerExit) and event.code == 0 for event in events)
        if not has_succeeded or any(isinstance(event, Unserved | Blocked) for event in events):
            return None
        if (files := self._sandbox.workspace.save_project(MAX_SEEDED_BYTES)) is None:
            raise CannotStartError(f"its seed made a link, or over {MAX_SEEDED_BYTES // 2**20} MiB of files")
        return Seed(pickle.dumps({each.TABLE: each.keep_as_seed() for each in self._boundaries}), files)

    def _save(self) -> None:
        workers = self._engine.workers.by_name.values()
        if self._engine.has_faults_in_progress() or any(worker.state != "ended" for worker in workers):
            return
        if self._derivation is not None:
            self._derivation.write_files()
        if (files := self._sandbox.workspace.save()) is None:
            return
        if not all(boundary.prepare_savepoint() for boundary in self._boundaries):
            return
        calibration, waited = self._plan.calibration, self._clock.skipped
        progress, has_storage = (len(workers), self._engine.workers.step), self._setup.has_storage
        state = digest_state(self._contract, calibration, self._world, files, progress, waited, has_storage=has_storage)
        events, world = list(self._journal.events), pickle.dumps(self._world)
        workdir = self._sandbox.workspace.workdir
        self._savepoints.append(
            Savepoint(workdir, events, world, files, self._clock.save(), self._deadline, state, self._is_derived)
        )
