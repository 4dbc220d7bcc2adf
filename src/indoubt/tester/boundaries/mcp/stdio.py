"""MCP over stdio: one JSON-RPC message a line, between the agent's pipes and a real server's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.mcp.tools import Message, Tools, injected_error, is_tool_call, read_message
from indoubt.tester.engine.engine import Wire
from indoubt.tester.net.pipes import Lines, Pipe
from indoubt.tester.net.reactor import Reactor


class StdioSession:
    def __init__(
        self,
        reactor: Reactor,
        wire: Wire,
        tools: Tools,
        agent: tuple[int, int],
        server: tuple[int, int],
        stop_server: Callable[[], None],
    ) -> None:
        self.agent = Pipe(reactor, *agent, Lines(self._from_agent))
        self.withheld: dict[str, Callable[[], None]] = {}
        self._server = Pipe(reactor, *server, Lines(self._from_server))
        self._wire = wire
        self._tools = tools
        self._stop_server = stop_server
        self._awaited: dict[str, Callable[[Message | None, Any], None]] = {}

    def close(self) -> None:
        self._server.close()
        self.agent.close()
        self._stop_server()
        while self._awaited:
            with self._wire.serving(self._tools.desk.service):
                self._awaited.popitem()[1](None, b"")
        while self.withheld:
            self.withheld.popitem()[1]()

    def _from_agent(self, line: bytes | None) -> None:
        if line is None:
            if not self._awaited:  # otherwise what the server is doing must still be seen
                self.close()
            return
        with self._wire.serving(self._tools.desk.service):
            message = read_message(line)
            if is_tool_call(message):
                self._call(message, line)
                return
            if message.get("method") == "notifications/cancelled":
                self.withheld.pop(repr((message.get("params") or {}).get("requestId")), lambda: None)()
            self._server.send(line + b"\n")

    def _call(self, call: Message, line: bytes) -> None:
        def forward(on_response: Callable[[Message | None, Any], None]) -> None:
            self._awaited[repr(call["id"])] = on_response
            self._server.send(line + b"\n")

        self._wire.serve(
            self._tools.desk.service, _Caller(self, call), lambda: self._tools.open(call, "stdio", forward)
        )

    def _from_server(self, line: bytes | None) -> None:
        if line is None:
            self.close()
            return
        with self._wire.serving(self._tools.desk.service):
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
    call: Message

    def deliver(self, response: bytes) -> None:
        self.session.agent.send(response + b"\n")

    def refuse(self, fault: Fault | None) -> int:
        status, error = injected_error(self.call, fault)
        self.deliver(error)
        return status

    def sever(self, fault: Fault | None) -> None:
        self.session.close()

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        self.session.withheld[repr(self.call["id"])] = on_hangup

    def reject(self) -> None:
        self.refuse(None)
