"""Amazon Bedrock's Converse format."""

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
from indoubt.tester.boundaries.model.event_stream import event_stream
from indoubt.tester.net.http_server import Request, Response

PATH = re.compile(r"/model/(.+)/converse(-stream)?$")

_COSTS = {"usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2}, "metrics": {"latencyMs": 1}}
_ERRORS = {400: "ValidationException", 429: "ThrottlingException", 503: "ServiceUnavailableException"}


def read(sent: Request) -> Conversation:
    request = msgspec.json.decode(sent.body)
    settings = request.get("toolConfig") or {}
    specs = [tool["toolSpec"] for tool in settings.get("tools", ()) if "toolSpec" in tool]
    system = [Said(False, text, True)] if (text := text_of(request.get("system"))) else []
    wanted = request.get("outputConfig", {}).get("textFormat", {}).get("structure", {}).get("jsonSchema")
    return Conversation(
        model="",
        streams=sent.path.endswith("-stream"),
        tools={spec["name"]: spec["inputSchema"]["json"] for spec in specs},
        items=[*system, *(item for message in request.get("messages", ()) for item in _items(message))],
        output_schema=wanted and from_json(wanted["schema"]),
        must_call=not {"any", "tool"}.isdisjoint(settings.get("toolChoice", ())),
    )


def _items(message: dict[str, Any]) -> Iterator[Item]:
    results = [block["toolResult"] for block in message["content"] if "toolResult" in block]
    for result in results:
        text = "".join(to_json(part["json"]) if "json" in part else part.get("text", "") for part in result["content"])
        yield ToolResult(result["toolUseId"], text, result.get("status") == "error")
    if not results and (text := text_of(message["content"])):
        yield Said(message["role"] == "assistant", text)
    for use in (block["toolUse"] for block in message["content"] if "toolUse" in block):
        yield ToolUse(use["toolUseId"], use["name"], use["input"])


def find_refusal(conversation: Conversation) -> str | None:
    match find_unpaired(conversation.items):
        case ToolUse(call_id):
            return f"Expected toolResult blocks for the following Ids: {call_id}"
        case ToolResult():
            return "The number of toolResult blocks exceeds the number of toolUse blocks of previous turn."
    if not conversation.tools and any(isinstance(item, ToolUse) for item in conversation.items):
        return "The toolConfig field must be defined when using toolUse and toolResult content blocks."
    return None


def error(status: int, message: str) -> Response:
    return Response.json(
        status, {"message": message}, {"x-amzn-ErrorType": _ERRORS.get(status, "InternalServerException")}
    )


def write(conversation: Conversation, move: Move) -> Response:
    ending = {"stopReason": "tool_use" if move.calls else "end_turn"}
    if conversation.streams:
        start = "messageStart", {"role": "assistant"}
        return event_stream([start, *_block_events(move), ("messageStop", ending), ("metadata", _COSTS)])
    content: list[dict[str, Any]] = [] if move.text is None else [{"text": move.text}]
    content += [{"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.args}} for call in move.calls]
    return Response.json(200, {"output": {"message": {"role": "assistant", "content": content}}, **ending, **_COSTS})


def _block_events(move: Move) -> Iterator[tuple[str, dict[str, Any]]]:
    for index, item in enumerate(move.items):
        place, deltas = {"contentBlockIndex": index}, list[dict[str, Any]]()
        if isinstance(item, ToolUse):
            yield "contentBlockStart", {**place, "start": {"toolUse": {"toolUseId": item.id, "name": item.name}}}
            deltas += [{"toolUse": {"input": half}} for half in halves(to_json(item.args))]
        else:
            deltas += [{"text": half} for half in halves(item.text)]
        yield from (("contentBlockDelta", {**place, "delta": delta}) for delta in deltas)
        yield "contentBlockStop", place
