"""Writes a script while the agent runs: guessed from its tools' schemas, or recorded from a real model."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from indoubt.tester.boundaries.http.upstream import fetch
from indoubt.tester.boundaries.model.conversation import (
    Conversation,
    Dialect,
    Move,
    Said,
    Schema,
    ToolResult,
    ToolUse,
    from_json,
    to_json,
)
from indoubt.tester.boundaries.model.table import Step
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Request, Response

_FREE_TEXT = re.compile(r"reason|message|note|text|body|comment|summary|description|subject|content", re.IGNORECASE)


@dataclass
class Recording:
    """A real model, and how much of it may be used."""

    url: str
    openai_key: str
    anthropic_key: str
    max_calls: int
    calls: int = 0

    @property
    def calls_left(self) -> int:
        return self.max_calls - self.calls


class ModelAuthor:
    """Answers one run's model calls, and keeps each answer as a step."""

    def __init__(self, recording: Recording | None) -> None:
        self.steps: list[Step] = []
        self._recording = recording

    def answer(self, dialect: Dialect, request: Request, conversation: Conversation) -> tuple[Move, Response]:
        if self._recording is None:
            move = self._guess(conversation)
            response = dialect.write(conversation, move)
        else:
            move, response = self._record(self._recording, dialect, request, conversation)
        self.steps.append(_as_step(conversation, move))
        return move, response

    def _guess(self, conversation: Conversation) -> Move:
        """Call each tool once, then finish."""
        serial = str(len(self.steps))
        prompt = " ".join(item.text for item in conversation.items if isinstance(item, Said) and not item.by_model)
        used = {item.name for item in conversation.items if isinstance(item, ToolUse)}
        output_tool = _output_tool(conversation)
        waiting = [name for name in conversation.tools if name not in used and not name.startswith("transfer_to_")]
        if name := next((name for name in waiting if name != output_tool), output_tool):
            call = ToolUse(f"call_{serial}", name, _example(conversation.tools[name], "", prompt))
            return Move(serial, calls=[call], is_final=name == output_tool)
        schema = conversation.output_schema
        return Move(serial, "Done." if schema is None else to_json(_example(schema, "", prompt)))

    def _record(
        self, recording: Recording, dialect: Dialect, request: Request, conversation: Conversation
    ) -> tuple[Move, Response]:
        if recording.calls_left == 0:
            raise UnservedError(f"the recording stopped at its cap of {recording.max_calls} model calls")
        body = msgspec.json.decode(request.body) | {"stream": False}
        body.pop("stream_options", None)
        key = {"x-api-key": recording.anthropic_key} if "x-api-key" in request.headers else {}
        headers = request.headers | (key or {"authorization": f"Bearer {recording.openai_key}"})
        base = recording.url.rstrip("/")
        path = dialect.PATH.removeprefix("/v1") if base.endswith("/v1") else dialect.PATH
        recording.calls += 1  # a call that fails counts against the cap too
        reply = fetch(base, "POST", path, headers, msgspec.json.encode(body))
        if reply.status != 200:
            raise UnservedError(f"the real model answered {reply.status}; check the URL and the API key")
        items = [item for item in dialect.read_reply(reply.body) if not isinstance(item, ToolResult)]
        move = Move(re.sub(r"^\w+?[_-]", "", str(msgspec.json.decode(reply.body).get("id", ""))))
        move.text = "".join(item.text for item in items if isinstance(item, Said)) or None
        move.calls = [item for item in items if isinstance(item, ToolUse)]
        move.is_final = [call.name for call in move.calls] == [_output_tool(conversation)]
        return move, dialect.write(conversation, move) if conversation.streams else reply


def _output_tool(conversation: Conversation) -> str | None:
    """PydanticAI names it final_result, and LangChain after the schema's class."""
    named = (name for name in conversation.tools if name.startswith("final_result"))
    classes = (name for name in conversation.tools if conversation.must_call and name[:1].isupper())
    return next(named, None) or next(classes, None)


def _as_step(conversation: Conversation, move: Move) -> Step:
    if move.is_final:
        return Step(output=move.calls[0].args)
    if not move.calls:
        is_json = conversation.output_schema is not None and (move.text or "").startswith("{")
        return Step(output=from_json(move.text)) if is_json else Step(say=move.text or "Done.")
    calls = [
        Step(
            tool=call.name,
            args=call.args,
            reword=[name for name, value in call.args.items() if isinstance(value, str) and _FREE_TEXT.search(name)],
        )
        for call in move.calls
    ]
    return calls[0] if len(calls) == 1 else Step(parallel=calls)


def _example(schema: Schema, name: str, prompt: str, root: Schema | None = None, depth: int = 0) -> Any:
    """A value that fits, taken from the user's words where they offer one."""
    root = root or schema
    if "$ref" in schema:
        schema = root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
    schema = next((option for option in schema.get("anyOf", ()) if option.get("type") != "null"), schema)
    for stated in (schema.get("examples"), schema.get("enum"), [schema.get("const")], [schema.get("default")]):
        if stated and stated[0] is not None:
            return stated[0]
    kind = schema.get("type", "string" if name else "object")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object" or "$ref" in schema:
        fields = schema.get("properties", {}) if depth < 5 else {}
        return {
            key: _example(fields[key], key, prompt, root, depth + 1)
            for key in schema.get("required", ())
            if key in fields
        }
    if kind == "array":
        return [_example(schema.get("items", {}), name, prompt, root, depth + 1)] if depth < 5 else []
    if kind in ("integer", "number"):
        number = re.search(r"(?<![\w-])\d{1,9}\b", prompt)
        return int(number[0]) if number else 1
    if kind == "boolean":
        return True
    if re.search(r"mail|^to$|recipient", name):
        address = re.search(r"[\w.+-]+@[\w.-]*\w", prompt)
        return address[0] if address else "customer@example.com"
    identifier = re.search(r"\b[A-Za-z]+[-_]\w*\d\w*", prompt)
    return f"Some {name}." if _FREE_TEXT.search(name) else identifier[0] if identifier else f"{name}-1"
