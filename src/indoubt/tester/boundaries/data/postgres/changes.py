"""From what a transaction reports as it commits, to changes of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec

from indoubt.tester.boundaries.data.postgres.server import Postgres
from indoubt.tester.boundaries.data.rows import Row, RowChange, Shape

_SHAPE = r"""
SELECT json_build_object(
    'root', pg_partition_root(own)::text,
    'key', (SELECT json_agg(attname ORDER BY attnum) FROM pg_attribute JOIN pg_index ON indrelid = own AND indisprimary
        WHERE attrelid = own AND attnum = ANY(indkey)),
    'generated', (SELECT json_agg(attname) FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = own AND adnum = attnum
        WHERE attrelid = own AND (attidentity != '' OR pg_get_expr(adbin, own) ~ 'nextval\(|uuid\w*\(|random\(')),
    'times', (SELECT json_agg(attname) FROM pg_attribute
        WHERE attrelid = own AND atttypid::regtype::text ~ '^(time|interval)'),
    'references', (SELECT json_object_agg(attname, confrelid::regclass::text) FROM pg_constraint JOIN pg_attribute
        ON attrelid = own AND ARRAY[attnum] = conkey WHERE conrelid = own AND contype = 'f'),
    'others', (SELECT json_agg(relname) FROM pg_class WHERE relkind = 'r' AND relnamespace = '{schema}'::regnamespace))
FROM to_regclass('{schema}.{table}') own
"""


@dataclass
class Transaction:
    """What one has reported."""

    rows: list[tuple[str, str, Row | None, Row | None]] = field(default_factory=list)  # schema, table, old and new
    digest: int = 0  # that it adds to the database's

    def add(self, reported: bytes) -> None:
        change = msgspec.json.decode(reported)
        if len(change) == 2:  # of the schema
            self.digest += hash(reported)
            return
        schema, table, old, new = change
        self.rows.append((schema, table, old, new))
        for row, sign in ((old, -1), (new, 1)):
            self.digest += 0 if row is None else sign * hash((schema, table, msgspec.json.encode(row)))

    @property
    def tables(self) -> list[str]:
        return sorted({name_table(schema, table) for schema, table, _, _ in self.rows})


def name_table(schema: str, table: str) -> str:
    return table if schema == "public" else f"{schema}.{table}"


def describe_rows(
    transaction: Transaction, server: Postgres, database: bytes, shapes: dict[object, Any]
) -> Iterator[tuple[RowChange, frozenset[str]]]:
    """Each with the other tables of its schema. A table is looked up once for each set of its columns."""
    for schema, table, old, new in transaction.rows:
        known = schema, table, tuple(old or new or ())
        if known not in shapes:
            shapes[known] = _look_up(server, database, schema, table)
        name, shape, others = shapes[known]
        yield RowChange(name, shape, old, new), others


def _look_up(server: Postgres, database: bytes, schema: str, table: str) -> tuple[str, Shape, frozenset[str]]:
    found = cast(dict[str, Any], server.ask(database, _SHAPE.format(schema=_quote(schema), table=_quote(table))))
    references = {column: name.replace('"', "") for column, name in (found["references"] or {}).items()}
    generated, times, others = (frozenset(found[each] or ()) for each in ("generated", "times", "others"))
    name = (found["root"] or "").replace('"', "") or name_table(schema, table)
    return name, Shape(tuple(found["key"] or ()), generated, times, references), others


def _quote(name: str) -> str:
    """As a name, inside a string."""
    return '"{}"'.format(name.replace('"', '""').replace("'", "''"))
