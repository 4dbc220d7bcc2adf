"""Limits on connections: how long one may say nothing, how long its head may be, and how many there may be."""

import asyncio
import logging
import math
import re
import socket
import time
from contextlib import suppress
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from indoubt.server.log import log_now_and_then

MAX_CONNECTIONS = 10_000
MAX_HEAD_BYTES = 64 * 1024
HEAD_SECONDS, IDLE_SECONDS = 10.0, 60.0

_SWEEP_SECONDS = 1.0
_SHARE_OF_FILES = 0.5  # the rest is for the database, and for connections that arrive before others have closed


def find_room() -> int:
    """For connections, once this process may open as many files as the system lets it."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = math.ceil(MAX_CONNECTIONS / _SHARE_OF_FILES)
        if 0 <= soft < needed:
            soft = needed if hard < 0 else min(needed, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
            return int(soft * _SHARE_OF_FILES)
    return MAX_CONNECTIONS


class Waiting:
    """The connections of one server that have no request in hand. Those that have waited longest come first."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.deadlines: dict[BoundedProtocol, float] = {}
        self._sweep: asyncio.TimerHandle | None = None

    def add(self, connection: BoundedProtocol, seconds: float) -> None:
        self.deadlines[connection] = min(self.deadlines.get(connection, math.inf), time.monotonic() + seconds)
        self._sweep = self._sweep or connection.loop.call_later(_SWEEP_SECONDS, self._close_late, connection.loop)

    def make_room(self) -> None:
        """A new connection is waiting too, and so is the one to go if all the others are at work."""
        log_now_and_then(logging.WARNING, f"there are {self.room:,} connections, so the longest idle ones are closed")
        self._close(next(iter(self.deadlines)))

    def _close_late(self, loop: asyncio.AbstractEventLoop) -> None:
        now = time.monotonic()
        for connection in [connection for connection, deadline in self.deadlines.items() if deadline <= now]:
            self._close(connection)
        self._sweep = loop.call_later(_SWEEP_SECONDS, self._close_late, loop) if self.deadlines else None

    def _close(self, connection: BoundedProtocol) -> None:
        del self.deadlines[connection]
        connection.connections.discard(connection)
        connection.transport.abort()  # closing would wait for a client that reads nothing


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn times only the wait between two requests, and httptools keeps a head however long it grows."""

    waiting: ClassVar[Waiting]
    _head_bytes: int | None = 0

    def connection_made(self, transport: Any) -> None:
        # asyncio's own loop leaves it off for a socket made as ours is, and each reply would wait 40 ms.
        with suppress(OSError):  # the client has gone already
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().connection_made(transport)
        self.waiting.add(self, HEAD_SECONDS)
        if len(self.connections) > self.waiting.room:
            self.waiting.make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self.waiting.deadlines.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        data = bytes(data)
        if len(data) > MAX_HEAD_BYTES and self._head_bytes is not None:
            for part in (data[:MAX_HEAD_BYTES], data[MAX_HEAD_BYTES:]):
                if not self.transport.is_closing():
                    self.data_received(part)
            return
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if b"pgrade:" in data:  # on an offer of HTTP/2, as from `curl --http2`, httptools drops the body
                head, *rest = data.partition(b"\r\n\r\n")
                data = b"".join([re.sub(rb"(?i)\nupgrade:", b"\nDeclined-Upgrade:", head), *rest])
        super().data_received(data)
        if (self._head_bytes or 0) >= MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's head is larger than the limit of {MAX_HEAD_BYTES // 1024} KiB.")
        elif self._head_bytes and self in self.waiting.deadlines:
            self.waiting.add(self, HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self.waiting.deadlines.pop(self, None)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self.waiting.add(self, IDLE_SECONDS)
        super().on_response_complete()


def bounded_protocol(room: int) -> type[BoundedProtocol]:
    """uvicorn makes each connection from a class, so each server gets one of its own."""
    return type("Protocol", (BoundedProtocol,), {"waiting": Waiting(room)})
