"""How each fault looks to an HTTP client."""

from collections.abc import Callable

from indoubt.history.events import AnyEvent, HttpReply
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.base import Accepted, RunContext
from indoubt.tester.engine.calls import Call
from indoubt.tester.faults import Sees
from indoubt.tester.net.http_server import Client, Connection, Request, Response
from indoubt.tester.net.pipes import Pipe

_RETRY_LATER = (503, 429)
_GARBAGE = Response(200, b"<html>Bad gat", {"Content-Type": "application/json"})
_REFUSAL = Response.json(200, {"ok": False, "error": "the request was refused"})
_BARE_503 = Response(503, b"upstream connect error or disconnect/reset before headers", {"Content-Type": "text/plain"})
_STATUSES: dict[Sees, int] = {"garbage": 200, "refusal": 200, "in_flight": 409}


class HttpCaller:
    """The client of one request."""

    def __init__(
        self,
        connection: Client,
        error: Callable[[int, str], Response] = Response.error,
        on_error: Callable[[Call, int], None] | None = None,
    ) -> None:
        """`error` gives a failure in the service's own form."""
        self.connection, self._error, self._on_error = connection, error, on_error
        self.refusal: Response | None = None  # in the service's own form

    def deliver(self, response: Response) -> None:
        self.connection.respond(response)

    def render(self, call: Call, sees: Sees, fault: Fault) -> AnyEvent | None:
        if sees == "half_answer" and call.answer is not None:
            self.deliver(call.answer.response.cut_in_half())
            return None
        status = _STATUSES.get(sees) or call.type.error_status(fault) or 500
        if (status, fault.phase) == (503, "after"):
            self.deliver(_BARE_503)
            return HttpReply(call.event.seq, status, is_bare=True)
        if sees == "garbage":
            response = _GARBAGE
        elif sees == "refusal":
            response = self.refusal or _REFUSAL
        elif sees == "in_flight":
            response = self._error(status, "a request with this idempotency key is still in flight")
        else:
            response = self._error(status, "the service could not handle the request")
        if status in _RETRY_LATER and response.status in _RETRY_LATER:
            response.headers.setdefault("Retry-After", "1")
        if self._on_error is not None:
            self._on_error(call, status)
        self.deliver(response)
        # A 2xx whose body cannot be read is still the service's word that the write was applied.
        shows = call.shows if response.status < 300 else []
        return HttpReply(call.event.seq, response.status, shows, response.status < 300 and not shows)

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        self.connection.on_hangup = on_hangup

    def disconnect(self) -> None:
        self.connection.cut()

    def reject(self) -> None:
        self.deliver(self._error(400, "indoubt's stand-in cannot serve this request"))


def serve_http(
    context: RunContext, service: str, accepted: Accepted, on_request: Callable[[Connection, Request], None]
) -> Pipe:
    def on_unreadable(what: str) -> None:
        context.report_unserved(service, f"the agent sent {service} {what}")

    return Connection(context.reactor, accepted[0], on_request, on_unreadable, context.tls).pipe
