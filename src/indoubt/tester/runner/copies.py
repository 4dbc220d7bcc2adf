"""Which of two copies of a job is behind a system call or a connection."""

import os
import socket
import struct
from contextlib import suppress

from indoubt.tester.boundaries.base import Accepted
from indoubt.tester.sandbox.idleness import descendants
from indoubt.tester.sandbox.network_guard import sockets_of
from indoubt.tester.sandbox.processes import Process


def has_thread(process: Process, thread: int) -> bool:
    return any(os.path.exists(f"/proc/{pid}/task/{thread}") for pid in descendants(process.pid))


def has_connected(process: Process, accepted: Accepted) -> bool:
    connection, port = accepted
    if connection.family == socket.AF_UNIX:
        (peer,) = struct.unpack_from("i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return has_thread(process, peer)
    own = sockets_of(process.pid)
    for table in ("tcp", "tcp6") if own else ():
        with suppress(OSError), open(f"/proc/{process.pid}/net/{table}", "rb") as rows:
            for columns in map(bytes.split, rows):
                if columns[1].endswith(b":%04X" % port):
                    return int(columns[9]) in own
    return False
