"""One HTTP request to a server inside the sandbox, which may need the reactor in order to answer."""

import socket
from collections.abc import Callable
from contextlib import suppress

import h11

from indoubt.tester.net.http_server import Request
from indoubt.tester.net.pipes import Pipe
from indoubt.tester.net.reactor import Reactor

_OF_ONE_HOP = ("connection", "content-length", "transfer-encoding", "accept-encoding", "expect")


class Exchange:
    def __init__(
        self, reactor: Reactor, connection: socket.socket, request: Request, on_progress: Callable[[bytes], None]
    ):
        """`on_progress` gets the response's raw bytes as they come, once they have been parsed."""
        self.status: int | None = None
        self.body = bytearray()
        self.is_complete = False
        self.pipe = Pipe.over(reactor, connection, self._receive)
        self._on_progress = on_progress
        self._parser = h11.Connection(h11.CLIENT)
        headers = [(name, value) for name, value in request.headers.items() if name.lower() not in _OF_ONE_HOP]
        headers += [("connection", "close"), ("content-length", str(len(request.body)))]
        head = h11.Request(method=request.method, target=request.target, headers=headers)
        parts = (head, h11.Data(request.body), h11.EndOfMessage())
        self.pipe.send(b"".join(self._parser.send(part) or b"" for part in parts))

    def _receive(self, data: bytes) -> None:
        self._parser.receive_data(data)
        with suppress(h11.RemoteProtocolError):  # it was cut off, and so stays incomplete
            while isinstance(event := self._parser.next_event(), h11.Response | h11.InformationalResponse | h11.Data):
                if isinstance(event, h11.Response):
                    self.status = event.status_code
                elif isinstance(event, h11.Data):
                    self.body += event.data
            self.is_complete |= isinstance(event, h11.EndOfMessage)
        if self.is_complete:
            self.pipe.close()
        self._on_progress(data)
