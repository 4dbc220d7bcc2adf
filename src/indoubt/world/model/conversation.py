"""A conversation and its next move, in no provider's format."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Said:
    by_model: bool
    text: str


@dataclass
class ToolCall:
    id: str
    name: str
    args: dict[str, Any]


@dataclass
class ToolResult:
    call_id: str
    text: str


@dataclass
class Conversation:
    model: str
    streams: bool
    tools: list[str]
    items: list[Said | ToolCall | ToolResult]


@dataclass
class Move:
    id: str
    text: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    gives_up: bool = False
