"""What a tool call means, whichever transport carried it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import msgspec

from indoubt.history.events import AnyEvent, Outbound, ToolCall, ToolReply, Transport
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.base import Boundary, Caller, Done
from indoubt.tester.boundaries.commit_observer import CommitObserver, ObserverState
from indoubt.tester.boundaries.effect_store import EffectStore, Write
from indoubt.tester.boundaries.mcp.table import McpServer
from indoubt.tester.boundaries.records import Records
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.errors import UnservedError
from indoubt.tester.faults import CallType, Sees

OVER_STDIO = CallType(
    "tool.call",
    frozenset({"silence", "error", "server_death", "denial", "garbage"}),
    {"after": (None,), "before": (None,)},
    via="stdio",
)
OVER_HTTP = replace(OVER_STDIO, renders=OVER_STDIO.renders | {"disconnect"}, via="http")

Message = dict[str, Any]
OnResponse = Callable[[Message | None, Any], None]  # the response, or None if the server died; and what to hand on

_INTERNAL_ERROR = -32603


def read_message(data: bytes | bytearray) -> Message:
    """Empty for anything that is not a single JSON-RPC message."""
    try:
        message = msgspec.json.decode(data)
    except ValueError, RecursionError:
        if b'"tools/call"' in data:  # it would reach the server unseen
            raise UnservedError("the agent sent a tool call that is not valid JSON, or has half a character") from None
        return {}
    if isinstance(message, list) and any(isinstance(part, dict) and is_tool_call(part) for part in message):
        raise UnservedError("the agent sent tool calls in a JSON-RPC batch, which cannot be struck one by one")
    return message if isinstance(message, dict) else {}


def is_tool_call(message: Message) -> bool:
    return message.get("method") == "tools/call" and "id" in message and isinstance(message.get("params"), dict)


class McpCaller(Caller, Protocol):
    def forward(self, on_response: OnResponse) -> None:
        """Send the call on to the real server."""


def render_reply(message: Message, call: Call, sees: Sees, fault: Fault) -> tuple[bytes, AnyEvent]:
    """What the agent is told, and the same for the history."""
    if sees == "garbage":
        result = {"content": [{"type": "text", "text": "\x00 <invalid output"}], "resultType": "complete"}
        return _response(message, result=result), ToolReply(call.event.seq, 502, call.shows)
    if sees == "denial":
        status, text = 403, "Permission denied. The tool was not run."
    elif fault.phase == "after":
        status, text = 500, "Internal error"
    else:
        status, text = 503, "The server is unavailable, and the tool was not run. Try again."
    return error_response(message, text), ToolReply(call.event.seq, status)


def error_response(message: Message, text: str = "Internal error") -> bytes:
    return _response(message, error={"code": _INTERNAL_ERROR, "message": text})


def _response(message: Message, **outcome: object) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", "id": message["id"], **outcome})


@dataclass
class ToolsState:
    records: Records = field(default_factory=Records)
    observer: ObserverState = field(default_factory=ObserverState)
    reads: set[str] = field(default_factory=set)


class Tools:
    """The tools of one server."""

    def __init__(
        self, name: str, server: McpServer, boundary: Boundary, state: ToolsState, lister: Callable[[], bytes] | None
    ) -> None:
        self.name, self.boundary, self.context = name, boundary, boundary.context
        self._store = EffectStore(name, self.context, state.records)
        self.observer = CommitObserver(self._store, state.observer, lister)
        self._reads = state.reads
        self._reads.update(server.reads)
        self._callers: dict[Call, McpCaller] = {}

    def note_listing(self, message: Message) -> None:
        """The server itself may declare a tool read-only."""
        with suppress(AttributeError, KeyError, TypeError):
            tools = message["result"]["tools"]
            self._reads |= {tool["name"] for tool in tools if (tool.get("annotations") or {}).get("readOnlyHint")}

    def submit(self, message: Message, via: Transport, caller: McpCaller) -> None:
        self.boundary.submit(self.name, caller, lambda: self._open(message["params"], via, caller))

    def perform(self, call: Call, done: Done) -> None:
        event = call.event
        assert isinstance(event, ToolCall)
        if call.request is not None:
            self.observer.expect(call.request)
        forward = self._callers.pop(call).forward
        forward(lambda response, raw: done(Answer(raw, self._judge(event, call.request, response))))

    def _open(self, params: Message, via: Transport, caller: McpCaller) -> Call:
        store = self._store
        arguments = params["arguments"] if isinstance(params.get("arguments"), dict) else {}
        event = ToolCall(self.name, str(params.get("name")), "read", via=via)
        call = Call(OVER_STDIO if via == "stdio" else OVER_HTTP, event, self.name)
        if listed := store.listed_by(event.route):
            store.describe_lookup(event, listed, arguments)
        elif store.effect_for(event.route) or event.route not in self._reads | self.context.calibration.relays:
            call.request = store.describe_write(event, arguments)
        elif event.route not in self._reads:
            event.role = "relay"
        self._callers[call] = caller
        return call

    def _judge(self, event: ToolCall, write: Write | None, response: Message | None) -> ToolReply:
        result = (response or {}).get("result")
        if not isinstance(result, dict) or result.get("isError"):
            self.observer.catch_up()
            return ToolReply(event.seq, 500)
        if "task" in result or result.get("resultType") == "task":
            raise UnservedError(f"{event.route} runs as an MCP task, whose outcome is not followed")
        if result.get("resultType") == "input_required":  # not run yet: the client answers, and calls again
            return ToolReply(event.seq, 307)
        if write is None:
            return ToolReply(event.seq, 200, self.observer.shown_in(msgspec.json.encode(result).decode()))
        since = self.context.journal.events[event.seq :]
        if write.name not in self._store.effects and any(_is_servers_write(each) for each in since):
            self.context.observations.relays.add(event.route)
        shows = self.observer.observe(write, True, _value_of(result))
        return ToolReply(event.seq, 200 if shows else 400, shows)


def _is_servers_write(event: object) -> bool:
    return isinstance(event, Outbound) and event.role == "write" and getattr(event, "via", "function") == "function"


def _value_of(result: Message) -> Any:
    with suppress(msgspec.DecodeError, LookupError, TypeError):
        value = result.get("structuredContent") or {"result": result["content"][0]["text"]}
        # The SDK wraps whatever a tool returns that is not declared as an object.
        value = value["result"] if list(value) == ["result"] else value
        return msgspec.json.decode(value) if isinstance(value, str) else value
    return None
