"""Takes each HTTP request to its boundary, whether a real worker sends it or a recorded one."""

from collections.abc import Callable
from functools import partial

from indoubt.tester.boundaries.base import Accepted, Boundary, HttpHandler
from indoubt.tester.boundaries.http.caller import serve_http
from indoubt.tester.net.http_server import Client, Request
from indoubt.tester.net.pipes import Pipe
from indoubt.tester.probe.protocol import SITE_HEADER
from indoubt.tester.runner.life_recorder import LifeRecorder
from indoubt.tester.runner.notes import Notes


class HttpFront:
    """That of one run."""

    def __init__(
        self, notes: Notes, recorder: Callable[[], LifeRecorder | None], read_output: Callable[[], None]
    ) -> None:
        self._notes, self._recorder, self._read_output = notes, recorder, read_output
        self._handlers: dict[str, HttpHandler] = {}

    def add(self, boundary: Boundary, endpoint: str) -> None:
        if handler := boundary.http_handler(endpoint):
            self._handlers[endpoint] = handler

    def accept(self, boundary: Boundary, endpoint: str, accepted: Accepted) -> Pipe | None:
        """A connection of another kind goes to its boundary whole, and cannot be recorded."""
        if handler := self._handlers.get(endpoint):
            return serve_http(boundary.context, handler.service, accepted, partial(self._take, endpoint, accepted[1]))
        if recorder := self._recorder():
            recorder.give_up()
        return boundary.accept(endpoint, accepted)

    def serve(self, endpoint: str, client: Client, request: Request) -> None:
        self._handlers[endpoint].on_request(client, request)

    def _take(self, endpoint: str, port: int, client: Client, request: Request) -> None:
        self._notes.drain()
        request.site = self._notes.take_site(port, request.headers.pop(SITE_HEADER, None))
        if (recorder := self._recorder()) is None:
            self.serve(endpoint, client, request)
            return
        self._read_output()
        with recorder.sending(endpoint, client, request):
            self.serve(endpoint, client, request)
