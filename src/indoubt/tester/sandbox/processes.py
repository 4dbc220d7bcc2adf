"""A run's processes, which the sandbox's first process starts and reaps."""

import os
import re
import select
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from indoubt.tester.net.reactor import Reactor
from indoubt.tester.probe import orders
from indoubt.tester.probe.protocol import Message
from indoubt.tester.sandbox.idleness import descendants
from indoubt.tester.sandbox.sandbox import Sandbox

_SIGNAL_MASKS = re.compile(rb"^Sig(?:Cgt|Ign):\s*(\w+)", re.MULTILINE)


@dataclass
class Process:
    """A worker, or a helper such as an MCP server. It leads a process group."""

    pid: int
    code: int | None = None  # None while it runs
    leftovers: int = 0
    forks: dict[int, Process] = field(default_factory=dict)  # by the descendant in whose place each runs
    _on_end: Callable[[int], None] | None = None

    @property
    def has_ended(self) -> bool:
        return self.code is not None and all(fork.has_ended for fork in self.forks.values())

    def list_pids(self) -> list[int]:
        """Its own and those of all that it has started, the topmost first."""
        pids = descendants(self.pid)
        for pid in pids:
            if pid in self.forks:
                pids += descendants(self.forks[pid].pid)
        return [pid for pid in pids if pid not in self.forks]

    def when_ended(self, on_end: Callable[[int], None]) -> None:
        self._on_end = on_end
        if self.code is not None:
            on_end(self.code)

    def note_end(self, code: int, leftovers: int) -> None:
        self.code, self.leftovers = code, leftovers
        if self._on_end is not None:
            self._on_end(code)

    def send_signal(self, number: int) -> None:
        if self.code is None:
            for send in (os.killpg, os.kill):  # it may have left its own group
                with suppress(ProcessLookupError):
                    send(self.pid, number)
        for fork in self.forks.values():
            fork.send_signal(number)

    def send_sigterm(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.find_sigterm_handler() or self.pid, signal.SIGTERM)

    def find_sigterm_handler(self) -> int | None:
        """The topmost of its processes that would survive SIGTERM. A wrapper without a handler just dies."""
        for pid in self.list_pids():
            with suppress(OSError):
                masks = _SIGNAL_MASKS.findall(Path(f"/proc/{pid}/status").read_bytes())
                if any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks):
                    return pid
        return None

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class Processes:
    """Those of one run."""

    def __init__(self, sandbox: Sandbox, reactor: Reactor, on_end: Callable[[], None]) -> None:
        self.cpu_seconds = 0.0
        self._sandbox = sandbox
        self._on_end = on_end
        self._running: dict[int, Process] = {}
        self._helpers: set[int] = set()
        reactor.watch(sandbox.channel.socket.fileno(), self._receive_if_ready)

    def start(self, order: orders.StartProcess, descriptors: Sequence[int]) -> Process:
        """It takes over `descriptors`: stdout and stderr, with or without stdin before them."""
        try:
            pid = self._ask(order, descriptors)[0].pid
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        process = self._running[pid] = Process(pid)
        if order.is_helper:
            self._helpers.add(pid)
        self._receive_buffered()
        return process

    def start_in_place_of(
        self, placeholder: int, worker: Process, order: orders.StartProcess, descriptors: Sequence[int]
    ) -> Process:
        """A fork that counts as part of that worker. To the first process it is a helper, whose end is no worker's."""
        worker.forks[placeholder] = fork = self.start(order, descriptors)
        self._helpers.remove(fork.pid)
        return fork

    def is_helpers(self, thread: int) -> bool:
        with suppress(ProcessLookupError):
            return bool(self._helpers) and os.getpgid(thread) in self._helpers
        return False

    def new_socket(self) -> socket.socket:
        """One that lives in the sandbox's network."""
        _, (descriptor,) = self._ask(orders.MakeSocket(), ())
        self._receive_buffered()
        return socket.socket(fileno=descriptor)

    def stop(self, *processes: Process) -> None:
        for process in processes:
            process.kill()
        while not all(process.has_ended for process in processes):
            self._receive()

    def stop_all(self) -> None:
        self.stop(*self._running.values())

    def kill_all(self) -> None:
        for process in self._running.values():
            process.kill()

    def _ask(self, order: Message, descriptors: Sequence[int]) -> tuple[Any, list[int]]:
        self._sandbox.send(order, descriptors)
        while isinstance((answer := self._sandbox.receive())[0], orders.ProcessEnded):
            self._note_end(answer[0])
        return answer

    def _receive_if_ready(self) -> None:
        # An earlier callback of the same round may have read what the reactor saw.
        poller = select.poll()
        poller.register(self._sandbox.channel.socket, select.POLLIN)
        if poller.poll(0):
            self._receive()

    def _receive(self) -> None:
        self._note_end(self._sandbox.receive()[0])
        self._receive_buffered()

    def _receive_buffered(self) -> None:
        while self._sandbox.channel.has_message():
            self._note_end(self._sandbox.receive()[0])

    def _note_end(self, ended: orders.ProcessEnded) -> None:
        self._running.pop(ended.pid).note_end(ended.code, ended.leftovers)
        self.cpu_seconds += ended.cpu_seconds
        self._on_end()
