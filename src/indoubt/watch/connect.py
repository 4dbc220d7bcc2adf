"""From a path or a URL to a book."""

import os
from pathlib import Path

from indoubt.ledger.backend import Backend, LocalBackend, is_server
from indoubt.store.connect import open_store
from indoubt.watch.book import Book, Location
from indoubt.watch.database import DatabaseBook
from indoubt.watch.plain import PlainBook
from indoubt.watch.seals import Sealer

_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def is_plain(location: Location) -> bool:
    text = os.fspath(location)
    if "://" in text or text.lower().endswith(_DATABASE_SUFFIXES):
        return False
    try:  # a line appended to a database would corrupt it
        if os.path.isfile(text):
            with open(text, "rb") as file:
                return file.read(16) != b"SQLite format 3\0"
    except OSError:
        pass
    return True


def open_book(
    location: Location,
    *,
    as_lines: bool,
    token: str | None = None,
    key: str | None = None,
    create: bool = True,
    ledger: Backend | None = None,
) -> Book:
    if as_lines:
        return PlainBook(Path(location).expanduser(), Sealer(key), ledger)
    if is_server(location):
        from indoubt.ledger.remote import RemoteBackend
        from indoubt.watch.remote import RemoteBook

        return RemoteBook(RemoteBackend(os.fspath(location), token, timeout=10.0))
    return DatabaseBook(LocalBackend(open_store(location, create=create)), Sealer(key))
