"""What both databases provide. The one way to write is a change that applies whole, if its reads still hold."""

import atexit
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

from msgspec import Struct

SCHEMA_VERSION = 2
UNFINISHED_COPY = 0  # the version of a backup while it is being written
# Up to this size, a database is rewritten to give space back, which holds up writers for a second or two.
MAX_REWRITTEN_BYTES = 256 * 2**20

# `due` is set only while a document needs attention, so its index stays small however many there are.
TABLES = """
CREATE TABLE indoubt_schema (version INTEGER NOT NULL);
CREATE TABLE indoubt_documents (
    space {key} NOT NULL, key {key} NOT NULL, version BIGINT NOT NULL, due DOUBLE PRECISION, body TEXT NOT NULL,
    PRIMARY KEY (space, key)
);
CREATE INDEX indoubt_due ON indoubt_documents (space, due) WHERE due IS NOT NULL;
CREATE TABLE indoubt_log (seq {serial} PRIMARY KEY, subject TEXT NOT NULL, body TEXT NOT NULL);
"""
PUT = "INSERT INTO indoubt_documents (space, key, version, due, body) {rows} ON CONFLICT (space, key) DO UPDATE SET "
PUT += "version = excluded.version, due = excluded.due, body = excluded.body"
APPEND = "INSERT INTO indoubt_log (subject, body) {rows}"

_PAGE_ROWS = 2_000
_LOG_ROWS_SEARCHED = 100_000  # at a time, so that no statement outlasts its time limit


class StoreError(Exception):
    """The database could not do what was asked. Nothing that it acknowledged earlier is lost."""


class ConnectionLostError(StoreError):
    """The change may or may not have been applied, and it is worth deciding again."""


class Change(Struct, gc=False):
    reads: list[tuple[str, str, int]]  # space, key, and the version seen; 0 for a document that is not there
    writes: list[tuple[str, str, int, float | None, str]]  # space, key, version, due, body
    log: list[tuple[str, str]]  # subject, body
    decided: float  # when, on the store's clock


class Query(Protocol):
    def __call__(self, sql: str, values: Sequence[object] = ()) -> list[Any]: ...


Upgrade = Callable[[Query], None]  # rewrites the rows of version 1, inside the transaction that migrates the tables


class Reader:
    def __init__(self, query: Query) -> None:
        self._query = query

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        return self._query(sql, values)

    def read(self, space: str, key: str) -> tuple[int, str] | None:
        rows = self._query("SELECT version, body FROM indoubt_documents WHERE space = ? AND key = ?", (space, key))
        return rows[0] if rows else None

    def due(self, space: str, until: float, most: int, since: float = 0) -> list[tuple[str, str]]:
        sql = "SELECT key, body FROM indoubt_documents WHERE space = ? AND due >= ? AND due <= ? ORDER BY due LIMIT ?"
        return self._query(sql, (space, since, until, most))

    def scan(self, space: str, prefix: str = "", after: str = "") -> Iterator[tuple[str, str]]:
        """In key order, a page at a time."""
        sql = "SELECT key, body FROM indoubt_documents WHERE space = ? AND key {} ? AND key < ? ORDER BY key LIMIT ?"
        comparison, start = (">=", prefix) if prefix > after else (">", after)
        while rows := self._query(sql.format(comparison), (space, start, prefix + "\U0010ffff", _PAGE_ROWS)):
            yield from rows
            comparison, start = ">", rows[-1][0]

    def scan_back(self, space: str, prefix: str, most: int, before: str | None = None) -> list[tuple[str, str]]:
        sql = "SELECT key, body FROM indoubt_documents WHERE space = ? AND key >= ? AND key < ? ORDER BY key DESC"
        return self._query(f"{sql} LIMIT ?", (space, prefix, before or prefix + "\U0010ffff", most))

    def spaces(self, prefix: str) -> Iterator[str]:
        sql = "SELECT min(space) FROM indoubt_documents WHERE space > ?"
        space = prefix
        while (space := self._query(sql, (space,))[0][0]) is not None and space.startswith(prefix):
            yield space

    def log(self, subject: str | None = None, after: int = 0) -> Iterator[tuple[int, str]]:
        only, values = ("", ()) if subject is None else ("AND subject = ?", (subject,))
        sql = f"SELECT seq, body FROM indoubt_log WHERE seq > ? AND seq <= ? {only} ORDER BY seq LIMIT {_PAGE_ROWS}"
        end = self._query("SELECT coalesce(max(seq), 0) FROM indoubt_log")[0][0]
        while after < end:
            until = min(after + _LOG_ROWS_SEARCHED, end)
            rows = self._query(sql, (after, until, *values))
            yield from rows
            after = rows[-1][0] if len(rows) == _PAGE_ROWS else until


