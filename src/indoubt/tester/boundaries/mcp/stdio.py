"""MCP over stdio: one JSON-RPC message a line, between the agent's pipes and a real server's."""

from collections.abc import Callable
from dataclasses import dataclass

from indoubt.history.events import AnyEvent
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.mcp.tools import (
    Message,
    OnResponse,
    Tools,
    error_response,
    is_tool_call,
    read_message,
    render_reply,
)
from indoubt.tester.engine.calls import Call
from indoubt.tester.faults import Sees
from indoubt.tester.net.pipes import Lines, Pipe


class StdioSession:
    """One agent's pipes, joined to one server's."""

    def __init__(
        self, tools: Tools, agent: tuple[int, int], server: tuple[int, int], stop_server: Callable[[], None]
    ) -> None:
        self.agent = Pipe(tools.context.reactor, *agent, Lines(self._from_agent))
        self.withheld: dict[str, Callable[[], None]] = {}
        self._server = Pipe(tools.context.reactor, *server, Lines(self._from_server))
        self._tools = tools
        self._stop_server = stop_server
        self._awaited: dict[str, OnResponse] = {}

    def forward(self, message: Message, line: bytes, on_response: OnResponse) -> None:
        self._awaited[repr(message["id"])] = on_response
        self._server.send(line + b"\n")

    def close(self) -> None:
        self._server.close()
        self.agent.close()
        self._stop_server()
        while self._awaited:
            with self._tools.boundary.serving(self._tools.name):
                self._awaited.popitem()[1](None, b"")
        while self.withheld:
            self.withheld.popitem()[1]()

    def _from_agent(self, line: bytes | None) -> None:
        if line is None:
            if not self._awaited:  # otherwise what the server is doing must still be seen
                self.close()
            return
        with self._tools.boundary.serving(self._tools.name):
            message = read_message(line)
            if is_tool_call(message):
                self._tools.submit(message, "stdio", _Caller(self, message, line))
                return
            if message.get("method") == "notifications/cancelled":
                self.withheld.pop(repr((message.get("params") or {}).get("requestId")), lambda: None)()
            self._server.send(line + b"\n")

    def _from_server(self, line: bytes | None) -> None:
        if line is None:
            self.close()
            return
        with self._tools.boundary.serving(self._tools.name):
            message = read_message(line)
            self._tools.note_listing(message)
            if "method" not in message and (on_response := self._awaited.pop(repr(message.get("id")), None)):
                on_response(message, line)
            else:
                self.agent.send(line + b"\n")
        if self.agent.is_closed and not self._awaited:
            self.close()


@dataclass
class _Caller:
    session: StdioSession
    message: Message
    line: bytes

    def forward(self, on_response: OnResponse) -> None:
        self.session.forward(self.message, self.line, on_response)

    def deliver(self, response: bytes) -> None:
        self.session.agent.send(response + b"\n")

    def render(self, call: Call, sees: Sees, fault: Fault) -> AnyEvent | None:
        if sees == "server_death":
            self.session.close()
            return None
        response, reply = render_reply(self.message, call, sees, fault)
        self.deliver(response)
        return reply

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        self.session.withheld[repr(self.message["id"])] = on_hangup

    def disconnect(self) -> None:
        self.session.close()

    def reject(self) -> None:
        self.deliver(error_response(self.message))
