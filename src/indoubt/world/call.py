"""What passes between a stand-in and the world that puts faults around it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from indoubt.history.events import HttpReply, HttpRequest, ModelReply, ModelRequest
from indoubt.world.http import Response


@dataclass
class Answer:
    response: Response
    event: HttpReply | ModelReply  # recorded only if the response is really sent


@dataclass
class Call:
    """A request that has been recorded and not yet acted on."""

    event: HttpRequest | ModelRequest
    perform: Callable[[], Answer]
    commits: bool = False
    settle: float | None = None


@dataclass
class Lessons:
    """What the clean runs taught. Without them, all fields count and every tool result is a success."""

    volatile_fields: dict[str, frozenset[str]] = field(default_factory=dict)
    good_results: dict[str, set[str]] | None = None


@dataclass
class Sighting:
    """A write's raw values, kept in memory so that clean runs can be compared, and never stored."""

    effect: str
    fields: dict[str, object]
    key: str | None


class UnservedError(Exception):
    """A stand-in cannot answer as the real thing would. The message says which contract lines would let it."""
