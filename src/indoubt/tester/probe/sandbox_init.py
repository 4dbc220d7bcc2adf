"""The parent of one lane's workers. It starts them, sweeps up after them, and outlives the tester to do so.

For a Python agent it runs in the agent's interpreter and is also the fork server: it loads libraries, never the
user's code, so each fork begins with nothing of the agent in memory.
"""

from __future__ import annotations

import os
import select
import shutil
import signal
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import namespaces as sandbox
from .channel import Channel

if TYPE_CHECKING:
    from .warm import WarmParent


def main() -> None:
    keeper = Keeper(int(sys.argv[1]))
    try:
        keeper.open()
        keeper.serve()
    except (EOFError, ConnectionError):
        pass
    finally:
        keeper.sweep(spare_helpers=False)
    keeper.remove_scratch()
    os._exit(0)


class Keeper:
    def __init__(self, line: int) -> None:
        self._connect(line)
        self._setup: dict[str, Any] = self._channel.receive()[0]
        self._is_copy = False
        self._worker: int | None = None
        self._helpers: set[int] = set()  # they serve the workers, and may outlive one
        self._layer: sandbox.ProjectLayer | None = None
        self._warm: WarmParent | None = None
        self._environment: dict[str, str] = {}

    def open(self) -> None:
        setup = self._setup
        if setup["isolate"]:
            try:
                sandbox.isolate(setup["private"], setup["hosts"], setup["socket_files"])
                if setup["project"] != "/":
                    self._layer = sandbox.ProjectLayer(setup["project"], setup["private"])
                    self._layer.lay()
            except OSError as error:
                self._channel.send({"refused": str(error)})
                self._channel.receive()
        self._hand_over_sockets()
        settings, _ = self._channel.receive()
        self._environment = settings["environment"]
        if settings["forks"]:
            os.environ.update(self._environment)
            from .warm import WarmParent

            self._warm = WarmParent()

    def remove_scratch(self) -> None:
        """The tester would do it too, unless it was killed."""
        if not self._is_copy:
            shutil.rmtree(os.path.dirname(self._setup["private"]), ignore_errors=True)

    def _connect(self, line: int) -> None:
        os.set_inheritable(line, False)
        self._channel = Channel(socket.socket(fileno=line))
        self._signals = os.pipe()
        os.set_blocking(self._signals[1], False)
        signal.set_wakeup_fd(self._signals[1])
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poller = select.poll()
        self._poller.register(self._signals[0], select.POLLIN)
        self._poller.register(line, select.POLLIN)
        sandbox.adopt_orphans()

    def _disconnect(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._channel.line.close()
        for descriptor in self._signals:
            os.close(descriptor)

    def _hand_over_sockets(self) -> None:
        """They are made here, inside the namespace, and served by the runner outside it."""
        os.chdir(self._setup["home"])
        sockets = [socket.create_server((host, port), backlog=1024) for host, port in self._setup["listeners"]]
        self._setup["listeners"] = [listener.getsockname() for listener in sockets]
        if self._setup["isolate"]:
            resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            resolver.bind(("127.0.0.1", 53))
            sockets = [resolver, sandbox.listen_for_refusals(), *sockets]
        self._channel.send({"pid": os.getpid()}, [listener.fileno() for listener in sockets])
        for listener in sockets:
            listener.close()

    def _copy(self, folder: str, line: int) -> None:
        """Fork into the keeper of another lane, which then need not load the libraries again."""
        if os.fork():
            os.close(line)
            return
        self._is_copy = True
        self._disconnect()
        self._connect(line)
        sandbox.isolate_copy(self._setup["private"], folder, self._setup["hosts"])
        if self._layer is not None:
            self._layer.lay()
        if self._warm is not None:
            self._warm.move_to_new_lane()
        self._hand_over_sockets()

    def serve(self) -> None:
        while True:
            if not self._channel.has_message() and self._signals[0] in dict(self._poller.poll()):
                os.read(self._signals[0], 4096)
                self._reap()
                continue
            order, descriptors = self._channel.receive()
            if "preload" in order and self._warm is not None:
                self._channel.send({"single_threaded": self._warm.preload(order["preload"])})
            elif "copy" in order:
                self._copy(order["copy"], descriptors[0])
            elif "set_aside" in order:  # a paused worker waits among the helpers while its replacement runs
                self._helpers.add(order["set_aside"])
                self._worker = None
            elif "bring_back" in order and order["bring_back"] in self._helpers:
                self._helpers.remove(order["bring_back"])
                self._worker = order["bring_back"]
            elif "socket" in order:
                with socket.socket() as line:
                    self._channel.send({"socket": True}, [line.fileno()])
            elif "renew" in order:
                self.sweep(spare_helpers=False)
                self._renew()
            elif "command" in order:
                self._start(order, descriptors)

    def _renew(self) -> None:
        if self._layer is not None and self._layer.was_written():
            self._layer.lay()
            os.chdir(self._setup["home"])

    def _start(self, order: dict[str, Any], output: list[int]) -> None:
        pid = os.fork()
        if pid == 0:
            try:
                self._become_worker(order, output)
            except BaseException as error:
                os.write(2, f"{order['command'][0]}: {error}\n".encode(errors="replace"))
            finally:
                os._exit(126)
        with suppress(OSError):  # both sides do it, so that the group exists whichever runs first
            os.setpgid(pid, pid)
        if order["is_helper"]:
            self._helpers.add(pid)
        else:
            self._worker = pid
        for descriptor in output:
            os.close(descriptor)
        self._channel.send({"pid": pid})

    def _become_worker(self, order: dict[str, Any], output: list[int]) -> None:
        os.setpgid(0, 0)
        sandbox.die_with_parent()
        self._disconnect()
        for target, descriptor in enumerate(output, 3 - len(output)):
            os.dup2(descriptor, target)
            os.close(descriptor)
        if order["folder"]:
            os.chdir(order["folder"])
        if order["entry"] and self._warm is not None:
            if self._setup["isolate"]:
                sandbox.drop_capabilities()
            self._warm.run(order["entry"], order["environment"])
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.execve(
            order["command"][0],
            order["command"],
            {"PYTHONHASHSEED": order["hash_seed"], **self._environment, **order["environment"]},
        )

    def _reap(self) -> None:
        while self._worker is not None or self._helpers:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if pid == 0:
                return
            if pid == self._worker or pid in self._helpers:
                leftovers = self.sweep(spare_helpers=True) if pid == self._worker else 0
                self._helpers.discard(pid)
                code, cpu_seconds = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
                self._channel.send({"ended": pid, "code": code, "cpu_seconds": cpu_seconds, "leftovers": leftovers})

    def sweep(self, *, spare_helpers: bool) -> int:
        """Kill all that is left. A child that escaped the process group comes to us when its parent dies."""
        doomed = [self._worker, *(() if spare_helpers else self._helpers)]
        for group in filter(None, doomed):
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        self._worker = None
        self._helpers.difference_update(doomed)
        swept = 0
        while children := [child for child in _children() if child not in self._helpers]:
            for child in children:
                os.kill(child, signal.SIGKILL)
            swept += sum(os.WIFSIGNALED(os.waitpid(child, 0)[1]) for child in children)
        return swept


def _children() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return [int(pid) for pid in listing.read().split()]
    except FileNotFoundError:
        return []
