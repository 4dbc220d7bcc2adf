"""Bytes to and from a peer, without ever blocking the reactor."""

import os
import socket
import struct
from collections.abc import Callable

from indoubt.tester.net.reactor import Reactor

MAX_MESSAGE_BYTES = 64 * 1024 * 1024


def peer_pid(connection: socket.socket) -> int:
    """Of a Unix socket."""
    return int(struct.unpack_from("i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


class Pipe:
    """It owns its descriptors. `on_data` gets b"" once, when the peer has gone."""

    def __init__(self, reactor: Reactor, reader: int, writer: int, on_data: Callable[[bytes], None]) -> None:
        self._on_data = on_data
        self.is_closed = False
        self._reactor = reactor
        self._reader, self._writer = reader, writer
        self._unsent = bytearray()
        self._close_when_sent = False
        for descriptor in {reader, writer}:
            os.set_blocking(descriptor, False)
        reactor.watch(reader, self._receive)
        reactor.pipes.add(self)

    @classmethod
    def over(cls, reactor: Reactor, connection: socket.socket, on_data: Callable[[bytes], None]) -> Pipe:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        descriptor = connection.detach()
        return cls(reactor, descriptor, descriptor, on_data)

    def send(self, data: bytes = b"", *, then_close: bool = False) -> None:
        if not self.is_closed:
            self._unsent += data
            self._close_when_sent |= then_close
            self._flush()

    def close(self, *, reset: bool = False) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._on_data = lambda _: None  # its owner, with all its buffers, need then not wait for the cycle collector
        self._reactor.pipes.discard(self)
        if reset and self._reader == self._writer:
            with socket.socket(fileno=os.dup(self._reader)) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        for descriptor in {self._reader, self._writer}:
            self._reactor.forget(descriptor)
            os.close(descriptor)

    def _receive(self) -> None:
        try:
            data = os.read(self._reader, 1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        on_data = self._on_data
        if not data:
            self.close()
        on_data(data)

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._writer, self._unsent) if self._unsent else 0]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # the reading side will hear of it
        if self._unsent:
            self._reactor.watch(self._writer, self._resume, writable=True)
        elif self._close_when_sent:
            self.close()

    def _resume(self) -> None:
        if self._writer != self._reader:
            self._reactor.forget(self._writer)
        self._reactor.watch(self._reader, self._receive)
        self._flush()


class Lines:
    """Splits a pipe's bytes into lines. `on_line` gets None at the end."""

    def __init__(self, on_line: Callable[[bytes | None], None]) -> None:
        self._on_line = on_line
        self._partial = bytearray()

    def __call__(self, data: bytes) -> None:
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            for line in lines:
                self._on_line(bytes(line))
        if not data or len(self._partial) > MAX_MESSAGE_BYTES:
            self._partial.clear()
            self._on_line(None)
