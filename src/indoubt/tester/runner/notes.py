"""Takes in what the probe reports from inside the workers."""

import json
import os
import socket
from collections.abc import Callable
from pathlib import Path

from indoubt.tester.runner.clock import RunClock
from indoubt.tester.sandbox.network_guard import Gate
from indoubt.tester.sandbox.sandbox import Chore


class Notes:
    def __init__(
        self, link: socket.socket, clock: RunClock, gate: Gate, project: Path, on_chore: Callable[[Chore], None]
    ) -> None:
        self.sites: dict[int, str] = {}  # by the client's port
        self.listening_port: int | None = None
        self.functions: set[str] = set()
        self.sources: set[str] = set()
        self.outside_writes: set[str] = set()
        self._link = link
        self._clock = clock
        self._gate = gate
        self._project = f"{project}{os.sep}"
        self._on_chore = on_chore

    def drain(self) -> None:
        while True:
            try:
                data, sender = self._link.recvfrom(1 << 16)
            except BlockingIOError:
                return
            match json.loads(data):
                case ["wait", deadline]:
                    self._clock.add_sleeper(os.path.basename(sender), deadline)
                case ["woke"]:
                    self._clock.remove_sleeper(os.path.basename(sender))
                case ["site", port, site]:
                    self.sites[port] = site.removeprefix(self._project)
                case ["function", path]:
                    self.functions.add(path)
                case ["listen", port]:
                    self.listening_port = port
                case ["no_function", path, names]:
                    self._gate.miss_function(path, names)
                case ["chore", *chore]:
                    self._on_chore(tuple(chore))
                case ["source", path]:
                    self.sources.add(path)
                case ["outside", path]:
                    self.outside_writes.add(path)
                case ["blocked", target]:
                    self._gate.block(target)
                case ["program", name]:
                    self._gate.block_program(name)
                case ["project", path]:
                    self._gate.block_write(path)
