"""OpenAI's Chat Completions format."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from indoubt.world.http import Response
from indoubt.world.model.conversation import Conversation, Move, Said, ToolCall, ToolResult

PATH = "/chat/completions"


class _Function(Struct):
    name: str
    arguments: str = "{}"


class _Tool(Struct):
    id: str = ""
    function: _Function | None = None


class _Message(Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class _Request(Struct):
    messages: list[_Message]
    model: str = ""
    stream: bool | None = None
    tools: list[_Tool] | None = None


def read(body: bytes) -> Conversation:
    request = msgspec.json.decode(body, type=_Request)
    tools = [tool.function.name for tool in request.tools or () if tool.function]
    items = [item for message in request.messages for item in _items(message)]
    return Conversation(request.model, bool(request.stream), tools, items)


def _items(message: _Message) -> Iterator[Said | ToolCall | ToolResult]:
    content = message.content or ""
    text = content if isinstance(content, str) else "".join(str(part.get("text", "")) for part in content)
    if message.role == "tool":
        yield ToolResult(message.tool_call_id or "", text)
    elif text:
        yield Said(message.role == "assistant", text)
    for call in message.tool_calls or ():
        if call.function:
            args = msgspec.json.decode(call.function.arguments or "{}", type=dict[str, Any])
            yield ToolCall(call.id, call.function.name, args)


def write(conversation: Conversation, move: Move) -> Response:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _json(call.args)}}
        for call in move.calls
    ]
    message: dict[str, Any] = {"role": "assistant", "content": move.text}
    finish = "tool_calls" if calls else "stop"
    head = {"id": f"chatcmpl-{move.id}", "created": 1_700_000_000, "model": conversation.model}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    if not conversation.streams:
        choice = {"index": 0, "message": message | ({"tool_calls": calls} if calls else {}), "finish_reason": finish}
        return Response.json(200, head | {"object": "chat.completion", "choices": [choice], "usage": usage})
    deltas = [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas
    ]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": usage})
    lines = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks] + ["[DONE]"]
    return Response(200, "".join(f"data: {line}\n\n" for line in lines).encode(), {"Content-Type": "text/event-stream"})


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
