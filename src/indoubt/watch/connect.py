"""From a path or a URL to a receipt store."""

import os
from pathlib import Path

from indoubt.ledger.backend import Backend, is_server, open_local
from indoubt.watch.database import DatabaseReceiptStore
from indoubt.watch.plain import FileReceiptStore
from indoubt.watch.receipt_store import Location, ReceiptStore
from indoubt.watch.seals import Sealer
lazy from indoubt.ledger.remote import RemoteBackend
lazy from indoubt.watch.remote import RemoteReceiptStore

_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def is_plain(location: Location) -> bool:
    text = os.fspath(location)
    if "://" in text or text.lower().endswith(_DATABASE_SUFFIXES):
        return False
    if os.path.exists(f"{os.path.realpath(text)}-shm"):  # in use, and reading it could drop this program's locks
        return False
    try:  # a line appended to a database would corrupt it
        if os.path.isfile(text):
            with open(text, "rb") as file:
                return file.read(16) != b"SQLite format 3\0"
    except OSError:
        pass
    return True


def open_receipt_store(
    location: Location,
    *,
    as_lines: bool,
    token: str | None = None,
    key: str | None = None,
    create: bool = True,
    ledger: Backend | None = None,
) -> ReceiptStore:
    if as_lines:
        return FileReceiptStore(Path(location).expanduser(), Sealer(key), ledger)
    if is_server(location):
        return RemoteReceiptStore(RemoteBackend(os.fspath(location), token, timeout=10.0))
    return DatabaseReceiptStore(open_local(location, create=create), Sealer(key))
