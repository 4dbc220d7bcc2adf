"""From a path or a URL to a store."""

import os
from pathlib import Path

from indoubt.store.base import Store, StoreError


def open_store(location: str | os.PathLike[str], *, timeout: float = 10.0, create: bool = True) -> Store:
    text = os.fspath(location)
    scheme, has_scheme, _ = text.partition("://")
    if has_scheme and scheme.lower() in ("postgresql", "postgres"):
        try:
            from indoubt.store.postgres import PostgresStore
        except ImportError as error:
            raise StoreError(f"PostgreSQL needs psycopg: install indoubt with its [postgres] extra ({error})") from None
        return PostgresStore(text, timeout, create)
    if has_scheme:
        raise StoreError(f"{scheme}:// is not supported; give the path of a SQLite file, or a postgresql:// URL")
    if text in ("", ":memory:"):
        raise StoreError("a ledger must outlive the process, so it needs a file: give a path such as effects.db")
    from indoubt.store.sqlite import SqliteStore

    return SqliteStore(Path(text).expanduser().absolute(), timeout, create)
