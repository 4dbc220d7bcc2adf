"""The processes behind a run's workers: starting one, telling whose a call is, and telling when a server is done."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from indoubt.history.events import WorkerTrigger
from indoubt.tester.boundaries.base import Accepted
from indoubt.tester.engine import commands, inputs
from indoubt.tester.engine.journal import Journal
from indoubt.tester.engine.workers import Workers
from indoubt.tester.net.pipes import peer_pid
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.launcher import Launcher
from indoubt.tester.runner.output import Stream
from indoubt.tester.runner.setup import Setup
from indoubt.tester.runner.trigger import JobTrigger
from indoubt.tester.runner.worker import WorkerProcess
from indoubt.tester.sandbox.network_guard import sockets_of
from indoubt.tester.sandbox.processes import Process

# A server may drop a job that it has seen without a word. How long to wait, with the virtual clock and without.
_SILENCE_SECONDS = {True: 60.0, False: 2.0}


class WorkerProcesses:
    """Two copies of a command have a process each. Two of a server share one, and a call is then the current one's."""

    def __init__(
        self,
        setup: Setup,
        workers: Workers,
        launcher: Launcher,
        reactor: Reactor,
        *,
        on_lines: Callable[[str, bytes], None],
        dispatch: Callable[[inputs.Input], None],
    ) -> None:
        self.by_name: dict[str, WorkerProcess] = {}
        self._setup, self._workers, self._launcher, self._reactor = setup, workers, launcher, reactor
        self._on_lines, self._dispatch = on_lines, dispatch

    @property
    def current(self) -> WorkerProcess:
        return self.by_name[self._workers.current]

    def start(self, order: commands.StartWorker) -> None:
        name, on_lines = order.worker, partial(self._on_lines, order.worker)
        agent, watcher = self._setup.contract.agent, self._setup.options.watcher
        if order.copy_of is not None and agent.trigger is not None:
            worker = self.by_name[order.copy_of].deliver_again(name, on_lines)
        else:
            on_output = self._take_servers_lines if agent.trigger else on_lines
            output = Stream(self._reactor, watcher, name, on_output), Stream(self._reactor, watcher, name)
            process = self._launcher.start_worker(len(self._workers.by_name) + 1, order.step, *output)
            worker = WorkerProcess(name, process, *output, None)
            if agent.trigger is not None:
                worker.trigger = JobTrigger(agent, process, output, self._reactor, self._launcher, on_lines)
        if worker.trigger is not None:
            worker.trigger.on_sent = lambda: self._dispatch(inputs.WorkerSaid(name, WorkerTrigger()))
        self.by_name[name] = worker
        self._dispatch(inputs.WorkerStarted(name, worker.process.pid, order.pause))

    def start_played(self, order: commands.StartWorker, pid: int) -> None:
        """One that has no process, since a recorded life is played in its place."""
        output = Stream(self._reactor, None, order.worker)
        os.close(output.writer)
        output.close()
        self.by_name[order.worker] = WorkerProcess(order.worker, Process(pid, code=0), output, output, None)
        self._dispatch(inputs.WorkerStarted(order.worker, pid, order.pause))

    def read_output(self) -> None:
        self.current.stdout.drain()

    def is_waiting_copys(self, thread: int) -> bool:
        return self._workers.other is not None and self.behind_thread(thread) is not self.current

    def behind_thread(self, thread: int) -> WorkerProcess:
        return self._other_if(lambda other: _has_thread(other.process, thread))

    def behind_connection(self, accepted: Accepted) -> WorkerProcess:
        return self._other_if(lambda other: _has_connected(other.process, accepted))

    def behind_request(self) -> WorkerProcess:
        """The one that the reactor is serving."""
        return self._other_if(lambda other: other.name == self._reactor.owner)

    def has_finished_job(self, clock: RunClock, journal: Journal, *, can_skip_time: bool) -> bool:
        """Whether the current worker is a server whose job is over. A kill does not take back its answer."""
        worker, states = self.current, self._workers.by_name
        if worker.trigger is None:
            return False
        has_died = worker.process.code is not None or self._workers.is_current_killed
        if has_died and worker.trigger.is_cut_off:
            return False
        if worker.trigger.is_over(states[worker.name].has_claimed):
            return True
        sharing = (each.name for each in self.by_name.values() if each.process is worker.process)
        if not any(states[name].has_claimed for name in sharing) or not worker.trigger.is_over(has_claimed=True):
            return False
        seconds_left = journal.events[-1].time + _SILENCE_SECONDS[can_skip_time] - clock.now()
        clock.set_timer(f"silence of {worker.name}", seconds_left)
        return seconds_left <= 0

    def _other_if(self, is_other: Callable[[WorkerProcess], bool]) -> WorkerProcess:
        other = None if self._workers.other is None else self.by_name[self._workers.other.name]
        if other is not None and other.process is not self.current.process and is_other(other):
            return other
        return self.current

    def _take_servers_lines(self, lines: bytes) -> None:
        self._on_lines(self._workers.current, lines)


def _has_thread(process: Process, thread: int) -> bool:
    return any(os.path.exists(f"/proc/{pid}/task/{thread}") for pid in process.list_pids())


def _has_connected(process: Process, accepted: Accepted) -> bool:
    connection, port = accepted
    if connection.family == socket.AF_UNIX:
        return _has_thread(process, peer_pid(connection))
    own = sockets_of(process.list_pids())
    for table in ("tcp", "tcp6") if own else ():
        with suppress(OSError), open(f"/proc/{process.pid}/net/{table}", "rb") as rows:
            for columns in map(bytes.split, rows):
                if columns[1].endswith(b":%04X" % port):
                    return int(columns[9]) in own
    return False
