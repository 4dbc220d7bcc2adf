"""What a tool call means, whichever transport carried it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from indoubt.history.events import Outbound, ToolCall, ToolReply, Transport
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.commit_observer import Witness
from indoubt.tester.boundaries.effect_store import Desk, Write
from indoubt.tester.contract.model import McpServer
from indoubt.tester.engine.calls import Answer, Call, Done, UnservedError

Message = dict[str, Any]
# Sends the call on. The callback gets the server's response, or None if it died, and what to hand the caller.
Forward = Callable[[Callable[[Message | None, Any], None]], None]

_INTERNAL_ERROR = -32603


def read_message(data: bytes | bytearray) -> Message:
    """Empty for anything that is not a single JSON-RPC message."""
    try:
        message = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        if b'"tools/call"' in data:  # it would reach the server unseen
            raise UnservedError("the agent sent a tool call that is not valid JSON, or has half a character") from None
        return {}
    if isinstance(message, list) and any(isinstance(part, dict) and is_tool_call(part) for part in message):
        raise UnservedError("the agent sent tool calls in a JSON-RPC batch, which cannot be struck one by one")
    return message if isinstance(message, dict) else {}


def is_tool_call(message: Message) -> bool:
    return message.get("method") == "tools/call" and "id" in message and isinstance(message.get("params"), dict)


def injected_error(call: Message, fault: Fault | None) -> tuple[int, bytes]:
    status, text = 500, "Internal error"
    if fault is not None and fault.phase != "after":
        status, text = 503, "The server is unavailable, and the tool was not run. Try again."
    return status, msgspec.json.encode(
        {"jsonrpc": "2.0", "id": call["id"], "error": {"code": _INTERNAL_ERROR, "message": text}}
    )


class Tools:
    def __init__(self, server: McpServer, desk: Desk, witness: Witness) -> None:
        self.desk = desk
        self.witness = witness
        self.relays: set[str] = set()
        self._reads = set(server.reads)

    def note_listing(self, message: Message) -> None:
        """The server itself may declare a tool read-only."""
        with suppress(AttributeError, KeyError, TypeError):
            tools = message["result"]["tools"]
            self._reads |= {tool["name"] for tool in tools if (tool.get("annotations") or {}).get("readOnlyHint")}

    def open(self, call: Message, via: Transport, forward: Forward) -> Call:
        desk, params = self.desk, call["params"]
        arguments = params["arguments"] if isinstance(params.get("arguments"), dict) else {}
        event = ToolCall(desk.service, str(params.get("name")), "read", via=via)
        write = None
        if listed := desk.listed_by(event.route):
            desk.open_lookup(event, listed, arguments)
        elif desk.effect_for(event.route) or event.route not in self._reads | desk.lessons.relays:
            write = desk.open_write(event, arguments, None)
        else:
            event.role = "read" if event.route in self._reads else "relay"
            desk.journal.record(event)

        def perform(done: Done) -> None:
            if write is not None:
                self.witness.expect(write)
            forward(lambda response, raw: done(Answer(raw, self._judge(event, write, response))))

        return Call(event, perform)

    def _judge(self, event: ToolCall, write: Write | None, response: Message | None) -> ToolReply:
        result = (response or {}).get("result")
        if not isinstance(result, dict) or result.get("isError"):
            self.witness.catch_up()
            return ToolReply(event.seq, 500)
        if "task" in result or result.get("resultType") == "task":
            raise UnservedError(f"{event.route} runs as an MCP task, whose outcome is not followed")
        if result.get("resultType") == "input_required":  # not run yet: the client answers, and calls again
            return ToolReply(event.seq, 307)
        if write is None:
            return ToolReply(event.seq, 200, self.witness.shown_in(msgspec.json.encode(result).decode()))
        since = self.desk.journal.events[event.seq :]
        if write.name not in self.desk.effects and any(_is_servers_write(each) for each in since):
            self.relays.add(event.route)
        shows = self.witness.observe(write, True, _value_of(result))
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
