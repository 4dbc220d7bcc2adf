"""OpenAI's Chat Completions format, which Azure and many others speak too."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from indoubt.tester.boundaries.model.conversation import (
    Conversation,
    Item,
    Move,
    Said,
    ToolResult,
    ToolUse,
    find_unpaired,
    from_json,
    halves,
    text_of,
    to_json,
)
from indoubt.tester.net.http_server import Request, Response

PATH = re.compile(r"/chat/completions$")
USUAL_PATH = "/chat/completions"


def read(sent: Request) -> Conversation:
    request = msgspec.json.decode(sent.body)
    functions = [tool["function"] for tool in request.get("tools") or () if "function" in tool]
    wanted = request.get("response_format") or {}
    return Conversation(
        model=request.get("model", ""),
        streams=bool(request.get("stream")),
        tools={function["name"]: function.get("parameters") or {} for function in functions},
        items=[item for message in request["messages"] for item in _items(message)],
        output_schema=wanted.get("json_schema", {}).get("schema", {}) if "json" in wanted.get("type", "") else None,
        must_call=request.get("tool_choice") not in (None, "auto", "none"),
        manner=" ".join(
            name
            for name, is_wanted in (
                ("usage", (request.get("stream_options") or {}).get("include_usage")),
                ("azure", "/openai/deployments/" in sent.path),
            )
            if is_wanted
        ),
    )


def find_refusal(conversation: Conversation) -> str | None:
    match find_unpaired(conversation.items):
        case ToolUse(call_id):
            return f"An assistant message with 'tool_calls' must be followed by tool messages. None answers {call_id}"
        case ToolResult():
            return "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'"
    return None


def error(status: int, message: str) -> Response:
    kind = "invalid_request_error" if status == 400 else "server_error"
    return Response.json(status, {"error": {"message": message, "type": kind, "param": None, "code": None}})


def read_reply(body: bytes) -> list[Item]:
    return list(_items(msgspec.json.decode(body)["choices"][0]["message"]))


def _items(message: dict[str, Any]) -> Iterator[Item]:
    text = text_of(message.get("content"))
    if message["role"] == "tool":
        yield ToolResult(message["tool_call_id"], text)
    elif text:
        yield Said(message["role"] == "assistant", text, message["role"] in ("system", "developer"))
    for call in message.get("tool_calls") or ():
        yield ToolUse(call["id"], call["function"]["name"], from_json(call["function"].get("arguments")))


def write(conversation: Conversation, move: Move) -> Response:
    finish = "tool_calls" if move.calls else "stop"
    head = {"id": f"chatcmpl-{move.id}", "created": 1_700_000_000, "model": conversation.model}
    usage = {"usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}}
    if conversation.streams:
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in _deltas(move)]
        chunks: list[dict[str, Any]] = [{"choices": [choice]} for choice in choices]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
        # Each of these has no choice, which many a hand-written reader trips over.
        if "usage" in conversation.manner:
            chunks.append({"choices": [], **usage})
        if "azure" in conversation.manner:
            chunks.insert(0, {"choices": [], "prompt_filter_results": []})
        events = [head | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]
        return Response.events((None, data) for data in [*events, "[DONE]"])
    message: dict[str, Any] = {"role": "assistant", "content": move.text}
    if move.calls:
        message["tool_calls"] = [_call(call, to_json(call.args)) for call in move.calls]
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return Response.json(200, {**head, "object": "chat.completion", "choices": [choice], **usage})


def _call(call: ToolUse, arguments: str) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _deltas(move: Move) -> Iterator[dict[str, Any]]:
    yield {"role": "assistant"}
    yield from ({"content": part} for part in halves(move.text or "") if part)
    for index, call in enumerate(move.calls):
        yield {"tool_calls": [{"index": index, **_call(call, "")}]}
        for part in halves(to_json(call.args)):
            yield {"tool_calls": [{"index": index, "function": {"arguments": part}}]}
