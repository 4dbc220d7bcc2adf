"""An HTTP/1.1 server whose connections can be cut or left hanging at will."""

import functools
import socket
import ssl
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from urllib.parse import urlsplit

import h11
import msgspec

from indoubt.tester.net.pipes import MAX_MESSAGE_BYTES, Pipe
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.net.tls import MaybeTls

_END = h11.EndOfMessage()
_REASONS = {status.value: status.phrase for status in HTTPStatus}


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes
    site: str | None = None  # the line of the user's code that sent it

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
    def json(cls, status: int, value: object, headers: dict[str, str] | None = None) -> Response:
        return cls(status, msgspec.json.encode(value), {"Content-Type": "application/json", **(headers or {})})

    @classmethod
    def events(cls, events: Iterable[tuple[str | None, object]]) -> Response:
        """Server-sent events, each a name and its JSON. Text is sent as it is."""
        body = b"".join(
            (b"event: %s\n" % name.encode() if name else b"")
            + b"data: %s\n\n" % (data.encode() if isinstance(data, str) else msgspec.json.encode(data))
            for name, data in events
        )
        return cls(200, body, {"Content-Type": "text/event-stream"})

    def cut_in_half(self) -> Response:
        return replace(self, is_cut=True)

    @classmethod
    def error(cls, status: int, message: str, headers: dict[str, str] | None = None) -> Response:
        return cls.json(status, {"error": {"type": "api_error", "message": message}}, headers)


@functools.lru_cache(maxsize=1024)
def _head(status: int, headers: tuple[tuple[str, str], ...]) -> h11.Response:
    return h11.Response(status_code=status, headers=list(headers), reason=_REASONS.get(status, ""))


Listener = Callable[[Response | None], None]  # None for a cut connection


class Client:
    """Whoever has sent a request. This one has no connection, and only its listener hears the answer."""

    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener
        self.on_hangup: Callable[[], None] = lambda: None

    @property
    def is_gone(self) -> bool:
        return False

    def respond(self, response: Response) -> None:
        if self.listener is not None:
            self.listener(response)

    def cut(self) -> None:
        if self.listener is not None:
            self.listener(None)


class Connection(Client):
    """One client's connection. Each request goes to `on_request`, which answers it whenever it likes."""

    def __init__(
        self,
        reactor: Reactor,
        connection: socket.socket,
        on_request: Callable[[Connection, Request], None],
        on_unreadable: Callable[[str], None],
        tls: Callable[[], ssl.SSLContext] | None = None,
    ) -> None:
        super().__init__()
        self.pipe = Pipe.over(reactor, connection, self._receive)
        self._on_request, self._on_unreadable = on_request, on_unreadable
        self._tls = MaybeTls(tls)
        self._parser = h11.Connection(h11.SERVER)
        self._head: h11.Request | None = None
        self._body = bytearray()
        self._unsent = b""

    @property
    def is_gone(self) -> bool:
        return self.pipe.is_closed

    def cut(self) -> None:
        super().cut()
        self.pipe.close(reset=True)

    def respond(self, response: Response) -> None:
        super().respond(response)
        has_body = response.status not in (204, 304) and not (self._head and self._head.method == b"HEAD")
        body = response.body if has_body else b""
        # A stream has no length, so only its missing last chunk shows that it was cut.
        size = len(response.body) if response.status == 200 else len(body)  # a HEAD is told what a GET would get
        length = [] if response.is_cut else [("Content-Length", str(size))]
        self._send(_head(response.status, (*response.headers.items(), *length)))
        self._send(h11.Data(body[: len(body) // 2] if response.is_cut else body))
        if not response.is_cut:
            self._send(_END)
        goes_on = self._parser.our_state is h11.DONE and self._parser.their_state is h11.DONE
        self._flush(then_close=not goes_on)
        if goes_on:
            self._parser.start_next_cycle()

    def _send(self, event: h11.Event) -> None:
        self._unsent += self._parser.send(event) or b""

    def _flush(self, *, then_close: bool = False) -> None:
        data, self._unsent = self._unsent, b""
        self.pipe.send(self._tls.encode(data), then_close=then_close)

    def _receive(self, data: bytes) -> None:
        if not data:
            self.on_hangup()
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
                self._on_request(self, Request(method, target, headers, bytes(self._body)))
            else:
                return

    def _give_up(self, what: str) -> None:
        self._on_unreadable(what)
        self.pipe.close(reset=True)
