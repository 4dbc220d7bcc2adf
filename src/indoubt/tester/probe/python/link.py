"""A worker's two ways to reach the tester: notes that it sends, and questions that wait for an answer."""

from __future__ import annotations

import _socket
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..protocol import Message, decode, encode


class Link:
    """In a fork server nobody is listening, so its notes are dropped."""

    def __init__(self, folder: str, *, is_worker: bool) -> None:
        self._folder, self.is_worker = folder, is_worker
        self.connect()

    def connect(self) -> None:
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        connection.settimeout(None)  # whatever socket.setdefaulttimeout says
        connection.connect(os.path.join(self._folder, "notes"))
        self._notes = inode_of(connection.fileno()), connection.detach()

    def note(self, sent: Message) -> None:
        if not self.is_worker:
            return
        if inode_of(self._notes[1]) != self._notes[0]:  # the agent may close or reuse any descriptor
            self.connect()
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM, 0, self._notes[1])
        try:
            connection.settimeout(None)
            connection.send(encode(sent))  # unlike a write, it is not trapped
        finally:
            connection.detach()

    @contextmanager
    def conversation(self, boundary: str) -> Iterator[Callable[..., Any]]:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
            connection.settimeout(None)
            connection.connect(os.path.join(self._folder, boundary))

            def ask(question: Message, **json_options: Any) -> Any:
                connection.sendall(encode(question, **json_options) + b"\n")
                return decode(answers.readline())

            yield ask


def inode_of(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError:
        return None
