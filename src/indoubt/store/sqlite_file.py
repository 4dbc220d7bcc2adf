"""One connection to a SQLite file that is known to be whole, and to be still the file that was opened.

Recent commits are in the write-ahead log, so the main file alone is a ledger that has forgotten effects. To tell,
each checkpoint leaves a negative stamp in the main file's header, and the log's first commit turns it positive. The
last connection to close, whoever's it is, copies that commit to the main file and deletes the log. So:

- A negative stamp with no log is a copy that lacks its log.
- A log whose stamp is not the main file's belongs to another file, or to another time.

The stamp is SQLite's `application_id`.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from indoubt.store.base import StoreError
from indoubt.store.sqlite_locks import FileLocks

PAGE_BYTES = 2048  # a commit writes whole pages, and most records are small
FENCE = "upgrade_indoubt"

_STAMP_BYTES = 68, 4
_WRITERS_CACHE_KIB = 65536  # a reader keeps the small default, so that a long listing takes no more memory
_CLOCK_TICK_NS = 20_000_000  # two changes this close may leave a folder the same time
_RESTORE = "Restore a backup made by `indoubt ledger backup`"


class MovedError(StoreError):
    """The file at the path is not the one that was opened."""


def connect(path: str, timeout: float) -> sqlite3.Connection:
    connection = sqlite3.connect(
        path, timeout=timeout, isolation_level=None, check_same_thread=False, cached_statements=512
    )
    connection.execute("PRAGMA fullfsync = ON")  # macOS flushes no further than the drive's cache without it
    connection.create_function(FENCE, 0, int)
    return connection


class SqliteFile:
    def __init__(self, path: str, timeout: float) -> None:
        self._is_open = False
        self._path, self._log_path, self._timeout = path, f"{path}-wal", timeout
        self.locks = FileLocks.for_path(path)
        self.connection = connect(path, timeout)
        self._is_open = True
        self._busy_seconds = timeout
        self._log_inode = 0
        self._folder, self._folder_changed = os.path.dirname(path), 0
        self._checked_stamp: bytes | None = None  # the main file's, if it is negative and known to match the log

    def __del__(self) -> None:
        self.close()

    def start(self) -> None:
        """Put the file in WAL mode, lock it, and check that it is whole."""
        for setting in (f"page_size = {PAGE_BYTES}", "wal_autocheckpoint = 0"):
            self.connection.execute(f"PRAGMA {setting}")
        if not os.path.getsize(self._path):
            self.connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        self._use_wal()
        for setting in ("synchronous = FULL", "secure_delete = ON"):
            self.connection.execute(f"PRAGMA {setting}")
        self._stamp()  # the first read opens the log
        self.locks.keep_log()
        self.locks.keep_index()
        self._log_inode = os.stat(self._log_path).st_ino
        self._check_whole_out_of_turn()

    @contextmanager
    def turn(self, timeout: float | None = None) -> Iterator[None]:
        try:
            self.locks.take_turn(timeout or self._timeout)
            yield
        finally:
            self.locks.end_turn()

    def check_unmoved(self) -> None:
        try:
            # The folder's time first, because asking for the log's makes Linux flush that too with the next commit.
            changed = os.stat(self._folder).st_mtime_ns
            if changed == self._folder_changed:
                return
            if (os.stat(self._path).st_ino, os.stat(self._log_path).st_ino) == (self.locks.inode, self._log_inode):
                self._folder_changed = changed if time.time_ns() - changed > _CLOCK_TICK_NS else 0
                return
        except FileNotFoundError:
            pass
        raise MovedError(f"{self._path}: it, or its -wal file, was removed or replaced while in use. {_RESTORE}")

    def wait_for_locks(self, seconds: float) -> None:
        if seconds != self._busy_seconds:
            self.connection.execute(f"PRAGMA busy_timeout = {round(seconds * 1000)}")
            self._busy_seconds = seconds

    def is_ready_to_write(self) -> bool:
        self.check_unmoved()
        return self.locks.read(*_STAMP_BYTES) == self._checked_stamp

    def prepare_to_write(self) -> None:
        """In the writer's turn."""
        if self.is_ready_to_write():
            return
        self._check_whole()
        self.connection.execute(f"PRAGMA cache_size = -{_WRITERS_CACHE_KIB}")
        if self._main_stamp() < 0:
            self._checked_stamp = self.locks.read(*_STAMP_BYTES)
        else:
            self.checkpoint()

    def checkpoint(self, *, shrinks_log: bool = False) -> None:
        """In the writer's turn."""
        self._set_stamp(-1 - int.from_bytes(os.urandom(4)) // 4)
        try:
            # Under the write lock: before 3.51.3, SQLite can lose a commit that another connection makes meanwhile.
            with closing(connect(self._path, self._timeout)) as other, self.connection:
                self.connection.execute("BEGIN IMMEDIATE")
                other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            self.connection.execute(f"PRAGMA journal_size_limit = {0 if shrinks_log else -1}")
            self._set_stamp(abs(self._main_stamp()))  # a long reader may have kept the new stamp out

    def close(self, *, leaves_untouched: bool = False) -> None:
        if not self._is_open:
            return
        self._is_open = False
        with suppress(OSError):
            if not leaves_untouched and self._may_checkpoint():
                self.locks.unlock()
            elif os.path.getsize(self._log_path):
                self.locks.keep_log()  # or closing would copy a log into a file that it may not belong to
        self.connection.close()
        self.locks.put_away()

    def _may_checkpoint(self) -> bool:
        try:
            self.check_unmoved()
            self._check_whole_out_of_turn()
        except OSError, sqlite3.Error, StoreError:
            return False
        return True

    def _check_whole_out_of_turn(self) -> None:
        if self._stamp() != abs(self._main_stamp()):
            with self.turn():  # another process may be half way through a checkpoint
                self._check_whole()

    def _check_whole(self) -> None:
        stamp, main_stamp = self._stamp(), self._main_stamp()
        has_log = os.path.getsize(self._log_path) > 0
        if stamp < 0 and not has_log:
            raise StoreError(
                f"{self._path} lacks its -wal file, as a plain copy of a ledger in use does, so effects that it has "
                f"forgotten would run again. {_RESTORE}. To use it all the same, run `PRAGMA application_id = 0` on it"
            )
        if stamp < 0:  # a writer was killed in its checkpoint
            self._set_stamp(abs(main_stamp))
        elif stamp != abs(main_stamp):
            raise MovedError(
                f"{self._path} and its -wal file do not belong together: it was replaced, or they were copied at "
                f"different times. {_RESTORE}, once every worker has stopped and the -wal and -shm files are removed"
            )

    def _stamp(self) -> int:
        return int(self.connection.execute("PRAGMA application_id").fetchall()[0][0])

    def _main_stamp(self) -> int:
        return int.from_bytes(self.locks.read(*_STAMP_BYTES), signed=True)

    def _set_stamp(self, stamp: int) -> None:
        self.connection.execute(f"PRAGMA application_id = {stamp}")

    def _use_wal(self) -> None:
        # SQLite does not wait for this lock as it does for others, so processes that start together must retry.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                self.connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
