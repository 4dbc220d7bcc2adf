"""What passes between a stand-in and the wire that puts faults around it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from indoubt.history.events import HttpReply, HttpRequest, ModelReply, ModelRequest, ToolCall, ToolReply
from indoubt.history.schedule import Fault


@dataclass
class Answer:
    response: Any  # in whatever form the caller takes
    event: HttpReply | ToolReply | ModelReply  # recorded only if the response is really sent


Done = Callable[[Answer], None]


@dataclass
class Call:
    """A request that has been recorded and not yet acted on."""

    event: HttpRequest | ToolCall | ModelRequest
    perform: Callable[[Done], None]  # a stand-in answers at once, and a real server when it is ready
    settle: float | None = None
    max_attempts: int | None = None
    stale: Callable[[], Answer] | None = None  # what a lookup answers while it lags behind

    @classmethod
    def at_once(cls, event: HttpRequest | ToolCall | ModelRequest, answer: Callable[[], Answer]) -> "Call":
        return cls(event, lambda done: done(answer()))

    @property
    def commits(self) -> bool:
        return not isinstance(self.event, ModelRequest) and self.event.role not in ("lookup", "read")


class Caller(Protocol):
    """The agent's end of one call."""

    def deliver(self, response: Any) -> None: ...

    def refuse(self, fault: Fault) -> int:
        """Send an injected error or a misleading answer, and return its status."""

    def sever(self, fault: Fault | None) -> None:
        """Break the connection."""

    def withhold(self, on_hangup: Callable[[], None]) -> None: ...

    def reject(self) -> None:
        """The stand-in cannot serve this."""


@dataclass
class Lessons:
    """What the clean runs taught. Without them, all fields count and every tool result is a success."""

    volatile_fields: dict[str, frozenset[str]] = field(default_factory=dict)
    good_results: dict[str, set[str]] | None = None
    relays: frozenset[str] = frozenset()


@dataclass
class Sighting:
    """A write's raw values, kept in memory so that clean runs can be compared, and never stored."""

    effect: str
    fields: dict[str, object]
    key: str | None


class UnservedError(Exception):
    """A stand-in cannot answer as the real thing would. The message says which contract lines would let it."""
