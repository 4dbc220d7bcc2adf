"""The parts of a draft that are about databases: where they are, what they start from, and which tables are effects."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from indoubt.tester.boundaries.data.names import sounds_like_state, sounds_like_work
from indoubt.tester.boundaries.data.postgres.boundary import PostgresBoundary
from indoubt.tester.boundaries.data.redis.boundary import RedisBoundary
from indoubt.tester.boundaries.data.row_effects import Table
from indoubt.tester.boundaries.data.rows import RowChange, net_changes
from indoubt.tester.boundaries.learning import Observations

Entry = tuple[str, dict[str, Any]]  # a server's table in the contract, and its keys

MAX_SCHEMA_BYTES = 2**20  # that are read of a file, to tell what it is

_KINDS = (PostgresBoundary, RedisBoundary)
_URL = re.compile(r"""\b(?:postgres(?:ql)?(?:\+\w+)?|rediss?)://[^\s"'`]+""")
_NAMES_URL = re.compile(r"(\w*_)?(URL|URI|DSN|CONN(ECTION)?(_STR(ING)?)?|CONNINFO|BROKER|BACKEND)")
_NAMES_POSTGRES = re.compile(r"POSTGRES|(^|_)PG|SUPABASE_DB|NEON")
_NAMES_DATABASE = re.compile(r"DATABASE|(^|_)DB_|^DSN$")
_NAMES_REDIS = re.compile(r"REDIS|VALKEY|^KV_URL")
_POSTGRES_DRIVERS = re.compile(r"""psycopg|asyncpg|pg8000|[pP]ostgres|pgx|["']pg["']""")
_SCHEMA_FILES = ("*.sql", "*/*.sql", "*/migrations/*.sql", "migrations/*/*.sql", "*/migrations/*/*.sql")
_MIGRATORS = {"alembic.ini": ["alembic", "upgrade", "head"], "manage.py": ["python", "manage.py", "migrate"]}


def server_for_url(url: str) -> Entry | None:
    found = ((kind.TABLE, kind.entry_for_url(url)) for kind in _KINDS)
    return next(((table, keys) for table, keys in found if keys is not None), None)


def servers_in_source(source: str) -> Iterator[Entry]:
    """On a port of its own, which no attempt to connect would show to be a database's."""
    for url in dict.fromkeys(_URL.findall(source)):
        table, keys = server_for_url(url) or ("", {})
        usual = (f":{port}" for kind in _KINDS for port in kind.PORTS)
        if "host" in keys and not keys["host"].endswith(tuple(usual)):
            yield table, {key: value for key, value in keys.items() if key != "scheme"}


def server_for_variable(name: str, sample: str, source: str) -> Entry | None:
    """For one that the agent is not given by its own .env file."""
    if entry := server_for_url(sample):
        usual = entry[1]["scheme"] in ("postgresql", "redis", "rediss")
        return entry[0], {"env": name} | ({} if usual else {"scheme": entry[1]["scheme"]})
    has_default = re.search(rf"""{name}["']?\]?\s*(,|\|\||\?\?|\)\s*or)\s*f?["'`]\w""", source)
    if has_default or "://" in sample or not _NAMES_URL.fullmatch(name):
        return None
    if _NAMES_REDIS.search(name) or (re.search(r"BROKER|RESULT_BACKEND", name) and "amqp" not in source):
        return RedisBoundary.TABLE, {"env": name}
    if _NAMES_POSTGRES.search(name) or (_NAMES_DATABASE.search(name) and not re.search(r"(?i)mysql|mongo", source)):
        if not _POSTGRES_DRIVERS.search(source) and "sqlite" in source.lower():
            return None
        is_async = "create_async_engine" in source and "psycopg" not in source
        return PostgresBoundary.TABLE, {"env": name} | ({"scheme": "postgresql+asyncpg"} if is_async else {})
    return None


def find_schema(folder: Path) -> list[str]:
    """Files that make tables, and then those that only fill them."""
    paths = sorted({path for pattern in _SCHEMA_FILES for path in folder.glob(pattern) if path.is_file()})
    names = [str(path.relative_to(folder)) for path in paths]
    names = [name for name in names if not re.search(r"(?i)(^|/)(\.|node_modules|tests?/)|down|drop|rollback", name)]
    making, filling = [], []
    for name in names:
        with open(folder / name, "rb") as file:
            text = file.read(MAX_SCHEMA_BYTES)
        if re.search(rb"(?i)\b(create|alter)\s+(table|type|(unique\s+)?index|schema|extension)", text):
            making.append(name)
        elif re.search(r"(?i)seed|fixture|data|sample", name):
            filling.append(name)
    migrations = [name for name in making if "migrations/" in name]
    whole = [name for name in making if name not in migrations]
    return [*(whole or migrations), *filling] if making else []


def find_migrator(folder: Path) -> list[str] | None:
    return next((command for name, command in _MIGRATORS.items() if (folder / name).is_file()), None)


def sort_tables(seen: Observations, *, has_other_effects: bool) -> tuple[list[Table], list[str]]:
    """Those that a run wrote, as effects and as state."""
    by_table: dict[Table, list[RowChange]] = {}
    for table, change in (pair for transaction in seen.transactions for pair in transaction):
        by_table.setdefault(table, []).append(change)
    lasting = {table: net for table, changes in by_table.items() if (net := net_changes(changes))}
    # Handing out work is an effect. Working through it is the agent's progress.
    worked = {table for table, changes in by_table.items() if any(change.old is not None for change in changes)}
    worked = {table for table in worked if sounds_like_work(table.route)}
    effects = [table for table, net in lasting.items() if table not in worked and not _tracks_progress(table, net)]
    if not effects and not has_other_effects:
        effects = [table for table in lasting if not sounds_like_state(table.route, has_other_effects=False)]
    return effects, [table.route for table in by_table if table not in effects]


def _tracks_progress(table: Table, changes: list[RowChange]) -> bool:
    if sounds_like_state(table.route, has_other_effects=True):
        return True
    # A key that is only set, or a row that is nothing but its key, cannot be made twice. It marks what has been done.
    if table.is_redis:
        return all(change.shape.key == ("key",) and not _holds_amount(change) for change in changes)
    return all(_is_only_a_key(change) for change in changes)


def _holds_amount(change: RowChange) -> bool:
    """Neither a flag nor a Unix time."""
    return any(isinstance(value, int | float) and 1 < abs(value) < 1e9 for value in (change.new or {}).values())


def _is_only_a_key(change: RowChange) -> bool:
    shape, own_key = change.shape, set(change.shape.key) - change.shape.generated
    return change.old is None and len(own_key) == 1 and set(change.new or ()) <= own_key | shape.times
