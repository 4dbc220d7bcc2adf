"""OpenAI's Responses format."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from indoubt.tester.boundaries.model import chat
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
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Request, Response

PATH = re.compile(r"/responses$")
USUAL_PATH = "/responses"

_Event = tuple[str, dict[str, Any]]

error = chat.error


def read(sent: Request) -> Conversation:
    request = msgspec.json.decode(sent.body)
    if request.get("conversation"):
        raise UnservedError("the model stand-in keeps no Conversations; it does follow previous_response_id")
    given = request.get("input") or []
    entries = [{"role": "user", "content": given}] if isinstance(given, str) else given
    previous = request.get("previous_response_id")
    instructions = [Said(False, request["instructions"], True)] if request.get("instructions") else []
    wanted = (request.get("text") or {}).get("format") or {}
    return Conversation(
        model=request.get("model", ""),
        streams=bool(request.get("stream")),
        tools={tool["name"]: tool.get("parameters") or {} for tool in request.get("tools") or () if "name" in tool},
        items=[*instructions, *(item for entry in entries for item in _items(entry))],
        output_schema=wanted.get("schema", {}) if "json" in wanted.get("type", "") else None,
        must_call=request.get("tool_choice") not in (None, "auto", "none"),
        is_kept=request.get("store") is not False,
        previous=previous and previous.removeprefix("resp_"),
    )


def find_refusal(conversation: Conversation) -> str | None:
    match find_unpaired(conversation.items, must_adjoin=False):
        case ToolUse(call_id):
            return f"No tool output found for function call {call_id}."
        case ToolResult(call_id):
            return f"No tool call found for function call output with call_id {call_id}."
    return None


def read_reply(body: bytes) -> list[Item]:
    return [item for entry in msgspec.json.decode(body)["output"] for item in _items(entry)]


def _items(entry: dict[str, Any]) -> Iterator[Item]:
    if entry.get("type") == "function_call":
        yield ToolUse(entry["call_id"], entry["name"], from_json(entry.get("arguments")))
    elif entry.get("type") == "function_call_output":
        yield ToolResult(entry["call_id"], text_of(entry.get("output")))
    elif entry.get("type") == "item_reference":
        # The server keeps each item, so a client may send only its id. Ours say what they were.
        if entry["id"].startswith("fc_"):
            yield ToolUse(entry["id"].removeprefix("fc_"), "", {})
        elif not entry["id"].startswith("msg_"):
            raise UnservedError("the model stand-in cannot follow an item_reference; have the agent send whole items")
    elif "role" in entry and (text := text_of(entry.get("content"))):
        yield Said(entry["role"] == "assistant", text, entry["role"] in ("system", "developer"))


def write(conversation: Conversation, move: Move) -> Response:
    output: list[dict[str, Any]] = []
    if move.text is not None:
        content = [{"type": "output_text", "text": move.text, "annotations": [], "logprobs": []}]
        output.append({"type": "message", "id": f"msg_{move.id}", "role": "assistant", "content": content})
    for call in move.calls:
        fields = {"id": f"fc_{call.id}", "call_id": call.id, "name": call.name, "arguments": to_json(call.args)}
        output.append({"type": "function_call", **fields})
    response = {
        "id": f"resp_{move.id}",
        "object": "response",
        "created_at": 1_700_000_000,
        "model": conversation.model,
        "status": "completed",
        "output": [item | {"status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 1,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 1,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 2,
        },
    }
    if not conversation.streams:
        return Response.json(200, response)
    events = ((f"response.{name}", fields) for name, fields in _events(response))
    return Response.events(
        (name, {"type": name, "sequence_number": number, **fields}) for number, (name, fields) in enumerate(events)
    )


def _events(response: dict[str, Any]) -> Iterator[_Event]:
    begun: dict[str, Any] = response | {"status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        is_message = item["type"] == "message"
        empty = {**item, "status": "in_progress", "content" if is_message else "arguments": [] if is_message else ""}
        yield "output_item.added", {"output_index": index, "item": empty}
        place = {"item_id": item["id"], "output_index": index}
        yield from _text_events(item["content"][0], place) if is_message else _argument_events(item, place)
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": response}


def _text_events(part: dict[str, Any], place: dict[str, Any]) -> Iterator[_Event]:
    place = place | {"content_index": 0}
    yield "content_part.added", place | {"part": part | {"text": ""}}
    yield from (("output_text.delta", place | {"delta": half, "logprobs": []}) for half in halves(part["text"]))
    yield "output_text.done", place | {"text": part["text"], "logprobs": []}
    yield "content_part.done", place | {"part": part}


def _argument_events(call: dict[str, Any], place: dict[str, Any]) -> Iterator[_Event]:
    yield from (("function_call_arguments.delta", place | {"delta": half}) for half in halves(call["arguments"]))
    yield "function_call_arguments.done", place | {"arguments": call["arguments"], "name": call["name"]}
