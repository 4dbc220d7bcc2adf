"""How each fault looks to a client that calls a tool over HTTP."""

from collections.abc import Callable

from indoubt.history.events import AnyEvent
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.http.caller import HttpCaller
from indoubt.tester.boundaries.mcp.tools import Message, error_response, render_reply
from indoubt.tester.engine.calls import Call
from indoubt.tester.faults import Sees
from indoubt.tester.net.http_server import Client, Response


class HttpToolCaller:
    def __init__(self, connection: Client, message: Message) -> None:
        self.http, self.message = HttpCaller(connection), message

    def deliver(self, response: bytes) -> None:
        self._answer(response)

    def render(self, call: Call, sees: Sees, fault: Fault) -> AnyEvent | None:
        if sees == "server_death":
            self.kill_server()
            self.disconnect()
            return None
        response, reply = render_reply(self.message, call, sees, fault)
        self._answer(response)
        return reply

    def kill_server(self) -> None:
        """A stand-in has none."""

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        self.http.withhold(on_hangup)

    def disconnect(self) -> None:
        self.http.disconnect()

    def reject(self) -> None:
        self._answer(error_response(self.message))

    def _answer(self, body: bytes) -> None:
        self.http.deliver(Response(200, body, {"Content-Type": "application/json"}))
