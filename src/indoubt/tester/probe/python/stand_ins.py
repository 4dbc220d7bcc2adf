"""Connects to a stand-in's own port without the filter's round trip, which would add a third to each small request."""

from __future__ import annotations

import errno
import os
import select
import socket
import struct
from typing import Any

from ..libc import call
from ..protocol import CHECKED_MARK

_real_poll = select.poll  # a connection to a stand-in is never waited for on the virtual clock


def connect_directly(connect_call: int, ports: list[int]) -> None:
    kind: Any = socket.socket
    connect = kind.connect
    family, host = struct.pack("H", socket.AF_INET), socket.inet_aton("127.0.0.1")
    addresses = {("127.0.0.1", port): family + struct.pack("!H4s8x", port, host) for port in ports}

    def connect_to_stand_in(connection: socket.socket, address: Any) -> None:
        packed = addresses.get(address) if type(address) is tuple and type(address[0]) is str else None
        if packed is None or connection.family != socket.AF_INET or connection.type != socket.SOCK_STREAM:
            connect(connection, address)
            return
        try:
            call("syscall", connect_call, connection.fileno(), packed, CHECKED_MARK << 32 | len(packed))
        except OSError as error:
            if error.errno not in (errno.EINPROGRESS, errno.EINTR) or connection.gettimeout() == 0:
                raise
            _finish_connecting(connection)

    kind.connect = connect_to_stand_in


def _finish_connecting(connection: socket.socket) -> None:
    poller, seconds = _real_poll(), connection.gettimeout()
    poller.register(connection, select.POLLOUT)
    if not poller.poll(None if seconds is None else min(seconds, 86_400) * 1000):
        raise socket.timeout("timed out")
    if error := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(error, os.strerror(error))
