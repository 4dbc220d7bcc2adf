"""Locks on a SQLite file that last when the program opens and closes that file for a purpose of its own.

SQLite's are POSIX locks, and a process loses them all when it closes any descriptor of the file. Another process
would then delete the write-ahead log, or write to it at the same time. Linux's open-file locks have no such flaw and
conflict with the POSIX ones, so a connection holds them on the same bytes. On other systems, none is taken.
"""

import functools
import os
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress

_SHARED_BYTES = 0x4000_0002, 510  # of the database: its last user deletes the log only if it can lock these
_INDEX_IN_USE = 128, 1  # of the -shm file: a first user that can lock this rebuilds the file
_WRITERS_TURN = 0x5000_0000, 1  # of the database, and ours alone

# Closing a descriptor would drop the locks of the program's own connections, so it is kept while there may be any.
_spare: list[FileLocks] = []


class FileLocks:
    """Our own descriptors of one database and its -shm file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._database = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
        self._index: int | None = None
        self.inode = os.fstat(self._database).st_ino
        # No Python runs in these, so that a signal cannot come between a `finally` and the unlocking.
        self._try_turn = _locker(self._database, "F_WRLCK", *_WRITERS_TURN)
        self.end_turn = _locker(self._database, "F_UNLCK", *_WRITERS_TURN)

    @classmethod
    def for_path(cls, path: str) -> FileLocks:
        for locks in list(_spare):
            if locks.path == path and locks.inode == os.stat(path).st_ino and _take(locks):
                return locks
        return cls(path)

    def read(self, start: int, length: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self._database, length, start)
        os.lseek(self._database, start, os.SEEK_SET)
        return os.read(self._database, length)

    def keep_log(self) -> None:
        _locker(self._database, "F_RDLCK", *_SHARED_BYTES)()

    def keep_index(self) -> None:
        if self._index is not None and not os.fstat(self._index).st_nlink:
            os.close(self._index)
            self._index = None
        if self._index is None:
            self._index = os.open(f"{self.path}-shm", os.O_RDONLY)
        _locker(self._index, "F_RDLCK", *_INDEX_IN_USE)()

    def take_turn(self, timeout: float) -> None:
        """Raises BlockingIOError if another writer keeps it for that long."""
        pause, deadline = 0.0001, 0.0
        while True:
            try:
                self._try_turn()
                return
            except BlockingIOError:
                deadline = deadline or time.monotonic() + timeout
                if time.monotonic() >= deadline:
                    raise
            time.sleep(pause)
            pause = min(pause * 2, 0.005)

    def unlock(self) -> None:
        for descriptor in self._descriptors():
            _locker(descriptor, "F_UNLCK", 0, 0)()

    def put_away(self) -> None:
        self.unlock()
        _spare.append(self)
        for locks in list(_spare):
            if not os.path.exists(f"{locks.path}-shm") and _take(locks):
                locks.close()

    def close(self) -> None:
        for descriptor in self._descriptors():
            os.close(descriptor)

    def _descriptors(self) -> list[int]:
        return [self._database] if self._index is None else [self._database, self._index]


def _locker(descriptor: int, kind: str, start: int, length: int) -> Callable[[], object]:
    try:
        import fcntl
    except ImportError:
        return int
    if sys.platform != "linux":  # the request's layout is Linux's
        return int
    request = struct.pack("hhqqi0q", getattr(fcntl, kind), os.SEEK_SET, start, length, 0)
    return functools.partial(fcntl.fcntl, descriptor, fcntl.F_OFD_SETLK, request)


def _take(locks: FileLocks) -> bool:
    with suppress(ValueError):  # another thread was first
        _spare.remove(locks)
        return True
    return False


def _forget_parents_descriptors() -> None:
    while _spare:
        _spare.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_descriptors)
