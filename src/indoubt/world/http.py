"""An HTTP/1.1 server whose connections can be cut or left hanging at will."""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import urlsplit

import h11
import msgspec

from indoubt.world.reactor import Reactor

MAX_BODY_BYTES = 64 * 1024 * 1024


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes
    client_port: int

    def __post_init__(self) -> None:
        parts = urlsplit(self.target if "://" in self.target.partition("?")[0] else f"//host{self.target}")
        self.path, self.query = parts.path, parts.query


@dataclass
class Response:
    status: int
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def json(cls, status: int, value: object, headers: dict[str, str] | None = None) -> "Response":
        return cls(status, msgspec.json.encode(value), {"Content-Type": "application/json", **(headers or {})})

    @classmethod
    def error(cls, status: int, message: str, headers: dict[str, str] | None = None) -> "Response":
        return cls.json(status, {"error": {"message": message}}, headers)


Handler = Callable[["Connection", Request], None]


class Server:
    def __init__(
        self, reactor: Reactor, listener: socket.socket, handle: Handler, on_unreadable: Callable[[str], None]
    ) -> None:
        self.reactor = reactor
        self.handle = handle
        self.on_unreadable = on_unreadable
        self.connections: set[Connection] = set()
        self._listener = listener
        listener.setblocking(False)
        reactor.watch(listener.fileno(), self._accept)

    def drop_all(self) -> None:
        """Discard whatever a dead worker left in flight, accepted or not."""
        with suppress(BlockingIOError):
            while True:
                self._listener.accept()[0].close()
        for connection in list(self.connections):
            connection.close(reset=True)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            line, address = self._listener.accept()
            self.connections.add(Connection(self, line, address[1]))


class Connection:
    def __init__(self, server: Server, line: socket.socket, client_port: int) -> None:
        self.on_hangup: Callable[[], None] | None = None
        self._server = server
        self._line = line
        self._client_port = client_port
        self._parser = h11.Connection(h11.SERVER)
        self._head: h11.Request | None = None
        self._body = bytearray()
        self._unsent = memoryview(b"")
        line.setblocking(False)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.reactor.watch(line.fileno(), self._receive)

    def respond(self, response: Response) -> None:
        headers = [*response.headers.items(), ("Content-Length", str(len(response.body)))]
        reason = HTTPStatus(response.status).phrase if response.status in set(HTTPStatus) else ""
        is_head = self._head is not None and self._head.method == b"HEAD"
        parts = [
            h11.Response(status_code=response.status, headers=headers, reason=reason),
            h11.Data(b"" if is_head else response.body),
            h11.EndOfMessage(),
        ]
        self._unsent = memoryview(b"".join(self._parser.send(part) or b"" for part in parts))
        self._send()

    def close(self, *, reset: bool = False) -> None:
        if self._line.fileno() < 0:
            return
        self._server.reactor.forget(self._line.fileno())
        self._server.connections.discard(self)
        if reset:
            self._line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._line.close()

    def _receive(self) -> None:
        try:
            data = self._line.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._parser.receive_data(data)
            self._parse()
            return
        self.close()
        if self.on_hangup is not None:
            self.on_hangup()

    def _parse(self) -> None:
        while self._line.fileno() >= 0:
            try:
                event = self._parser.next_event()
            except h11.RemoteProtocolError:
                self._refuse("something that is not HTTP/1.1")
                return
            if isinstance(event, h11.Request):
                self._head, self._body = event, bytearray()
                if self._parser.they_are_waiting_for_100_continue:
                    with suppress(OSError):
                        self._line.send(self._parser.send(h11.InformationalResponse(status_code=100, headers=[])))
            elif isinstance(event, h11.Data):
                self._body += event.data
                if len(self._body) > MAX_BODY_BYTES:
                    self._refuse(f"a body over the limit of {MAX_BODY_BYTES // 2**20} MiB")
            elif isinstance(event, h11.EndOfMessage) and self._head is not None:
                headers = {name.decode(): value.decode("latin-1") for name, value in self._head.headers}
                method, target = self._head.method.decode(), self._head.target.decode(errors="replace")
                self._server.handle(self, Request(method, target, headers, bytes(self._body), self._client_port))
            else:
                return

    def _refuse(self, what: str) -> None:
        self._server.on_unreadable(what)
        self.close(reset=True)

    def _send(self) -> None:
        try:
            self._unsent = self._unsent[self._line.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        if self._unsent:
            self._server.reactor.watch(self._line.fileno(), self._resume_sending, writable=True)
        elif self._parser.our_state is h11.DONE and self._parser.their_state is h11.DONE:
            self._parser.start_next_cycle()
        else:
            self.close()

    def _resume_sending(self) -> None:
        self._server.reactor.watch(self._line.fileno(), self._receive)
        self._send()
