"""Anthropic's Messages format, also as Bedrock and Vertex serve it."""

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
    halves,
    text_of,
    to_json,
)
from indoubt.tester.boundaries.model.event_stream import event_stream
from indoubt.tester.net.http_server import Request, Response

PATH = re.compile(r"/v1/messages$|:(streamR|r)awPredict$|^/model/.*anthropic.*/invoke(-with-response-stream)?$")
USUAL_PATH = "/v1/messages"


def read(sent: Request) -> Conversation:
    request = msgspec.json.decode(sent.body)
    system = [Said(False, text, True)] if (text := text_of(request.get("system"))) else []
    wanted = (request.get("output_config") or {}).get("format") or request.get("output_format")
    return Conversation(
        model=request.get("model", ""),
        streams=bool(request.get("stream")) or sent.path.endswith("-stream"),
        tools={tool["name"]: tool.get("input_schema") or {} for tool in request.get("tools") or () if "name" in tool},
        items=[*system, *(item for message in request["messages"] for item in _items(message))],
        output_schema=wanted.get("schema", {}) if wanted else None,
        must_call=(request.get("tool_choice") or {}).get("type") in ("any", "tool"),
        is_kept=bool(request.get("thread")),
        previous=(request.get("thread") or {}).get("previous_message_id", "").removeprefix("msg_"),
        manner="bedrock" if sent.path.startswith("/model/") else "",
    )


def find_refusal(conversation: Conversation) -> str | None:
    match find_unpaired(conversation.items):
        case ToolUse(call_id):
            return f"`tool_use` ids were found without `tool_result` blocks immediately after: {call_id}"
        case ToolResult(call_id):
            return f"unexpected `tool_use_id` found in `tool_result` blocks: {call_id}"
    return None


def error(status: int, message: str) -> Response:
    kind = "invalid_request_error" if status == 400 else "api_error"
    return Response.json(status, {"type": "error", "error": {"type": kind, "message": message}})


def read_reply(body: bytes) -> list[Item]:
    return list(_items(msgspec.json.decode(body)))


def _items(message: dict[str, Any]) -> Iterator[Item]:
    blocks = message["content"] if isinstance(message["content"], list) else []
    results = [block for block in blocks if block.get("type") == "tool_result"]
    for block in results:
        yield ToolResult(block["tool_use_id"], text_of(block.get("content")), bool(block.get("is_error")))
    # Text beside a tool's result is the framework's, not the user asking again.
    if not results and (text := text_of(message["content"])):
        yield Said(message["role"] == "assistant", text)
    yield from (
        ToolUse(block["id"], block["name"], block["input"]) for block in blocks if block.get("type") == "tool_use"
    )


def write(conversation: Conversation, move: Move) -> Response:
    content: list[dict[str, Any]] = [{"type": "text", "text": move.text}] if move.text is not None else []
    content += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.args} for call in move.calls]
    message = {
        "id": f"msg_{move.id}",
        "type": "message",
        "role": "assistant",
        "model": conversation.model,
        "content": content,
        "stop_reason": "tool_use" if move.calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
    if not conversation.streams:
        return Response.json(200, message)
    events = [(name, {"type": name, **fields}) for name, fields in _events(message)]
    if conversation.manner == "bedrock":
        return event_stream(("chunk", {"bytes": msgspec.json.encode(event)}) for _, event in events)
    return Response.events(events)


def _events(message: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "message_start", {"message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        is_text = block["type"] == "text"
        yield (
            "content_block_start",
            {"index": index, "content_block": {**block, "text": ""} if is_text else {**block, "input": {}}},
        )
        for half in halves(block["text"] if is_text else to_json(block["input"])):
            delta = (
                {"type": "text_delta", "text": half} if is_text else {"type": "input_json_delta", "partial_json": half}
            )
            yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield "message_delta", {"delta": ending, "usage": {"output_tokens": 1}}
    yield "message_stop", {}
