"""A conversation and its next move, in no provider's format."""

import re
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from indoubt.tester.net.http_server import Request, Response

Schema = dict[str, Any]


@dataclass
class Said:
    by_model: bool
    text: str
    is_instruction: bool = False  # the program's, rather than its user's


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
    manner: str = ""  # which of its dialect's ways to answer it asks for

    @property
    def opening(self) -> list[Said]:
        """The instructions, and the first thing that the user said."""
        said = [item for item in self.items if isinstance(item, Said) and not item.by_model]
        return [
            *(each for each in said if each.is_instruction),
            *[each for each in said if not each.is_instruction][:1],
        ]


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

    PATH: re.Pattern[str]

    def read(self, request: Request) -> Conversation: ...

    def find_refusal(self, conversation: Conversation) -> str | None:
        """Why the real API would answer 400."""

    def write(self, conversation: Conversation, move: Move) -> Response: ...

    def error(self, status: int, message: str) -> Response: ...


def find_unpaired(items: list[Item], *, must_adjoin: bool = True) -> ToolUse | ToolResult | None:
    """A tool call with no result, or a result with no call."""
    waiting: dict[str, ToolUse] = {}
    for item in items:
        if isinstance(item, ToolUse):
            waiting[item.id] = item
        elif isinstance(item, ToolResult):
            if waiting.pop(item.call_id, None) is None:
                return item
        elif waiting and must_adjoin and not item.by_model:
            break
    return next(iter(waiting.values()), None)


def with_call_ids(items: list[Item]) -> list[Item]:
    """For a format without ids, in which a result has its tool's name, or nothing, and pairs up by order."""
    waiting: list[ToolUse] = []
    for position, item in enumerate(items):
        if isinstance(item, ToolUse):
            item.id = f"item{position}"
            waiting.append(item)
        elif isinstance(item, ToolResult):
            if use := next((use for use in waiting if item.call_id in (use.name, "")), None):
                waiting.remove(use)
                item.call_id = use.id
        elif not item.by_model:
            waiting.clear()
    return items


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
