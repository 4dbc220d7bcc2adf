"""Stands in for an MCP server that runs elsewhere. Its tools commit and answer as a service's stand-in does."""

import re
from typing import Any

import msgspec

from indoubt.history.events import ToolCall, ToolReply
from indoubt.tester.boundaries.base import Boundary
from indoubt.tester.boundaries.effect_store import EffectStore, Write
from indoubt.tester.boundaries.http.caller import HttpCaller
from indoubt.tester.boundaries.mcp.http_caller import HttpToolCaller
from indoubt.tester.boundaries.mcp.table import McpServer
from indoubt.tester.boundaries.mcp.tools import (
    OVER_HTTP,
    Message,
    ToolsState,
    is_tool_call,
    read_message,
)
from indoubt.tester.boundaries.templates import fill
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Client, Request, Response

_NO_SUCH_METHOD = -32601
_EMPTY_LISTS = {
    "resources/list": "resources",
    "prompts/list": "prompts",
    "resources/templates/list": "resourceTemplates",
}
_READING = re.compile(r"(?!.*(?i:create|update|delete|send|mark))(get|list|search|find|read|fetch)([_A-Z-]|$)")


class HostedServer:
    def __init__(self, name: str, server: McpServer, boundary: Boundary, state: ToolsState) -> None:
        self._name, self._server, self._boundary = name, server, boundary
        self._store = EffectStore(name, boundary.context, state.records)
        self._tools = server.tools if isinstance(server.tools, list) else []
        hinted = (tool["name"] for tool in self._tools if (tool.get("annotations") or {}).get("readOnlyHint"))
        self._reads = {*server.reads, *hinted}

    def handle(self, connection: Client, request: Request) -> None:
        with self._boundary.serving(self._name, HttpCaller(connection)):
            if request.method == "GET" and request.path.endswith("/sse"):
                raise UnservedError(f"the stand-in for {self._name} speaks streamable HTTP, and not the older SSE")
            message = read_message(request.body)
            if is_tool_call(message):
                self._boundary.submit(self._name, HttpToolCaller(connection, message), lambda: self._open(message))
            elif request.method != "POST":
                connection.respond(Response(405, b""))
            else:
                connection.respond(
                    Response.json(200, self._answer_plainly(message)) if "id" in message else Response(202, b"")
                )

    def answer(self, call: Call) -> Answer:
        message, asked = call.request
        event, store = call.event, self._store
        assert isinstance(event, ToolCall)
        value: Any
        if isinstance(asked, Write):
            record = store.earlier(asked) or store.commit(asked)
            value, shows = store.render(record), [record.id]
        elif event.role == "lookup":
            value, shows = store.look_up(event, asked)
        else:
            value, shows = {}, []
        if event.route in self._server.replies:
            value = fill(self._server.replies[event.route], asked.payload if isinstance(asked, Write) else asked)
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        result = {"content": [{"type": "text", "text": text}], "isError": False}
        result |= {"structuredContent": value} if isinstance(value, dict) else {}
        return Answer(msgspec.json.encode(_reply(message, result=result)), ToolReply(event.seq, 200, shows))

    def _open(self, message: Message) -> Call:
        params, store = message["params"], self._store
        asked: Any = params["arguments"] if isinstance(params.get("arguments"), dict) else {}
        event = ToolCall(self._name, str(params.get("name")), "read", via="http")
        is_read = event.route in self._reads or (store.all_writes_count and _READING.match(event.route))
        if listed := store.listed_by(event.route):
            store.describe_lookup(event, listed, asked)
        elif store.effect_for(event.route) or not is_read:
            asked = store.describe_write(event, asked)
        return Call(OVER_HTTP, event, self._name, (message, asked))

    def _answer_plainly(self, message: Message) -> Message:
        method = message.get("method")
        if method == "initialize":
            version = (message.get("params") or {}).get("protocolVersion")
            about = {"name": self._name, "version": "1"}
            return _reply(
                message, result={"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}
            )
        if method == "tools/list":
            # A client would check each result against its tool's output schema, which a made-up one does not fit.
            tools = [
                {"inputSchema": {"type": "object"}} | {key: tool[key] for key in tool if key != "outputSchema"}
                for tool in self._tools
            ]
            return _reply(message, result={"tools": tools})
        if method == "ping" or method in _EMPTY_LISTS:
            return _reply(message, result={_EMPTY_LISTS[method]: []} if method in _EMPTY_LISTS else {})
        return _reply(message, error={"code": _NO_SUCH_METHOD, "message": "Method not found"})


def _reply(message: Message, **outcome: object) -> Message:
    return {"jsonrpc": "2.0", "id": message["id"], **outcome}
