"""Google's generateContent format, for the Gemini API and for Vertex."""

import re
from collections.abc import Iterator
from itertools import pairwise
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
    text_of,
    to_json,
    with_call_ids,
)
from indoubt.tester.net.http_server import Request, Response

PATH = re.compile(r"/([^/]+):(streamG|g)enerateContent$")

_UNPAIRED = "unpaired"
_USAGE = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
_STATUSES = {400: "INVALID_ARGUMENT", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}


def read(sent: Request) -> Conversation:
    request = msgspec.json.decode(sent.body)
    turns = _listed(request["contents"])
    declared = [each for tool in _listed(request.get("tools")) for each in _get(tool, "functionDeclarations") or ()]
    settings = _get(request, "generationConfig") or {}
    instruction = text_of(_listed((_get(request, "systemInstruction") or {}).get("parts")))
    calling = _get(_get(request, "toolConfig") or {}, "functionCallingConfig") or {}
    wants_json = _get(settings, "responseMimeType") == "application/json"
    counts = [(len(_parts(turn, "functionCall")), len(_parts(turn, "functionResponse"))) for turn in _merged(turns)]
    is_unpaired = any(results not in (0, calls) for (calls, _), (_, results) in pairwise([(0, 0), *counts]))
    return Conversation(
        model=sent.path.rpartition("/")[2].partition(":")[0],
        streams=":stream" in sent.path,
        tools={each["name"]: _get(each, "parametersJsonSchema") or each.get("parameters") or {} for each in declared},
        items=with_call_ids(
            [*([Said(False, instruction, True)] if instruction else []), *(i for turn in turns for i in _items(turn))]
        ),
        output_schema=(_get(settings, "responseJsonSchema") or _get(settings, "responseSchema") or {})
        if wants_json
        else None,
        must_call=str(calling.get("mode")).upper() == "ANY",
        manner=_UNPAIRED if is_unpaired else "events" if "alt=sse" in sent.query else "",
    )


def _get(table: dict[str, Any], name: str) -> Any:
    """Google takes each name in either spelling."""
    return table.get(name) or table.get(re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _parts(turn: dict[str, Any], kind: str) -> list[Any]:
    return [found for part in _listed(turn.get("parts")) if (found := _get(part, kind))]


def _merged(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A client may keep each chunk of a stream as a turn of its own."""
    merged: list[dict[str, Any]] = []
    for turn in turns:
        if merged and merged[-1].get("role") == turn.get("role") == "model":
            turn = {"role": "model", "parts": [*_listed(merged.pop().get("parts")), *_listed(turn.get("parts"))]}  # noqa: PLW2901
        merged.append(turn)
    return merged


def _items(turn: dict[str, Any]) -> Iterator[Item]:
    results = _parts(turn, "functionResponse")
    yield from (ToolResult(result["name"], to_json(result.get("response"))) for result in results)
    if not results and (text := "".join(_parts(turn, "text"))):
        yield Said(turn.get("role") == "model", text)
    yield from (ToolUse("", call["name"], call.get("args") or {}) for call in _parts(turn, "functionCall"))


def find_refusal(conversation: Conversation) -> str | None:
    if conversation.manner == _UNPAIRED:
        return "Please ensure that the number of function response parts is equal to the number of function call parts."
    return None


def error(status: int, message: str) -> Response:
    return Response.json(
        status, {"error": {"code": status, "message": message, "status": _STATUSES.get(status, "INTERNAL")}}
    )


def write(conversation: Conversation, move: Move) -> Response:
    def reply(parts: list[dict[str, Any]], **ending: str) -> dict[str, Any]:
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **ending}
        head = {"modelVersion": conversation.model, "responseId": move.id}
        return {"candidates": [candidate], "usageMetadata": _USAGE, **head}

    calls = [{"functionCall": {"name": call.name, "args": call.args}} for call in move.calls]
    texts = [] if move.text is None else halves(move.text) if conversation.streams else [move.text]
    chunks = [reply([{"text": text}]) for text in texts[:-1]]
    chunks.append(reply([*({"text": text} for text in texts[-1:]), *calls], finishReason="STOP"))
    if conversation.manner == "events":
        return Response.events((None, chunk) for chunk in chunks)
    return Response.json(200, chunks if conversation.streams else chunks[0])
