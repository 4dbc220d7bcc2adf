"""Connects to servers inside the lane, as soon as they listen."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from indoubt.tester.runner.processes import Process, Processes


@dataclass
class _Dial:
    line: socket.socket
    port: int
    server: Process
    then: Callable[[socket.socket], None]


class Dialer:
    def __init__(self, processes: Processes) -> None:
        self.pending: list[_Dial] = []
        self._processes = processes

    def connect(self, port: int, server: Process, then: Callable[[socket.socket], None]) -> None:
        self.pending.append(_Dial(self._processes.new_socket(), port, server, then))
        self.retry()

    def retry(self) -> None:
        dials, self.pending = self.pending, []
        for dial in dials:
            if dial.server.code is not None:
                dial.line.close()
            elif dial.line.connect_ex(("127.0.0.1", dial.port)) == 0:
                dial.then(dial.line)
            else:
                self.pending.append(dial)
