"""Connects to servers inside the sandbox, as soon as they listen."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from indoubt.tester.sandbox.processes import Process, Processes


@dataclass
class _Dial:
    connection: socket.socket
    port: int
    server: Process
    then: Callable[[socket.socket], None]


class Dialer:
    """The tester's own connections to the run's servers."""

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
                dial.connection.close()
            elif dial.connection.connect_ex(("127.0.0.1", dial.port)) == 0:
                dial.then(dial.connection)
            else:
                self.pending.append(dial)
