"""The store in one SQLite file: WAL, flushed on every commit."""

import functools
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from indoubt.store.base import APPEND, PUT, SCHEMA_VERSION, TABLES, Change, Reader, Store, StoreError
from indoubt.store.batching import ThreadBatcher

_SCHEMA = [
    *TABLES.format(key="TEXT", serial="INTEGER").split(";")[:-1],
    *(
        f"CREATE TRIGGER indoubt_log_{verb} BEFORE {verb} ON indoubt_log "
        "BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END"
        for verb in ("update", "delete")
    ),
    f"INSERT INTO indoubt_schema VALUES ({SCHEMA_VERSION})",
]
# Only those that moved on, because each row that is fetched hands the GIL to every other waiting thread.
_MOVED = """SELECT column1, column2, coalesce(version, 0) FROM ({rows})
LEFT JOIN indoubt_documents ON space = column1 AND key = column2 WHERE coalesce(version, 0) != column3"""
_ROWS_PER_STATEMENT = 192
_PAGE_BYTES = 2048  # a commit writes whole pages, and most records are small
_PAGES_PER_COMMIT = 3
_PAGES_PER_CHECKPOINT = 8000
_CAUSES = {
    "SQLITE_BUSY": "another process has kept it locked for too long",
    "SQLITE_FULL": "the disk is full",
    "SQLITE_IOERR": "it could not be read or written; the disk may be full or failing",
    "SQLITE_CORRUPT": "it is corrupt. Restore it from a backup: with an empty one, old effects would run again",
    "SQLITE_NOTADB": "it is corrupt, or not a SQLite file",
    "SQLITE_CANTOPEN": "it cannot be opened; check that its folder exists and can be written",
    "SQLITE_READONLY": "it is read-only",
}


class SqliteStore(Store):
    def __init__(self, path: Path, timeout: float, create: bool) -> None:
        self.name = str(path)
        self._path = path
        self._timeout = timeout
        self._lock = threading.Lock()
        # At random, so that processes which write only once still share the work.
        self._pages_since_checkpoint = int.from_bytes(os.urandom(4)) % _PAGES_PER_CHECKPOINT
        self._connection: sqlite3.Connection | None = None
        self._start_batching()
        super().__init__()
        with self._lock:
            try:
                self._connection = self._connect(create)
            except sqlite3.Error as error:
                raise self._explain(error) from error

    def now(self) -> float:
        return time.time()

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        with self._lock:
            try:
                return self._connected().execute(sql, values).fetchall()
            except sqlite3.Error as error:
                raise self._explain(error) from error

    def apply(self, change: Change) -> bool:
        return self._threads.apply(change)

    @contextmanager
    def snapshot(self) -> Iterator[Reader]:
        try:
            with closing(self._connect(create=False)) as connection:
                connection.execute("BEGIN")
                yield Reader(lambda sql, values=(): connection.execute(sql, values).fetchall())
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def around_fork(self, phase: str) -> None:
        # A child would believe that it holds the parent's file locks, even on a new connection. So none stays open.
        if phase == "before":
            self._lock.acquire()
            self._disconnect()
            return
        if phase == "child":
            self._start_batching()
        self._lock.release()

    def _start_batching(self) -> None:
        self._threads = ThreadBatcher(self.apply_all, self._lock.locked)

    def apply_all(self, changes: list[Change]) -> list[bool]:
        with self._lock:
            try:
                connection = self._connected()
                connection.execute("BEGIN IMMEDIATE")
                try:
                    outcomes, pages = _write(connection, changes)
                    connection.execute("COMMIT")
                finally:
                    if connection.in_transaction:
                        connection.execute("ROLLBACK")
            except sqlite3.Error as error:
                raise self._explain(error) from error
            self._pages_since_checkpoint += pages
            if self._pages_since_checkpoint > _PAGES_PER_CHECKPOINT:
                self._pages_since_checkpoint = 0
                self._checkpoint(connection)
        return outcomes

    def _checkpoint(self, writer: sqlite3.Connection) -> None:
        """Under the write lock: before 3.51.3, SQLite can lose a commit that another connection makes during one."""
        with suppress(sqlite3.Error, StoreError), closing(self._connect(create=False)) as connection:
            writer.execute("BEGIN IMMEDIATE")
            try:
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            finally:
                writer.execute("ROLLBACK")

    def _connected(self) -> sqlite3.Connection:
        # Never created again: if the file has gone, an empty one would let every old effect run a second time.
        self._connection = self._connection or self._connect(create=False)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self, create: bool) -> sqlite3.Connection:
        if not create and not self._path.exists():
            raise StoreError(f"{self.name}: no such file")
        connection = sqlite3.connect(
            self._path, self._timeout, isolation_level=None, check_same_thread=False, cached_statements=512
        )
        try:
            if not self._has_schema(connection) and not create:
                raise StoreError(f"{self.name} holds no ledger")
            connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
            connection.execute("PRAGMA wal_autocheckpoint = 0")
            connection.execute("PRAGMA cache_size = -65536")
            self._use_wal(connection)
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")  # macOS flushes no further than the drive's cache without it
            if not self._has_schema(connection):
                connection.execute("BEGIN IMMEDIATE")
                for statement in () if self._has_schema(connection) else _SCHEMA:
                    connection.execute(statement)
                connection.execute("COMMIT")
        except BaseException:
            connection.close()
            raise
        return connection

    def _has_schema(self, connection: sqlite3.Connection) -> bool:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'indoubt_schema'").fetchall():
            return False
        self.check_version(connection.execute("SELECT coalesce(max(version), 0) FROM indoubt_schema").fetchall()[0][0])
        return True

    def _use_wal(self, connection: sqlite3.Connection) -> None:
        # SQLite does not wait for this lock as it does for others, so processes that start together must retry.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)

    def _explain(self, error: sqlite3.Error) -> StoreError:
        family = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        return StoreError(f"{self.name}: {_CAUSES.get(family, 'it could not be used')} ({error})")


def _write(connection: sqlite3.Connection, changes: list[Change]) -> tuple[list[bool], int]:
    """With a guess at the pages written. A few long statements, since each hands the GIL to every waiting thread."""
    places: list[object] = []
    for change in changes:
        for read in change.reads:
            places += read
    versions = {}
    for space, key, version in _run_rows(connection, _MOVED, places, 3):
        versions[space, key] = version
    writes: list[object] = []
    log: list[object] = []
    outcomes, pages = [], _PAGES_PER_COMMIT
    for change in changes:
        for space, key, seen in change.reads:
            if versions.get((space, key), seen) != seen:
                outcomes.append(False)
                break
        else:
            outcomes.append(True)
            for write in change.writes:
                versions[write[:2]] = write[2]
                writes += write
                pages += 1 + len(write[4]) // _PAGE_BYTES
            for entry in change.log:
                log += entry
    _run_rows(connection, PUT, writes, 5)
    _run_rows(connection, APPEND, log, 2)
    return outcomes, pages


def _run_rows(connection: sqlite3.Connection, sql: str, values: list[object], width: int) -> list[Any]:
    most = _ROWS_PER_STATEMENT * width
    if len(values) <= most:
        return connection.execute(_with_rows(sql, len(values) // width, width), values).fetchall() if values else []
    parts = (values[start : start + most] for start in range(0, len(values), most))
    return [row for part in parts for row in _run_rows(connection, sql, part, width)]


@functools.cache
def _with_rows(sql: str, count: int, width: int) -> str:
    return sql.format(rows="VALUES " + ", ".join([f"({', '.join('?' * width)})"] * count))
