"""MCP over streamable HTTP. Responses stream through untouched, except that a tool's result is held for the wire."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.mcp.tools import Message, Tools, injected_error, is_tool_call, read_message
from indoubt.tester.engine.engine import Wire
from indoubt.tester.net.http_client import Exchange
from indoubt.tester.net.http_server import Connection, Request, Response
from indoubt.tester.net.reactor import Reactor


class RealServer(Protocol):
    address: str

    def connect(self, then: Callable[[socket.socket], None]) -> None:
        """Start it if it is not running, and wait until it listens."""

    def kill(self) -> None: ...


class StreamableProxy:
    def __init__(self, reactor: Reactor, wire: Wire, tools: Tools, server: RealServer) -> None:
        self._reactor = reactor
        self._wire = wire
        self._tools = tools
        self._server = server

    def handle(self, connection: Connection, request: Request) -> None:
        # The server checks the Host header against its own address.
        request = replace(request, headers=request.headers | {"host": self._server.address})
        name = self._tools.desk.service
        with self._wire.serving(name, connection):
            call = read_message(request.body)
            if not is_tool_call(call):
                self._relay(connection, request, None, None)
                return

            def forward(on_response: Callable[[Message | None, Any], None]) -> None:
                self._relay(connection, request, call, on_response)

            caller = _Caller(connection, call, self._server)
            self._wire.serve(name, caller, lambda: self._tools.open(call, "http", forward))

    def _relay(
        self,
        connection: Connection,
        request: Request,
        call: Message | None,
        on_response: Callable[[Message | None, Any], None] | None,
    ) -> None:
        held = bytearray()
        exchanges: list[Exchange] = []

        def on_progress(data: bytes) -> None:
            nonlocal on_response
            (exchange,) = exchanges
            held.extend(data)
            messages = _messages(exchange.body)
            for message in messages:
                self._tools.note_listing(message)
            responses = [each for each in messages if call and "method" not in each and each.get("id") == call["id"]]
            if call is None or (not responses and any("method" in each for each in messages)):
                # The server's own requests, such as for the user's consent, must reach the client first.
                connection.pipe.send(bytes(held), then_close=exchange.pipe.is_closed)
                held.clear()
            if on_response is not None and exchange.pipe.is_closed:
                finish, on_response = on_response, None
                with self._wire.serving(self._tools.desk.service):
                    finish(responses[0] if responses else None, bytes(held))

        def on_connected(line: socket.socket) -> None:
            exchanges.append(Exchange(self._reactor, line, request, on_progress))
            if call is None:
                connection.withhold(exchanges[0].pipe.close)

        self._server.connect(on_connected)


def _messages(body: bytearray) -> list[Message]:
    """The body is one JSON message, or server-sent events that each hold one."""
    if body.lstrip()[:1] == b"{":
        return [read_message(body)]
    return [read_message(line[5:]) for line in body.splitlines() if line.startswith(b"data:")]


@dataclass
class _Caller:
    connection: Connection
    call: Message
    server: RealServer

    def deliver(self, response: bytes) -> None:
        self.connection.pipe.send(response, then_close=True)

    def refuse(self, fault: Fault | None) -> int:
        status, error = injected_error(self.call, fault)
        self.connection.deliver(Response(200, error, {"Content-Type": "application/json"}))
        return status

    def sever(self, fault: Fault | None) -> None:
        if fault is not None and fault.kind == "server_crash":
            self.server.kill()
        self.connection.sever()

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        self.connection.withhold(on_hangup)

    def reject(self) -> None:
        self.refuse(None)
