"""The user's own test server in place of the stand-in. The faults strike in front of it."""

from contextlib import closing, suppress
from urllib.parse import urlsplit
lazy import http.client

import msgspec

from indoubt.history.events import HttpReply, HttpRequest
from indoubt.tester.boundaries.commit_observer import CommitObserver
from indoubt.tester.boundaries.effect_store import EffectStore, Write
from indoubt.tester.boundaries.http.keys import KeyPlace
from indoubt.tester.boundaries.http.stand_in import ServiceStandIn
from indoubt.tester.boundaries.http.state import ServiceState
from indoubt.tester.boundaries.http.table import Service
from indoubt.tester.boundaries.outside_commands import PATIENCE_SECONDS
from indoubt.tester.boundaries.payload import Payload
from indoubt.tester.contract.model import Effect
from indoubt.tester.engine.calls import Answer
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Request, Response

_OF_ONE_HOP = ("host", "connection", "keep-alive", "content-length", "transfer-encoding", "accept-encoding", "expect")


class UpstreamStandIn(ServiceStandIn):
    """Passes each request on, and learns from the server what it committed."""

    def __init__(
        self, service: Service, store: EffectStore, state: ServiceState, url: str, observer: CommitObserver
    ) -> None:
        super().__init__(service, store, state)
        self.observer = observer
        self._url = url

    def key_place(self, request: Request, payload: Payload, effect: Effect | None) -> KeyPlace:
        """The real server has the say, so there is nothing to confirm."""
        return super().key_place(request, payload, effect)._replace(is_confirmed=True)

    def answer_write(self, write: Write, request: Request) -> Answer:
        self.observer.expect(write)
        response, body = self._pass_on(request), None
        with suppress(msgspec.DecodeError):
            body = msgspec.json.decode(response.body)
        was_accepted = response.status < 400 and not (isinstance(body, dict) and body.get("ok") is False)
        shows = self.observer.observe(write, was_accepted, body)
        # A refusal inside a 200, or a success that left no effect, is no acceptance.
        return Answer(
            response, HttpReply(write.event.seq, response.status if shows else max(400, response.status), shows)
        )

    def answer_read(self, event: HttpRequest, request: Request, payload: Payload) -> Answer:
        response = self._pass_on(request)
        self.observer.catch_up()
        shows = self.observer.shown_in(response.body.decode(errors="replace")) if response.status < 300 else []
        return Answer(response, HttpReply(event.seq, response.status, shows))

    def _pass_on(self, request: Request) -> Response:
        target = request.path + (f"?{request.query}" if request.query else "")
        return fetch(self._url, request.method, target, request.headers, request.body)


def fetch(base: str, method: str, target: str, headers: dict[str, str], body: bytes) -> Response:
    """One request to a real server. It blocks the reactor, and with it the clock, as a reply that is owed should."""
    url = urlsplit(base)
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    try:
        with closing(kind(url.netloc, timeout=PATIENCE_SECONDS)) as connection:
            connection.request(method, url.path.rstrip("/") + target, body, _end_to_end(headers))
            reply = connection.getresponse()
            return Response(reply.status, reply.read(), _end_to_end(dict(reply.getheaders())))
    except (OSError, http.client.HTTPException) as error:
        raise UnservedError(f"{url.hostname} did not answer {method}: {type(error).__name__}") from None


def _end_to_end(headers: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _OF_ONE_HOP}
