"""MCP over streamable HTTP. Responses stream through untouched, except that a tool's result is held for the engine."""

import socket
from dataclasses import replace
from urllib.parse import urlsplit

from indoubt.tester.boundaries.http.caller import HttpCaller
from indoubt.tester.boundaries.mcp.http_caller import HttpToolCaller
from indoubt.tester.boundaries.mcp.table import McpServer
from indoubt.tester.boundaries.mcp.tools import (
    Message,
    OnResponse,
    Tools,
    is_tool_call,
    read_message,
)
from indoubt.tester.net.http_client import Exchange
from indoubt.tester.net.http_server import Connection, Request
from indoubt.tester.sandbox.processes import Process


class StreamableProxy:
    """Stands in front of one real server, which it starts when that is first needed, and again after a crash."""

    def __init__(self, tools: Tools, server: McpServer) -> None:
        self._tools, self._command, self._url = tools, server.command, urlsplit(server.url or "")
        self._process: Process | None = None

    @property
    def has_died(self) -> bool:
        return self._process is not None and self._process.code is not None

    def handle(self, connection: Connection, request: Request) -> None:
        # The server checks the Host header against its own address.
        request = replace(request, headers=request.headers | {"host": self._url.netloc})
        with self._tools.boundary.serving(self._tools.name, HttpCaller(connection)):
            message = read_message(request.body)
            if is_tool_call(message):
                self._tools.submit(message, "http", _Caller(self, connection, request, message))
            else:
                self.pass_on(connection, request, None, None)

    def kill_server(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            self._tools.context.helpers.processes.stop(process)

    def pass_on(
        self, connection: Connection, request: Request, call: Message | None, on_response: OnResponse | None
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
                with self._tools.boundary.serving(self._tools.name):
                    finish(responses[0] if responses else None, bytes(held))

        def on_connected(to_server: socket.socket) -> None:
            exchanges.append(Exchange(self._tools.context.reactor, to_server, request, on_progress))
            if call is None:
                connection.on_hangup = exchanges[0].pipe.close

        helpers, port = self._tools.context.helpers, self._url.port or 80
        if self._process is None or self.has_died:
            self._process = helpers.start_helper(self._command, [], {"PORT": str(port)})
        helpers.dialer.connect(port, self._process, on_connected)


def _messages(body: bytearray) -> list[Message]:
    """The body is one JSON message, or server-sent events that each hold one."""
    if body.lstrip()[:1] == b"{":
        return [read_message(body)]
    return [read_message(line[5:]) for line in body.splitlines() if line.startswith(b"data:")]


class _Caller(HttpToolCaller):
    def __init__(self, proxy: StreamableProxy, connection: Connection, request: Request, message: Message) -> None:
        super().__init__(connection, message)
        self._proxy, self._connection, self._request = proxy, connection, request

    def forward(self, on_response: OnResponse) -> None:
        self._proxy.pass_on(self._connection, self._request, self.message, on_response)

    def deliver(self, response: bytes) -> None:
        """The real server's own bytes."""
        self._connection.pipe.send(response, then_close=True)

    def kill_server(self) -> None:
        self._proxy.kill_server()
