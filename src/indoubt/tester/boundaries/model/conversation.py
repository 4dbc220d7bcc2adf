"""A conversation and its next move, in no provider's format."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from indoubt.tester.net.http_server import Response

Schema = dict[str, Any]


@dataclass
class Said:
    by_model: bool
    text: str


@dataclass
class ToolUse:
    id: str
    name: str
    args: dict[str, Any]


@dataclass
class ToolResult:
    call_id: str
    text: str
    is_error: bool = False


Item = Said | ToolUse | ToolResult


@dataclass
class Conversation:
    model: str
    streams: bool
    tools: dict[str, Schema]
    items: list[Item]
    output_schema: Schema | None = None  # the final answer is to be JSON text of this shape
    must_call: bool = False
    is_kept: bool = False  # by the server, so that a later request need send only what is new
    previous: str | None = None  # an earlier reply, whose conversation this one goes on with


@dataclass
class Move:
    id: str
    text: str | None = None
    calls: list[ToolUse] = field(default_factory=list)
    gives_up: bool = False
    is_final: bool = False  # its call is to the tool that takes the structured output

    @property
    def items(self) -> list[Item]:
        return [*([Said(True, self.text)] if self.text else []), *self.calls]


class Dialect(Protocol):
    """A module that speaks one provider's format."""

    PATH: str

    def read(self, body: bytes) -> Conversation: ...

    def read_reply(self, body: bytes) -> list[Item]: ...

    def write(self, conversation: Conversation, move: Move) -> Response: ...


def text_of(content: object) -> str:
    """Content is text, or a list of parts of which some are."""
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def from_json(arguments: str | None) -> dict[str, Any]:
    return msgspec.json.decode(arguments or "{}", type=dict[str, Any])


def halves(text: str) -> list[str]:
    """Streamed in two, so that a client which fails to join deltas shows it."""
    return [text[: len(text) // 2], text[len(text) // 2 :]]
