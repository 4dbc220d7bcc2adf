"""A run's processes, which the lane's keeper starts and reaps."""

import os
import select
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from indoubt.tester.net.reactor import Reactor
from indoubt.tester.probe.detours import HELPER_VARIABLE
from indoubt.tester.runtimes.program import Program
from indoubt.tester.sandbox.sandbox import Lane

_RUN_ENTRY = "import _indoubt_probe.entry as entry; entry.main()"


@dataclass
class Process:
    pid: int
    code: int | None = None  # None while it runs
    leftovers: int = 0

    def kill(self) -> None:
        if self.code is None:
            for send in (os.killpg, os.kill):  # it may have left its own group
                with suppress(ProcessLookupError):
                    send(self.pid, signal.SIGKILL)


class Processes:
    def __init__(self, lane: Lane, reactor: Reactor, forks: bool, on_end: Callable[[], None]) -> None:
        self.cpu_seconds = 0.0
        self.hash_seed = "1"
        self.variables: dict[str, str] = {}
        self._lane = lane
        self._forks = forks
        self._on_end = on_end
        self._running: dict[int, Process] = {}
        reactor.watch(lane.channel.line.fileno(), self._hear_if_ready)

    def start(
        self,
        program: Program,
        descriptors: Sequence[int],
        helper_variables: dict[str, str] | None = None,
        folder: str | None = None,
    ) -> Process:
        """It takes over `descriptors`: stdout and stderr, with or without stdin before them."""
        setup, command = self._lane.setup, program.command
        if program.entry and setup.contract.functions:
            command = [*program.interpreter, "-c", _RUN_ENTRY, msgspec.json.encode(program.entry).decode()]
        order = {
            "command": command,
            "entry": program.entry if self._forks and program.shares_interpreter(setup.program) else None,
            "environment": self.variables
            | ({} if helper_variables is None else helper_variables | {HELPER_VARIABLE: "1"}),
            "hash_seed": self.hash_seed,
            "is_helper": helper_variables is not None,
            "folder": folder,
        }
        try:
            pid = self._ask(order, tuple(descriptors))[0]["pid"]
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        process = self._running[pid] = Process(pid)
        self._hear_buffered()
        return process

    def new_socket(self) -> socket.socket:
        """One that lives in the lane's network."""
        _, (descriptor,) = self._ask({"socket": True}, ())
        self._hear_buffered()
        return socket.socket(fileno=descriptor)

    def pause(self, worker: Process) -> None:
        os.killpg(worker.pid, signal.SIGSTOP)
        self._lane.tell({"set_aside": worker.pid})

    def wake(self, worker: Process) -> None:
        self._lane.tell({"bring_back": worker.pid})
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGCONT)

    def stop(self, *processes: Process) -> None:
        for process in processes:
            process.kill()
        while any(process.code is None for process in processes):
            self._hear_news()

    def stop_all(self) -> None:
        self.stop(*self._running.values())

    def kill_all(self) -> None:
        for process in self._running.values():
            process.kill()

    def _ask(self, order: dict[str, Any], descriptors: tuple[int, ...]) -> tuple[dict[str, Any], list[int]]:
        self._lane.tell(order, descriptors)
        while "ended" in (answer := self._lane.hear())[0]:
            self._note_end(answer[0])
        return answer

    def _hear_if_ready(self) -> None:
        # An earlier callback of the same round may have read what the reactor saw.
        poller = select.poll()
        poller.register(self._lane.channel.line, select.POLLIN)
        if poller.poll(0):
            self._hear_news()

    def _hear_news(self) -> None:
        self._note_end(self._lane.hear()[0])
        self._hear_buffered()

    def _hear_buffered(self) -> None:
        while self._lane.channel.has_message():
            self._note_end(self._lane.hear()[0])

    def _note_end(self, news: dict[str, Any]) -> None:
        process = self._running.pop(news["ended"])
        process.code, process.leftovers = news["code"], news["leftovers"]
        self.cpu_seconds += news["cpu_seconds"]
        self._on_end()
