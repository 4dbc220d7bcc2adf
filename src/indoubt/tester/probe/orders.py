"""The part of the protocol that only a sandbox's first process speaks, and the channel that carries it."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from .protocol import Message, decode, encode, message

MAX_DESCRIPTORS = 253  # the kernel's limit for one message


@message
class Open(NamedTuple):
    """Set the sandbox up. It answers Opened, with the listeners attached, or Refused."""

    folder: str
    seen_folder: str  # where its processes find that folder
    workdir: str
    namespaces: bool
    overlays: list[str]
    hosts: dict[str, str]
    allowed_sockets: list[str]
    writable: list[str]
    resolver_port: int
    ports: list[int]


@message
class Opened(NamedTuple):
    version: int
    pid: int


@message
class Refused(NamedTuple):
    reason: str


@message
class InstallFilter(NamedTuple):
    """It answers FilterInstalled, with the descriptor on which the trapped calls arrive, or Refused."""

    seccomp_call: int
    program: str  # in hexadecimal


@message
class FilterInstalled(NamedTuple):
    pass


@message
class Configure(NamedTuple):
    variables: dict[str, str]
    server_variables: dict[str, str] | None  # beyond those, if it is to be a fork server


@message
class Preload(NamedTuple):
    tasks: list[Any]


@message
class Preloaded(NamedTuple):
    left_a_thread: str | None  # the library that did, after which no fork is safe


@message
class Copy(NamedTuple):
    """Fork into the first process of another sandbox, which takes its orders on the attached channel."""


@message
class MakeSocket(NamedTuple):
    pass


@message
class SocketMade(NamedTuple):
    pass


@message
class StartProcess(NamedTuple):
    """Attached are its stdout and stderr, with or without stdin before them."""

    command: list[str]
    entry: dict[str, Any] | None  # what a fork runs instead of the command
    variables: dict[str, str]
    hash_seed: str
    is_helper: bool
    folder: str | None


@message
class ProcessStarted(NamedTuple):
    pid: int


@message
class ProcessEnded(NamedTuple):
    pid: int
    code: int
    cpu_seconds: float
    leftovers: int


class Channel:
    """Messages over a Unix socket, some with descriptors attached."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unread = b""
        self._descriptors: list[int] = []

    def send(self, sent: Message, descriptors: Sequence[int] = ()) -> None:
        # One read may span two messages, so each says how many of the descriptors are its own.
        data = b"%d %s\n" % (len(descriptors), encode(sent))
        if descriptors:
            data = data[socket.send_fds(self.socket, [data], descriptors) :]
        if data:
            self.socket.sendall(data)

    def receive(self) -> tuple[Any, list[int]]:
        """The next message. Raises EOFError once the other side is gone."""
        while not self.has_message():
            self.read()
        line, _, self._unread = self._unread.partition(b"\n")
        count, _, data = line.partition(b" ")
        descriptors, self._descriptors = self._descriptors[: int(count)], self._descriptors[int(count) :]
        return decode(data), descriptors

    def read(self) -> None:
        data, attached, _, _ = socket.recv_fds(self.socket, 1 << 16, MAX_DESCRIPTORS)
        if not data:
            raise EOFError
        self._unread += data
        self._descriptors += attached

    def has_message(self) -> bool:
        return b"\n" in self._unread
