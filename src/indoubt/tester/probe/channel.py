"""The line between the runner and a keeper: JSON objects, some with descriptors attached."""

from __future__ import annotations

import json
import socket
from collections.abc import Sequence
from typing import Any

MAX_DESCRIPTORS = 253  # the kernel's limit for one message


class Channel:
    def __init__(self, line: socket.socket) -> None:
        self.line = line
        self._unread = b""
        self._descriptors: list[int] = []

    def send(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        data = json.dumps([message, len(descriptors)]).encode() + b"\n"
        if descriptors:
            data = data[socket.send_fds(self.line, [data], descriptors) :]
        if data:
            self.line.sendall(data)

    def receive(self) -> tuple[dict[str, Any], list[int]]:
        """The next message. Raises EOFError once the other side is gone."""
        while not self.has_message():
            data, attached, _, _ = socket.recv_fds(self.line, 1 << 16, MAX_DESCRIPTORS)
            if not data:
                raise EOFError
            self._unread += data
            self._descriptors += attached
        text, _, self._unread = self._unread.partition(b"\n")
        # One read may span two messages, so each says how many of the descriptors are its own.
        message, count = json.loads(text)
        descriptors, self._descriptors = self._descriptors[:count], self._descriptors[count:]
        return message, descriptors

    def has_message(self) -> bool:
        return b"\n" in self._unread
