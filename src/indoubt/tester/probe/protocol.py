"""Every message between the tester and a process in the sandbox. Both sides import this one file.

A message travels as a JSON list: its class's name, and then its fields.
"""

from __future__ import annotations

import json
from typing import Any, Literal, NamedTuple, TypeVar

VERSION = 1
SETTINGS_VARIABLE = "INDOUBT_PROBE"
BYTECODE_VARIABLE = "INDOUBT_BYTECODE"
HAND_OVER_VARIABLE = "INDOUBT_HAND_OVER"  # where a Python that a wrapper starts is to ask for a fork
HELPER_VARIABLE = "INDOUBT_HELPER"  # set in a process that serves the agent, rather than being it
NODE_SITES_VARIABLE = "INDOUBT_NODE_SITES"
SITE_HEADER = "indoubt-site"  # by which Node's probe names the line behind a request
# In the unused upper half of connect's length, it tells the filter that the probe has checked the address itself.
# A spare argument would not do: its register would still hold the mark at the next call.
CHECKED_MARK = 0x1D0B7C4E

Message = tuple[Any, ...]
_Kind = TypeVar("_Kind", bound=type)
_kinds: dict[str, type] = {}


def message(kind: _Kind) -> _Kind:
    _kinds[kind.__name__] = kind
    return kind


def encode(sent: Message, **json_options: Any) -> bytes:
    return json.dumps([type(sent).__name__, *sent], **json_options).encode()


def decode(data: bytes | str) -> Any:
    name, *fields = json.loads(data)
    return _kinds[name](*fields)


@message
class Settings(NamedTuple):
    """What every Python process in the sandbox finds in its environment."""

    folder: str  # the sandbox's own, which holds the sockets and the clock
    project: str
    workdir: str  # the run's view of the project
    has_clock: bool
    entry_packages: list[str]
    authority: str | None
    hosts: list[str]
    connect_call: int | None
    stand_in_ports: list[int]
    functions: list[str] = []
    framework_hooks: list[str] = []
    stdio_servers: dict[str, str] = {}
    relay: list[str] = []


# Notes: a worker sends each as a datagram, and goes on.


@message
class Hello(NamedTuple):
    """The handshake, and the first note of each Python process. The hooks that it promises follow one by one."""

    version: int


@message
class HookAttached(NamedTuple):
    name: str


@message
class FunctionMissing(NamedTuple):
    path: str
    neighbours: list[str]


@message
class Waiting(NamedTuple):
    """A thread is blocked until its deadline, when the tester writes to this pipe."""

    pid: int
    descriptor: int
    pipe: int  # the inode
    deadline: float


@message
class Woke(NamedTuple):
    pipe: int


@message
class CallSite(NamedTuple):
    """The line of the user's code that is behind the connection from this port."""

    port: int
    site: str


@message
class SourceLoaded(NamedTuple):
    path: str


@message
class Preloadable(NamedTuple):
    """An import, or other work that a fork server can do once for all its workers."""

    task: list[Any]


@message
class NotPreloadable(NamedTuple):
    library: str
    reason: str


@message
class StaleFork(NamedTuple):
    """This worker would have loaded the library otherwise than its parent did, and so ends at once."""

    library: str
    reason: str


@message
class UndeclaredServer(NamedTuple):
    """The MCP SDK has started a server that the contract does not name."""

    command: list[str]


# Questions: a worker sends each on a connection to the boundary that it concerns, and waits for an answer.


@message
class FunctionCalled(NamedTuple):
    function: str
    arguments: dict[str, Any]
    site: str | None


@message
class FunctionEnded(NamedTuple):
    has_returned: bool
    is_true: bool


@message
class CheckpointWriting(NamedTuple):
    id: str
    task: str
    parent: str | None
    is_subgraph: bool


@message
class CheckpointWritten(NamedTuple):
    pass


@message
class CheckpointRead(NamedTuple):
    pass


@message
class SubgraphStarted(NamedTuple):
    pass


@message
class BranchEnded(NamedTuple):
    branch: str
    state: Literal["succeeded", "failed", "timed_out"]
    siblings: list[str]


@message
class ServerWanted(NamedTuple):
    """From the relay, with the agent's pipes attached."""

    name: str
    folder: str
    variables: dict[str, str]


@message
class PythonStarted(NamedTuple):
    """By a wrapper. Its three streams are attached."""

    executable: str
    path: list[str]


# Answers.


@message
class Proceed(NamedTuple):
    """Go on as if the probe were not there."""


@message
class Return(NamedTuple):
    value: Any


@message
class Raise(NamedTuple):
    exception: str  # its dotted path
    prefers_librarys: bool = False  # the same failure as the function's own library raises it, if that is known


@message
class Damaged(NamedTuple):
    """The checkpoint that was just read is to look as this fault leaves it."""

    kind: str
