"""From a path or a URL to a store."""

import os
from pathlib import Path

from indoubt.store.base import Store, StoreError, Upgrade
lazy from indoubt.store.sqlite import SqliteStore


def open_store(location: str | os.PathLike[str], upgrade: Upgrade, *, timeout: float, create: bool) -> Store:
    text = os.fspath(location)
    scheme, has_scheme, _ = text.partition("://")
    if has_scheme and scheme.lower() in ("postgresql", "postgres"):
        try:
            from indoubt.store.postgres import PostgresStore
        except ImportError as error:
            raise StoreError(f"PostgreSQL needs psycopg: install indoubt with its [postgres] extra ({error})") from None
        return PostgresStore(text, upgrade, timeout, create)
    if has_scheme:
        raise StoreError(f"{scheme}:// is not supported; give the path of a SQLite file, or a postgresql:// URL")
    if text in ("", ":memory:"):
        raise StoreError("a ledger must outlive the process, so it needs a file: give a path such as effects.db")
    return SqliteStore(Path(os.path.realpath(os.path.expanduser(text))), upgrade, timeout, create)
