"""Carries a connection from inside the sandbox to an address that the contract allows."""

import socket
import threading
from contextlib import suppress

from indoubt.tester.net.endpoints import Address


def forward(inside: socket.socket, target: Address) -> None:
    threading.Thread(target=_connect_and_copy, args=(inside, target), daemon=True).start()


def _connect_and_copy(inside: socket.socket, target: Address) -> None:
    inside.setblocking(True)
    with inside, suppress(OSError), socket.create_connection(target) as outside:
        for connection in (inside, outside):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_copy, args=(outside, inside), daemon=True)
        replies.start()
        _copy(inside, outside)
        replies.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
