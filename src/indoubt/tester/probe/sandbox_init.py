"""A sandbox's first process. It starts the workers, sweeps up after them, and outlives the tester to do so.

For a Python agent it runs in the agent's interpreter and is also the fork server: it loads libraries, never the
user's code, so each fork begins with nothing of the agent in memory.
"""

from __future__ import annotations

import os
import queue
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import namespaces, orders, restrictions
from .libc import call
from .protocol import VERSION

if TYPE_CHECKING:
    from .python.warm import ForkServer

_SET_PARENT_DEATH_SIGNAL, _SET_SUBREAPER = 1, 36


def main() -> None:
    init = SandboxInit(int(sys.argv[1]))
    try:
        init.serve()
    except (EOFError, ConnectionError):
        pass
    finally:
        init.sweep(spared=set())
    os._exit(0)


class SandboxInit:
    """Carries out the tester's orders, and reports each process that ends."""

    def __init__(self, channel: int) -> None:
        self._connect(channel)
        self._opened: orders.Open | None = None
        self._workers: set[int] = set()
        self._helpers: set[int] = set()  # they serve the workers, and may outlive one
        self._fork_server: ForkServer | None = None
        self._variables: dict[str, str] = {}

    def serve(self) -> None:
        while True:
            if not self._channel.has_message() and self._signals[0] in dict(self._poller.poll()):
                os.read(self._signals[0], 4096)
                self._reap()
            else:
                self._obey(*self._channel.receive())

    def sweep(self, spared: set[int]) -> int:
        """Kill all the others. A process that escaped its group comes to us when its parent dies."""
        swept = 0
        while children := [child for child in _children() if child not in spared]:
            for child in children:
                os.kill(child, signal.SIGKILL)
            swept += sum(os.WIFSIGNALED(os.waitpid(child, 0)[1]) for child in children)
        return swept

    def _obey(self, order: Any, descriptors: list[int]) -> None:
        if isinstance(order, orders.StartProcess):
            self._start(order, descriptors)
        elif isinstance(order, orders.MakeSocket):
            with socket.socket() as made:
                self._channel.send(orders.SocketMade(), [made.fileno()])
        elif isinstance(order, orders.Preload) and self._fork_server is not None:
            self._channel.send(orders.Preloaded(self._fork_server.preload(order.tasks)))
        elif isinstance(order, orders.Copy):
            self._copy(descriptors[0])
        elif isinstance(order, orders.Open):
            self._open(order)
        elif isinstance(order, orders.InstallFilter):
            self._install_filter(order)
        elif isinstance(order, orders.Configure):
            self._configure(order)

    def _connect(self, channel: int) -> None:
        os.set_inheritable(channel, False)
        self._channel = orders.Channel(socket.socket(fileno=channel))
        self._signals = os.pipe()
        os.set_blocking(self._signals[1], False)
        signal.set_wakeup_fd(self._signals[1])
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poller = select.poll()
        self._poller.register(self._signals[0], select.POLLIN)
        self._poller.register(channel, select.POLLIN)
        call("prctl", _SET_SUBREAPER, 1)

    def _disconnect(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._channel.socket.close()
        for descriptor in self._signals:
            os.close(descriptor)

    def _copy(self, channel: int) -> None:
        if os.fork():
            os.close(channel)
        else:
            self._disconnect()
            self._connect(channel)

    def _open(self, order: orders.Open) -> None:
        """The sockets are made here, inside the namespace, and served by the tester outside it."""
        template, self._opened = self._opened, order
        try:
            if template is not None:
                namespaces.isolate_copy(template, order)
            elif order.namespaces:
                namespaces.isolate(order)
            else:
                restrictions.forbid_writes_outside(order.writable)
            os.chdir(order.workdir)
            resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            resolver.bind(("127.0.0.1", order.resolver_port))
            sockets = [resolver, *(socket.create_server(("127.0.0.1", port), backlog=1024) for port in order.ports)]
        except OSError as error:
            self._channel.send(orders.Refused(error.strerror or str(error)))
            return
        if self._fork_server is not None:
            self._fork_server.move_to_new_sandbox()
        self._channel.send(orders.Opened(VERSION, os.getpid()), [each.fileno() for each in sockets])
        for each in sockets:
            each.close()

    def _install_filter(self, order: orders.InstallFilter) -> None:
        # Sending the descriptor is itself a trapped call, so it is left to a thread that is older than the filter.
        answers: queue.Queue[tuple[Any, list[int]]] = queue.Queue()
        courier = threading.Thread(target=lambda: self._channel.send(*answers.get()))
        courier.start()
        try:
            descriptors = [restrictions.install_filter(order.seccomp_call, bytes.fromhex(order.program))]
            answers.put((orders.FilterInstalled(), descriptors))
        except OSError as error:
            descriptors = []
            answers.put((orders.Refused(f"seccomp: {os.strerror(error.errno or 0)}"), descriptors))
        courier.join()
        for descriptor in descriptors:
            os.close(descriptor)

    def _configure(self, order: orders.Configure) -> None:
        self._variables = order.variables
        if order.server_variables is not None:
            os.environ.update(order.variables | order.server_variables)
            from .python.warm import ForkServer

            self._fork_server = ForkServer()

    def _start(self, order: orders.StartProcess, output: list[int]) -> None:
        pid = os.fork()
        if pid == 0:
            try:
                self._become_worker(order, output)
            except BaseException as error:
                os.write(2, f"{order.command[0]}: {error}\n".encode(errors="replace"))
            finally:
                os._exit(126)
        with suppress(OSError):  # both sides do it, so that the group exists whichever runs first
            os.setpgid(pid, pid)
        (self._helpers if order.is_helper else self._workers).add(pid)
        for descriptor in output:
            os.close(descriptor)
        self._channel.send(orders.ProcessStarted(pid))

    def _become_worker(self, order: orders.StartProcess, output: list[int]) -> None:
        os.setpgid(0, 0)
        call("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        self._disconnect()
        for target, descriptor in enumerate(output, 3 - len(output)):
            os.dup2(descriptor, target)
            os.close(descriptor)
        if order.folder:
            os.chdir(order.folder)
        if order.entry and self._fork_server is not None:
            if self._opened is not None and self._opened.namespaces:
                namespaces.drop_capabilities()
            self._fork_server.run(order.entry, order.variables)
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        variables = {"PYTHONHASHSEED": order.hash_seed, **self._variables, **order.variables}
        os.execve(order.command[0], order.command, variables)

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            leftovers = 0
            if pid in self._workers:
                self._workers.remove(pid)
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                leftovers = self.sweep(spared=self._workers | self._helpers)
            elif pid in self._helpers:
                self._helpers.remove(pid)
                if not self._workers and not self._helpers:  # the run is over
                    self.sweep(spared=set())
            else:
                continue
            code = os.waitstatus_to_exitcode(status)
            self._channel.send(orders.ProcessEnded(pid, code, usage.ru_utime + usage.ru_stime, leftovers))


def _children() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return [int(pid) for pid in listing.read().split()]
    except FileNotFoundError:
        return []
