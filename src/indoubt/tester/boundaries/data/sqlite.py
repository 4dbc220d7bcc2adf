"""The rows that a run's commits change in its SQLite files, found by comparing copies of each file."""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from indoubt.tester.boundaries.data.rows import Row, RowChange, Shape

_ROWID = "rowid"
_TABLES = """SELECT name, sql LIKE 'CREATE VIRTUAL%' FROM {side}.sqlite_master
WHERE type = 'table' AND name NOT LIKE 'sqlite\\_%' ESCAPE '\\'"""
_REFERENCES = 'SELECT "from", "table" FROM pragma_foreign_key_list(?, ?)'

IsSkipped = Callable[[str, frozenset[str]], bool]  # takes a table, and the others of its database


class SqliteCopies:
    """The copies of one file. The agent's own is never opened, since that would take locks, and roll journals back."""

    def __init__(self, path: str, folder: Path) -> None:
        self._path, self._folder = path, folder
        self._looks = 0
        self._connection = sqlite3.connect(":memory:", isolation_level=None)
        self._connection.text_factory = lambda text: text.decode(errors="backslashreplace")
        self.has_own_tables = False
        self._last = self._copy()

    def find_changes(self, is_skipped: IsSkipped) -> list[RowChange]:
        """Since the last look. Raises sqlite3.Error."""
        old, self._last = self._last, self._copy()
        self._connection.execute("ATTACH ? AS old", [str(old)])
        try:
            self._connection.execute("ATTACH ? AS new", [str(self._last)])
            before, after = self._list_tables("old"), self._list_tables("new")
            names = frozenset({*before, *after})
            tables = [table for table in sorted(names) if not is_skipped(table, names)]
            self.has_own_tables |= bool(tables)
            return [change for table in tables for change in self._compare(table, before, after)]
        finally:
            for side in ("old", "new"):
                with suppress(sqlite3.Error):
                    self._connection.execute(f"DETACH {side}")
            _remove(old)

    def close(self) -> None:
        self._connection.close()

    def _copy(self) -> Path:
        self._looks += 1
        copy = self._folder / str(self._looks)
        for suffix in ("", "-journal", "-wal"):
            with suppress(FileNotFoundError):
                shutil.copyfile(self._path + suffix, f"{copy}{suffix}")
        return copy

    def _list_tables(self, side: str) -> list[str]:
        """An index for search keeps its data in tables that bear its name."""
        listed = self._connection.execute(_TABLES.format(side=side)).fetchall()
        indexes = tuple(f"{name}_" for name, is_virtual in listed if is_virtual)
        return [name for name, is_virtual in listed if not is_virtual and not name.startswith(indexes)]

    def _compare(self, table: str, before: list[str], after: list[str]) -> Iterator[RowChange]:
        sides = [side for side, tables in (("old", before), ("new", after)) if table in tables]
        shape, columns = self._describe(sides[-1], table)
        shared = [name for name in self._describe(sides[0], table)[1] if name in columns]
        changes: dict[object, RowChange] = {}
        for side in sides:
            for row in self._rows_only_in(side, sides, table, shape, columns if side == sides[-1] else shared, shared):
                change = RowChange(table, shape, None, None)
                change = changes.setdefault(change.address_of(row), change)
                setattr(change, side, row)
        return iter(changes.values())

    def _rows_only_in(
        self, side: str, sides: list[str], table: str, shape: Shape, columns: list[str], shared: list[str]
    ) -> Iterator[Row]:
        query = f"SELECT {', '.join(map(_quote, columns))} FROM {side}.{_quote(table)} AS own"
        if len(sides) == 2:
            other = "old" if side == "new" else "new"
            # The key by the table's own rules, so that its index is used.
            same = [f"{name} IS own.{name}" for name in map(_quote, shape.key) if name in map(_quote, shared)]
            same += [f"{name} IS own.{name} COLLATE BINARY" for name in map(_quote, shared)]
            query += f" WHERE NOT EXISTS (SELECT 1 FROM {other}.{_quote(table)} WHERE {' AND '.join(same) or 0})"
        for values in self._connection.execute(query):
            plain = (each.hex() if isinstance(each, bytes) else each for each in values)
            yield dict(zip(columns, plain, strict=True))

    def _describe(self, side: str, table: str) -> tuple[Shape, list[str]]:
        described = self._connection.execute(
            "SELECT name, upper(type), lower(coalesce(dflt_value, '')), pk FROM pragma_table_info(?, ?)", [table, side]
        ).fetchall()
        references = dict(self._connection.execute(_REFERENCES, [table, side]).fetchall())
        columns = [name for name, *_ in described]
        key = tuple(name for name, _, _, position in described if position) or (_ROWID,)
        generated, times = {_ROWID}, set()
        for name, kind, default, _ in described:
            if (key, kind) == ((name,), "INTEGER") or "random" in default:
                generated.add(name)
            if "TIME" in kind or "'now'" in default or "current_" in default:
                times.add(name)
        shape = Shape(key, frozenset(generated), frozenset(times), references)
        return shape, list(dict.fromkeys([*columns, *key]))


def _quote(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def _remove(copy: Path) -> None:
    for suffix in ("", "-journal", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.unlink(f"{copy}{suffix}")
