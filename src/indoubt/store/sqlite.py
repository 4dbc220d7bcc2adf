"""The store in one SQLite file: WAL, flushed on every commit."""

import errno
import functools
import math
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from indoubt.store.base import (
    APPEND,
    MAX_REWRITTEN_BYTES,
    PUT,
    SCHEMA_VERSION,
    TABLES,
    Change,
    Query,
    Reader,
    Store,
    StoreError,
    Upgrade,
)
from indoubt.store.sqlite_file import FENCE, PAGE_BYTES, MovedError, SqliteFile, connect

_TRIGGERS = {
    f"indoubt_log_{verb}": f"BEFORE {verb} ON indoubt_log BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END"
    for verb in ("update", "delete")
}
# A worker of the release before may still be connected. It lacks this function, so its writes fail.
_SHUT_OUT_VERSION_1 = f"indoubt_version BEFORE INSERT ON indoubt_documents WHEN 0 BEGIN SELECT {FENCE}(); END"
# Only those that moved on, because each row that is fetched hands the GIL to every other waiting thread.
_MOVED = """SELECT column1, column2, coalesce(version, 0) FROM ({rows})
LEFT JOIN indoubt_documents ON space = column1 AND key = column2 WHERE coalesce(version, 0) != column3"""
_ROWS_PER_STATEMENT = 192
_PAGES_PER_COMMIT = 3
_PAGES_PER_CHECKPOINT = 8000
_QUICK_SECONDS, _QUICK_CHARS = 0.001, 100_000
_PAGES_FREED_PER_TURN = 2000
_MIGRATION_SECONDS = 3600  # how long to wait for another process that is making or migrating the tables
_LOCKED = "another process has kept it locked for too long"
_CAUSES = {
    "SQLITE_BUSY": _LOCKED,
    "SQLITE_FULL": "the disk is full",
    "SQLITE_IOERR": "it could not be read or written; the disk may be full or failing",
    "SQLITE_CORRUPT": "it is corrupt. Restore it from a backup: with an empty one, old effects would run again",
    "SQLITE_NOTADB": "it is corrupt, or not a SQLite file",
    "SQLITE_CANTOPEN": "it cannot be opened; check that its folder exists and can be written",
    "SQLITE_READONLY": "it is read-only",
}


