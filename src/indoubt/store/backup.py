"""Copies a store as it is at one moment, from either database to either."""

from collections.abc import Iterable, Iterator
from typing import Any

from indoubt.store.base import SCHEMA_VERSION, UNFINISHED_COPY, Change, Reader, Store
from indoubt.store.documents import TEXTS_PREFIX, Row

_CHARS_PER_COMMIT = 4 * 2**20
_ROWS_PER_PAGE = 2000
_LONG_TEXTS_PER_PAGE = 8


def copy_store(source: Store, target: Store) -> None:
    """`target` must be new. Until the copy is whole, its version keeps anyone from opening it."""
    target.query("UPDATE indoubt_schema SET version = ?", [UNFINISHED_COPY])
    with source.snapshot() as reader:
        for documents in _in_batches(_documents(reader)):
            _apply(target, Change([], documents, [], 0))
        for entries in _in_batches(_log(reader)):
            _apply(target, Change([], [], entries, 0))
    target.query("UPDATE indoubt_schema SET version = ?", [SCHEMA_VERSION])


def _apply(target: Store, change: Change) -> None:
    change.decided = target.now()
    while target.apply_all([change]) != [True]:  # it reads nothing, so only a jump of the clock can refuse it
        change.decided = target.now()


def _documents(reader: Reader) -> Iterator[Row]:
    sql = "SELECT space, key, version, due, body FROM indoubt_documents WHERE space = ? AND key > ? ORDER BY key"
    for space in reader.spaces(""):
        after, most = "", _LONG_TEXTS_PER_PAGE if space.startswith(TEXTS_PREFIX) else _ROWS_PER_PAGE
        while rows := reader.query(f"{sql} LIMIT ?", (space, after, most)):
            yield from rows
            after = rows[-1][1]


def _log(reader: Reader) -> Iterator[tuple[str, str]]:
    after = 0
    sql = "SELECT seq, subject, body FROM indoubt_log WHERE seq > ? ORDER BY seq LIMIT ?"
    while rows := reader.query(sql, (after, _ROWS_PER_PAGE)):
        yield from (row[1:] for row in rows)
        after = rows[-1][0]


def _in_batches(rows: Iterable[Any]) -> Iterator[list[Any]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row[-1])
        if size > _CHARS_PER_COMMIT:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
