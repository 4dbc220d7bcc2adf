"""An HTTP/1.1 server whose connections can be cut or left hanging at will."""

import functools
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from urllib.parse import urlsplit
from weakref import WeakSet

import h11
import msgspec

from indoubt.history.schedule import ERROR_STATUSES, Fault
from indoubt.tester.net.pipes import MAX_MESSAGE_BYTES, MaybeTls, Pipe
from indoubt.tester.net.reactor import Reactor

_REASONS = {status.value: status.phrase for status in HTTPStatus}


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
    is_cut: bool = False

    @classmethod
    def json(cls, status: int, value: object, headers: dict[str, str] | None = None) -> "Response":
        return cls(status, msgspec.json.encode(value), {"Content-Type": "application/json", **(headers or {})})

    @classmethod
    def events(cls, events: Iterable[tuple[str | None, object]]) -> "Response":
        """Server-sent events, each a name and its JSON. Text is sent as it is."""
        body = b"".join(
            (b"event: %s\n" % name.encode() if name else b"")
            + b"data: %s\n\n" % (data.encode() if isinstance(data, str) else msgspec.json.encode(data))
            for name, data in events
        )
        return cls(200, body, {"Content-Type": "text/event-stream"})

    def cut_in_half(self) -> "Response":
        return replace(self, is_cut=True)

    @classmethod
    def error(cls, status: int, message: str, headers: dict[str, str] | None = None) -> "Response":
        return cls.json(status, {"error": {"type": "api_error", "message": message}}, headers)


_MISLEADING = {
    "invalid_output": Response(200, b"<html>Bad gat", {"Content-Type": "application/json"}),
    "refusal": Response.json(200, {"ok": False, "error": "the request was refused"}),
    "in_flight": Response.error(409, "a request with this idempotency key is still in flight"),
}


@functools.lru_cache(maxsize=1024)
def _head(status: int, headers: tuple[tuple[str, str], ...]) -> h11.Response:
    return h11.Response(status_code=status, headers=list(headers), reason=_REASONS.get(status, ""))


Handler = Callable[["Connection", Request], None]


class Server:
    def __init__(
        self,
        reactor: Reactor,
        listener: socket.socket,
        handle: Handler,
        on_unreadable: Callable[[str], None],
        tls: Callable[[], ssl.SSLContext] | None = None,
    ) -> None:
        self.reactor = reactor
        self.handle = handle
        self.on_unreadable = on_unreadable
        self.tls = tls
        self._connections: WeakSet[Connection] = WeakSet()
        self._listener = listener
        listener.setblocking(False)
        reactor.watch(listener.fileno(), self._accept)

    def drop_all(self) -> None:
        """Discard whatever a dead worker left in flight, accepted or not."""
        with suppress(BlockingIOError):
            while True:
                self._listener.accept()[0].close()
        for connection in list(self._connections):
            connection.pipe.close(reset=True)

    def set_aside(self) -> Callable[[], None]:
        """Keep a paused worker's connections out of `drop_all`, until the function returned is called."""
        aside, self._connections = self._connections, WeakSet()
        return lambda: self._connections.update(aside)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            line, address = self._listener.accept()
            self._connections.add(Connection(self, line, address[1]))


class Connection:
    """It is also the caller of its current request."""

    def __init__(self, server: Server, line: socket.socket, client_port: int) -> None:
        self.pipe = Pipe.over(server.reactor, line, self._receive)
        self._on_hangup: Callable[[], None] = lambda: None
        self._server = server
        self._client_port = client_port
        self._tls = MaybeTls(server.tls)
        self._parser = h11.Connection(h11.SERVER)
        self._head: h11.Request | None = None
        self._body = bytearray()
        self._unsent = b""

    def deliver(self, response: Response) -> None:
        has_body = response.status not in (204, 304) and not (self._head and self._head.method == b"HEAD")
        body = response.body if has_body else b""
        # A stream has no length, so only its missing last chunk shows that it was cut.
        length = [] if response.is_cut else [("Content-Length", str(len(body)))]
        self._send(_head(response.status, (*response.headers.items(), *length)))
        self._send(h11.Data(body[: len(body) // 2] if response.is_cut else body))
        if not response.is_cut:
            self._send(h11.EndOfMessage())
        goes_on = self._parser.our_state is h11.DONE and self._parser.their_state is h11.DONE
        self._flush(then_close=not goes_on)
        if goes_on:
            self._parser.start_next_cycle()

    def refuse(self, fault: Fault) -> int:
        if misleading := _MISLEADING.get(fault.kind):
            self.deliver(misleading)
            return misleading.status
        status = fault.status or ERROR_STATUSES[fault.phase or "before"][0]
        headers = {"Retry-After": "1"} if status in ERROR_STATUSES["before"] else {}
        self.deliver(Response.error(status, "the service could not handle the request", headers))
        return status

    def sever(self, fault: Fault | None = None) -> None:
        self.pipe.close(reset=True)

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        self._on_hangup = on_hangup

    def reject(self) -> None:
        self.deliver(Response.error(400, "indoubt's stand-in cannot serve this request"))

    def _send(self, event: h11.Event) -> None:
        self._unsent += self._parser.send(event) or b""

    def _flush(self, *, then_close: bool = False) -> None:
        data, self._unsent = self._unsent, b""
        self.pipe.send(self._tls.encode(data), then_close=then_close)

    def _receive(self, data: bytes) -> None:
        if not data:
            self._on_hangup()
            return
        try:
            if plain := self._tls.decode(data):
                self._parser.receive_data(plain)
            self._flush()
            self._parse()
        except ssl.SSLError as error:
            self._give_up(f"a TLS handshake that failed ({error.reason}); it must trust the CA in SSL_CERT_FILE")
        except h11.RemoteProtocolError:
            self._give_up("something that is not HTTP/1.1")

    def _parse(self) -> None:
        while not self.pipe.is_closed:
            event = self._parser.next_event()
            if isinstance(event, h11.Request):
                self._head, self._body = event, bytearray()
                if self._parser.they_are_waiting_for_100_continue:
                    self._send(h11.InformationalResponse(status_code=100, headers=[]))
                    self._flush()
            elif isinstance(event, h11.Data):
                self._body += event.data
                if len(self._body) > MAX_MESSAGE_BYTES:
                    self._give_up(f"a body over the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
            elif isinstance(event, h11.EndOfMessage) and self._head is not None:
                headers = {name.decode(): value.decode("latin-1") for name, value in self._head.headers}
                method, target = self._head.method.decode(), self._head.target.decode(errors="replace")
                self._server.handle(self, Request(method, target, headers, bytes(self._body), self._client_port))
            else:
                return

    def _give_up(self, what: str) -> None:
        self._server.on_unreadable(what)
        self.sever()