class SqliteStore(Store):
    DIALECT = "sqlite"
    IDENTITY_QUERY = "SELECT file FROM pragma_database_list WHERE name = 'main'"

    def __init__(self, path: Path, upgrade: Upgrade, timeout: float, create: bool) -> None:
        self.name = str(path)
        self._upgrade = upgrade
        self._lock = threading.Lock()
        # At random, so that processes which write only once still share the work.
        self._pages_since_checkpoint = int.from_bytes(os.urandom(4)) % _PAGES_PER_CHECKPOINT
        self._commit_seconds = math.inf  # of the last one
        self._file: SqliteFile | None = None
        self._inode: int | None = None
        self._stopped: str | None = None
        super().__init__(timeout)
        with self._lock, self._explaining():
            self._file = self._open(create)

    def now(self) -> float:
        return time.time()

    def apply_all(self, changes: list[Change]) -> list[bool]:
        with self._lock:
            try:
                file = self._opened()
                try:
                    file.locks.take_turn(self.timeout)
                    file.prepare_to_write()
                    outcomes = self._commit(file, changes)
                    if self._pages_since_checkpoint > _PAGES_PER_CHECKPOINT:
                        self._pages_since_checkpoint = 0
                        with suppress(sqlite3.Error):  # the changes are durable either way
                            file.checkpoint()
                finally:
                    file.locks.end_turn()
            except (sqlite3.Error, OSError, MovedError) as error:
                raise self._explain(error) from error
        return outcomes

    def apply_all_at_once(self, changes: list[Change]) -> list[bool] | None:
        """On a fast disk, handing a commit to a thread and back takes as long as the commit."""
        is_quick = self._commit_seconds < _QUICK_SECONDS and self._pages_since_checkpoint <= _PAGES_PER_CHECKPOINT
        if not is_quick or self._lock.locked() or _chars_written(changes) > _QUICK_CHARS:
            return None
        with self._lock:
            if (file := self._file) is None:
                return None
            try:
                file.wait_for_locks(0)
                file.locks.take_turn(0)
                return self._commit(file, changes) if file.is_ready_to_write() else None
            except BlockingIOError, MovedError, sqlite3.Error:
                return None  # `apply_all` will wait, or say what is wrong
            finally:
                file.locks.end_turn()

    def _commit(self, file: SqliteFile, changes: list[Change]) -> list[bool]:
        with file.connection as connection:  # it commits or rolls back in C, where no signal can stop it
            connection.execute("BEGIN IMMEDIATE")
            outcomes, pages = _write(connection, changes)
            started = time.perf_counter()
        self._commit_seconds = time.perf_counter() - started
        self._pages_since_checkpoint += pages
        return outcomes

    @contextmanager
    def snapshot(self) -> Iterator[Reader]:
        # Stamped first: while a snapshot of an idle ledger lasts, no checkpoint can bring a stamp to the main file.
        with self._lock, self._explaining():
            file = self._opened()
            if os.access(self.name, os.W_OK):
                with file.turn():
                    file.prepare_to_write()
        with self._explaining(), closing(connect(self.name, self.timeout)) as connection:
            connection.execute("BEGIN")
            yield Reader(_querier(connection))

    def execute(self, sql: str, values: Sequence[object]) -> None:
        with self._lock, self._explaining(), (file := self._opened()).turn():
            file.prepare_to_write()
            with file.connection:
                file.connection.execute(sql, values)
            file.checkpoint()

    def give_space_back(self) -> None:
        has_more = True
        while has_more:
            with self._lock, self._explaining(), (file := self._opened()).turn():
                file.prepare_to_write()
                has_more = _free_pages(file.connection)
                file.checkpoint(shrinks_log=True)
            time.sleep(0.01)  # the turn of any writer that is waiting

    def check_shareable(self) -> None:
        if self.query("SELECT 1 FROM sqlite_master WHERE name = 'indoubt_version'"):
            raise StoreError(
                f"{self.name} was migrated from version 1, and shuts out every writer but the ledger. Once no worker "
                "of that version is left, run `DROP TRIGGER indoubt_version` on it"
            )

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def close_if_idle(self) -> None:
        if not self._lock.locked():
            self.close()

    def around_fork(self, phase: str) -> None:
        # A child would believe that it holds the parent's file locks, even on a new connection. So none stays open.
        if phase == "before":
            self._lock.acquire()
            self._was_open = self._file is not None
            self._disconnect()
            return
        with suppress(sqlite3.Error, OSError, StoreError):
            if phase == "parent" and self._was_open:  # or it would not notice if the file were replaced
                self._opened()
        self._lock.release()

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        with self._lock:
            try:
                file = self._opened()
                file.check_unmoved()
                return file.connection.execute(sql, values).fetchall()
            except (sqlite3.Error, OSError, MovedError) as error:
                raise self._explain(error) from error

    def _opened(self) -> SqliteFile:
        if self._stopped is not None:
            raise StoreError(self._stopped)
        # Never created again: if the file has gone, an empty one would let every old effect run a second time.
        self._file = self._file or self._open(create=False)
        self._file.wait_for_locks(self.timeout)
        return self._file

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _open(self, create: bool) -> SqliteFile:
        if not os.path.exists(self.name):
            if not create:
                raise StoreError(f"{self.name}: no such file")
            with suppress(FileExistsError):  # SQLite gives its other files the same mode
                os.close(os.open(self.name, os.O_CREAT | os.O_EXCL, 0o600))
        file = SqliteFile(self.name, self.timeout)
        try:
            if self._inode not in (None, file.locks.inode):
                raise MovedError(f"{self.name}: it was replaced while in use")
            self._inode = file.locks.inode
            version = self._version(file.connection)
            if version is None and not create:
                raise StoreError(f"{self.name} holds no ledger")
            file.start()
            if version != SCHEMA_VERSION:
                self._bring_up_to_date(file)
        except BaseException:
            file.close(leaves_untouched=True)
            raise
        return file

    def _version(self, connection: sqlite3.Connection) -> int | None:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'indoubt_schema'").fetchall():
            return None
        version: int = connection.execute("SELECT coalesce(max(version), 0) FROM indoubt_schema").fetchall()[0][0]
        self.check_version(version)
        return version

    def _bring_up_to_date(self, file: SqliteFile) -> None:
        """In one transaction, so that a kill leaves the file as it was."""
        query = _querier(file.connection)
        with file.turn(_MIGRATION_SECONDS):
            file.prepare_to_write()
            with file.connection:
                query("BEGIN IMMEDIATE")
                version = self._version(file.connection)
                if version == SCHEMA_VERSION:
                    return
                if version is None:
                    for statement in TABLES.format(key="TEXT", serial="INTEGER").split(";"):
                        query(statement)
                else:
                    _make_private(self.name)
                    for name in _TRIGGERS:
                        query(f"DROP TRIGGER {name}")
                    query(f"CREATE TRIGGER {_SHUT_OUT_VERSION_1}")
                    self._upgrade(query)
                for name, rule in _TRIGGERS.items():
                    query(f"CREATE TRIGGER {name} {rule}")
                query("DELETE FROM indoubt_schema")
                query("INSERT INTO indoubt_schema VALUES (?)", [SCHEMA_VERSION])
            self.is_new = version is None
            if not self.is_new:
                file.checkpoint(shrinks_log=True)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, MovedError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> StoreError:
        if isinstance(error, OSError) and error.errno is None:  # a signal handler's TimeoutError
            raise error
        if isinstance(error, MovedError):  # for good: another file at this path would not know our effects
            self._stopped = str(error)
            self._disconnect()
            return StoreError(self._stopped)
        if isinstance(error, BlockingIOError):
            return StoreError(f"{self.name}: {_LOCKED}")
        if isinstance(error, OSError):
            cause = "SQLITE_READONLY" if error.errno == errno.EBADF else "SQLITE_CANTOPEN"
            return StoreError(f"{self.name}: {_CAUSES[cause]} ({error.strerror})")
        family = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        return StoreError(f"{self.name}: {_CAUSES.get(family, 'it could not be used')} ({error})")


