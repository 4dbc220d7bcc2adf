"""SQLite's many system calls as the two that matter: taking the write lock, and committing.

A kill anywhere in a transaction leaves what the last commit left. The offsets are those of SQLite's file format.
"""

import fcntl
import os

from indoubt.tester.boundaries.files.operations import Operation
from indoubt.tester.sandbox.supervisor import Trap

_LOCK_BYTES = range(0x4000_0000, 0x4000_0200)
_RESERVED_BYTE = 0x4000_0001  # the write lock, with a rollback journal
_WAL_WRITE_BYTE = 120  # the same with a write-ahead log, in the -shm file
_FRAME_HEADER_BYTES = 24
_COMPANIONS = ("journal", "wal", "shm")


class Databases:
    """Those that a run has locked. SQLite locks a database before it does anything else to it."""

    def __init__(self, *, is_server: bool) -> None:
        """SQLite asks for a lock under a mutex, so holding a server there would stop its other request too.

        A server's point comes just after that, at the transaction's first write to its journal.
        """
        self._is_server = is_server
        self._just_locked: set[str] = set()
        self._known: set[str] = set()
        self._in_transaction: set[str] = set()  # with a rollback journal, and yet to be written to
        self._writers: dict[str, tuple[int, int]] = {}  # the thread that holds each write lock, and its process group

    def is_any_locked(self) -> bool:
        return any(map(self.is_taken, self._writers))

    def find(self, operation: Operation) -> tuple[str, str] | None:
        """The database that the operation is on, and which of its companions, if one."""
        if operation.lock_bytes and operation.lock_bytes.start in _LOCK_BYTES:
            self._known.add(operation.path)
        database, _, companion = operation.path.rpartition("-")
        if companion in _COMPANIONS and database in self._known:
            return database, companion
        is_on_content = operation.kind not in ("create", "rename", "remove")
        return (operation.path, "") if is_on_content and operation.path in self._known else None

    def translate(self, operation: Operation, trap: Trap, database: str, companion: str) -> Operation | None:
        if operation.kind == "lock" and not companion and operation.lock_bytes.start not in _LOCK_BYTES:
            return operation  # the program's own, on the same file
        if operation.kind in ("lock", "unlock"):
            return self._lock(operation, trap, database, _WAL_WRITE_BYTE if companion else _RESERVED_BYTE)
        if operation.kind != "write":
            return None
        if companion == "journal":
            self._in_transaction.add(database)
            if database in self._just_locked:
                self._just_locked.remove(database)
                return Operation("lock", database)
        elif companion == "wal" and _ends_transaction(trap):
            return Operation("commit", database)
        elif not companion and database in self._in_transaction:
            self._in_transaction.remove(database)
            return Operation("commit", database)
        return None

    def note_lock(self, operation: Operation, thread: int) -> None:
        """Call when a request for a lock goes on."""
        if operation.lock_bytes == _LOCK_BYTES and not self.is_taken(operation.path):
            self._writers[operation.path] = thread, os.getpgid(thread)

    def _lock(self, operation: Operation, trap: Trap, database: str, write_byte: int) -> Operation | None:
        if operation.lock_bytes and write_byte not in operation.lock_bytes:
            return None
        if operation.kind == "unlock":
            if database in self._writers and self._writers[database][1] == os.getpgid(trap.pid):
                del self._writers[database]
            return None
        if operation.lock_type != fcntl.F_WRLCK:
            return None
        # SQLite tries again and again, and how often is a matter of timing.
        if self.is_taken(database):
            return None
        if write_byte == _RESERVED_BYTE:
            self._in_transaction.add(database)
        request = Operation("lock", database, lock_bytes=_LOCK_BYTES)
        if not self._is_server:
            return request
        self.note_lock(request, trap.pid)
        self._just_locked.add(database)
        return None

    def is_taken(self, database: str) -> bool:
        return database in self._writers and os.path.exists(f"/proc/{self._writers[database][0]}")


def _ends_transaction(trap: Trap) -> bool:
    """Only the last frame of a transaction has the database's size in its header."""
    is_header = trap.name in ("write", "pwrite64") and trap.arguments[2] == _FRAME_HEADER_BYTES
    return is_header and any(trap.read(trap.arguments[1] + 4, 4))
