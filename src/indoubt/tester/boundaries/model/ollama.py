"""Ollama's own format, for a chat or for one prompt."""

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
    halves,
    with_call_ids,
)
from indoubt.tester.net.http_server import Request, Response

PATH = re.compile(r"/api/(chat|generate)$")

_ENDING = {"done": True, "done_reason": "stop", "total_duration": 1, "prompt_eval_count": 1, "eval_count": 1}


def read(sent: Request) -> Conversation:
    request = msgspec.json.decode(sent.body)
    prompt = [{"role": role, "content": request.get(name)} for role, name in (("system", "system"), ("user", "prompt"))]
    functions, wanted = [tool["function"] for tool in request.get("tools") or ()], request.get("format")
    return Conversation(
        model=request["model"],
        streams=request.get("stream") is not False,
        tools={function["name"]: function.get("parameters") or {} for function in functions},
        items=with_call_ids([item for message in request.get("messages") or prompt for item in _items(message)]),
        output_schema=wanted if isinstance(wanted, dict) else {} if wanted == "json" else None,
        manner=sent.path.rpartition("/")[2],
    )


def _items(message: dict[str, Any]) -> Iterator[Item]:
    text = message.get("content") or ""
    if message["role"] == "tool":
        yield ToolResult(message.get("tool_name") or message.get("name") or "", text)
    elif text:
        yield Said(message["role"] == "assistant", text, message["role"] == "system")
    for call in message.get("tool_calls") or ():
        yield ToolUse("", call["function"]["name"], call["function"].get("arguments") or {})


def find_refusal(conversation: Conversation) -> str | None:
    return None  # it puts whatever it is given into the model's template


def error(status: int, message: str) -> Response:
    return Response.json(status, {"error": message})


def write(conversation: Conversation, move: Move) -> Response:
    def chunk(text: str, calls: list[ToolUse]) -> dict[str, Any]:
        head = {"model": conversation.model, "created_at": "2023-11-14T22:13:20Z", "done": False}
        if conversation.manner == "generate":
            return head | {"response": text}
        uses = [{"function": {"name": call.name, "arguments": call.args}} for call in calls]
        return head | {"message": {"role": "assistant", "content": text, **({"tool_calls": uses} if uses else {})}}

    if not conversation.streams:
        return Response.json(200, chunk(move.text or "", move.calls) | _ENDING)
    chunks = [chunk(half, []) for half in halves(move.text or "") if half]
    chunks += [chunk("", move.calls)] if move.calls else []
    body = msgspec.json.Encoder().encode_lines([*chunks, chunk("", []) | _ENDING])
    return Response(200, body, {"Content-Type": "application/x-ndjson"})
