"""A run's processes, which the sandbox's first process starts and reaps."""

import os
import re
import select
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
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

    def send_signal(self, number: int) -> None:
        if self.code is None:
            for send in (os.killpg, os.kill):  # it may have left its own group
                with suppress(ProcessLookupError):
                    send(self.pid, number)

    def send_sigterm(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.find_sigterm_handler() or self.pid, signal.SIGTERM)

    def find_sigterm_handler(self) -> int | None:
        """The topmost of its processes that would survive SIGTERM. A wrapper without a handler just dies."""
        for pid in descendants(self.pid):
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
        while any(process.code is None for process in processes):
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
        process = self._running.pop(ended.pid)
        process.code, process.leftovers = ended.code, ended.leftovers
        self.cpu_seconds += ended.cpu_seconds
        self._on_end()