class Store(Reader, ABC):
    name: str  # for messages, and so without a password
    DIALECT: ClassVar[str]
    IDENTITY_QUERY: ClassVar[str]  # another connection gets the same answer only from the same database
    identity_values: Sequence[object] = ()
    has_own_clock = False
    is_new = False  # this process has just made the tables

    def __init__(self, timeout: float) -> None:
        super().__init__(self.query)
        self.timeout = timeout
        _open_stores.add(self)

    @abstractmethod
    def now(self) -> float:
        """Unix time on the one clock that all of this database's users share."""

    @abstractmethod
    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]: ...

    @abstractmethod
    def apply_all(self, changes: list[Change]) -> list[bool]:
        """For each change: True once it is durable; False, with nothing done, if what it read has moved on."""

    def apply_all_at_once(self, changes: list[Change]) -> list[bool] | None:
        """For an event loop's own thread. None, with nothing done, unless it needs no wait and should be quick."""
        return None

    def delete(self, space: str, first: str, before: str) -> None:
        """Only for documents that nothing reads any longer. A page at a time, so that no writer waits for long."""
        sql = "SELECT key FROM indoubt_documents WHERE space = ? AND key >= ? AND key < ? ORDER BY key LIMIT ?"
        while rows := self.query(sql, (space, first, before, _PAGE_ROWS)):
            self.execute(
                "DELETE FROM indoubt_documents WHERE space = ? AND key >= ? AND key <= ?", (space, first, rows[-1][0])
            )

    def execute(self, sql: str, values: Sequence[object]) -> None:
        """One statement that writes, and that does no harm if it runs twice."""
        self.query(f"{sql} RETURNING 1", values)

    @abstractmethod
    def give_space_back(self) -> None:
        """Return the room of dropped values to the file system."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Reader]:
        """A view that later changes do not alter."""

    @abstractmethod
    def close(self) -> None:
        """Let go of connections. The next use opens new ones."""

    def close_if_idle(self) -> None:
        """At exit, when a daemon thread may still be writing."""
        self.close()

    @abstractmethod
    def around_fork(self, phase: str) -> None:
        """`phase` is "before", "parent" or "child"."""

    def with_own_names(self, sql: str) -> str:
        """For another connection to run."""
        return sql

    def check_shareable(self) -> None:
        """Raises StoreError if another connection could not write to its tables."""
        return

    def check_version(self, version: int) -> None:
        if version > SCHEMA_VERSION:
            raise StoreError(
                f"{self.name} has schema version {version}, and this indoubt knows only {SCHEMA_VERSION}. "
                "It was left untouched; upgrade indoubt to use it"
            )
        if version == UNFINISHED_COPY:
            raise StoreError(f"{self.name} is a backup that was never finished, so it lacks effects. Make a new one")


_open_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_forking: list[Store] = []


@atexit.register
def _close_all() -> None:
    for store in list(_open_stores):
        store.close_if_idle()


def _before_fork() -> None:
    _fork_lock.acquire()
    _forking[:] = _open_stores
    for store in _forking:
        store.around_fork("before")


def _after_fork(phase: str) -> None:
    while _forking:
        _forking.pop().around_fork(phase)
    _fork_lock.release()


_fork_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork("parent"), after_in_child=lambda: _after_fork("child")
    )