def _chars_written(changes: list[Change]) -> int:
    return sum([len(write[4]) for change in changes for write in change.writes])


def _querier(connection: sqlite3.Connection) -> Query:
    return lambda sql, values=(): connection.execute(sql, values).fetchall()


def _make_private(path: str) -> None:
    """Version 1 left the file readable by all. A group that may write was given that right on purpose."""
    mode = os.stat(path).st_mode
    if not mode & stat.S_IWOTH:
        for each in (path, f"{path}-wal", f"{path}-shm"):
            with suppress(PermissionError):  # another user's
                os.chmod(each, mode & (0o770 if mode & stat.S_IWGRP else 0o700))


def _free_pages(connection: sqlite3.Connection) -> bool:
    """Returns whether more can be freed. Only a rewrite packs small records, but it holds up every writer."""
    pages, free, size, is_incremental = (
        connection.execute(f"PRAGMA {name}").fetchall()[0][0]
        for name in ("page_count", "freelist_count", "page_size", "auto_vacuum")
    )
    if (pages - free) * size <= MAX_REWRITTEN_BYTES or not is_incremental:
        connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        return False
    connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_FREED_PER_TURN})")
    return bool(free > _PAGES_FREED_PER_TURN)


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
                pages += 1 + len(write[4]) // PAGE_BYTES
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
