"""The store in PostgreSQL. A change is one statement, so it costs one round trip."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import chain
from queue import SimpleQueue
from typing import Any, TypeVar

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from indoubt.store.base import (
    APPEND,
    PUT,
    SCHEMA_VERSION,
    TABLES,
    Change,
    ConnectionLostError,
    Reader,
    Store,
    StoreError,
)

MAX_CONNECTIONS = 8

Result = TypeVar("Result")

_CLOCK_CHECK_SECONDS = 60.0
_MOST_CHANGES_JOINED = 64  # each takes a few of the server's lock slots
_SCHEMA = f"""
{TABLES.format(key='TEXT COLLATE "C"', serial="BIGINT GENERATED ALWAYS AS IDENTITY")}
INSERT INTO indoubt_schema VALUES ({SCHEMA_VERSION});

CREATE FUNCTION indoubt_refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN RAISE EXCEPTION 'the log is append-only'; END $$;
CREATE TRIGGER indoubt_log_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON indoubt_log
    EXECUTE FUNCTION indoubt_refuse();

-- An advisory lock covers a document that does not exist yet, and a volatile function reads after it is taken.
CREATE FUNCTION indoubt_holds(the_space text, the_key text, seen bigint, will_write boolean)
RETURNS boolean VOLATILE LANGUAGE plpgsql AS $$
DECLARE
    lock_id bigint := hashtextextended(the_space || ' ' || the_key, 0);
    -- An expression, since PERFORM would start a whole executor.
    locked boolean := CASE WHEN will_write THEN pg_advisory_xact_lock(lock_id) IS NULL
        ELSE pg_advisory_xact_lock_shared(lock_id) IS NULL END;
    stored bigint;
BEGIN
    SELECT version INTO stored FROM indoubt_documents WHERE space = the_space AND key = the_key;
    RETURN seen = coalesce(stored, 0);
END $$;
"""
# Small changes are quicker with a statement of their own shape. Large ones have too many shapes to prepare.
_MOST_ROWS_SPELLED_OUT = 7
_WRITES = "SELECT w->>0, w->>1, (w->>2)::bigint, (w->>3)::float8, w->>4 FROM valid, jsonb_array_elements($2::jsonb) w"
_ANY_CHANGE = f"""
WITH valid AS MATERIALIZED (SELECT WHERE (
    SELECT bool_and(indoubt_holds(r->>0, r->>1, (r->>2)::bigint, (r->>3)::boolean))
    FROM jsonb_array_elements($1::jsonb) r)),
put AS ({PUT.format(rows=_WRITES)}),
logged AS ({APPEND.format(rows="SELECT e->>0, e->>1 FROM valid, jsonb_array_elements($3::jsonb) e")})
SELECT 1 FROM valid
""".encode()
_SESSION = """
SELECT set_config('default_transaction_isolation', 'read committed', false), set_config('lock_timeout', $1, false),
    set_config('enable_seqscan', 'off', false), set_config('jit', 'off', false),
    set_config('plan_cache_mode', 'force_generic_plan', false),
    CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END
"""


class Cursor(psycopg.RawCursor[Any]):
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        super().__init__(connection)
        self._names: dict[bytes, bytes] = {}

    def run_prepared(self, sql: bytes, values: list[Any]) -> int:
        """Straight through libpq: psycopg's adapters cost as much as the server's own work on a change."""
        line = self.connection.pgconn
        if sql not in self._names:
            name = b"indoubt%d" % len(self._names)
            _checked(line.prepare(name, sql))
            self._names[sql] = name
        return _checked(line.exec_prepared(self._names[sql], values)).ntuples


def _checked(result: PGresult) -> PGresult:
    if result.status not in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        raise psycopg.OperationalError(result.error_message.decode(errors="replace").partition("\n")[0])
    return result


class PostgresStore(Store):
    has_own_clock = True

    def __init__(self, url: str, timeout: float, create: bool) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:
            raise StoreError("the PostgreSQL URL cannot be parsed") from None  # psycopg's message may quote a password
        self.name = f"PostgreSQL database {given.get('dbname', '')!r} at {given.get('host', 'the default host')}"
        self._timeout = timeout
        # Without these, a server that vanishes leaves a caller waiting for hours.
        patience = {"connect_timeout": max(2, round(timeout)), "tcp_user_timeout": round(timeout * 3000)}
        self._settings: dict[str, Any] = {"keepalives_idle": max(1, round(timeout)), **patience, **given}
        self._settings["client_encoding"] = "UTF8"
        self._idle: list[Cursor] = []
        self._inherited: list[Cursor] = []
        self._start_pool()
        super().__init__()
        self._use(self._prepare_schema, create)
        self._check_clock()

    def now(self) -> float:
        return time.monotonic() + self._clock_offset

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        rows: list[Any] = self._use(lambda cursor: cursor.execute(_numbered(sql), values).fetchall())
        return rows

    def apply(self, change: Change) -> bool:
        if time.monotonic() > self._clock_checked + _CLOCK_CHECK_SECONDS:
            self._check_clock()
        written = {write[:2] for write in change.writes}
        reads = sorted(change.reads)  # everyone locks in the same order, so nobody deadlocks
        if max(len(reads) + len(change.writes), len(change.log)) > _MOST_ROWS_SPELLED_OUT:
            parts = [(*read, read[:2] in written) for read in reads], change.writes, change.log
            return self._use(Cursor.run_prepared, _ANY_CHANGE, [msgspec.json.encode(part) for part in parts]) > 0
        sql = _statement(tuple(read[:2] in written for read in reads), len(change.writes), len(change.log))
        rows = chain(reads, change.writes, change.log)
        values = [None if value is None else str(value).encode() for row in rows for value in row]
        return self._use(Cursor.run_prepared, sql, values) > 0

    def apply_all(self, changes: list[Change]) -> list[bool]:
        if len(changes) == 1:
            return [self.apply(changes[0])]
        outcomes: list[bool] = []
        for start in range(0, len(changes), _MOST_CHANGES_JOINED):
            some = changes[start : start + _MOST_CHANGES_JOINED]
            joined = _join(some)
            outcomes += [True] * len(some) if joined and self.apply(joined) else self._threads.map(self.apply, some)
        return outcomes

    @contextmanager
    def snapshot(self) -> Iterator[Reader]:
        try:
            with closing(self._connect()) as connection:
                cursor = psycopg.RawCursor(connection)
                cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
                yield Reader(lambda sql, values=(): cursor.execute(_numbered(sql), values).fetchall())
        except psycopg.Error as error:
            raise StoreError(f"{self.name}: {error}") from error

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for cursor in idle:
            cursor.connection.close()

    def around_fork(self, phase: str) -> None:
        if phase == "child":
            self._inherited += self._idle  # closing them would end the parent's sessions
            self._start_pool()

    def _start_pool(self) -> None:
        self._idle = []
        self._room: SimpleQueue[None] = SimpleQueue()  # a semaphore, but in C
        for _ in range(MAX_CONNECTIONS):
            self._room.put(None)
        self._threads = ThreadPoolExecutor(MAX_CONNECTIONS, "indoubt-postgres")

    def _use(self, action: Callable[..., Result], *args: Any) -> Result:
        self._room.get()
        cursor = None
        try:
            try:
                cursor = self._idle.pop()
            except IndexError:
                cursor = Cursor(self._connect())
            result = action(cursor, *args)
        except BaseException as error:
            was_lost = cursor is not None and cursor.connection.broken
            if cursor is not None:
                cursor.connection.close()
            if was_lost:
                self.close()  # the others went the same way
                raise ConnectionLostError(f"{self.name}: the connection was lost ({error})") from error
            if isinstance(error, psycopg.Error):
                raise StoreError(f"{self.name}: {error}") from error
            raise
        else:
            self._idle.append(cursor)
            return result
        finally:
            self._room.put(None)

    def _connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings)
        psycopg.RawCursor(connection).execute(_SESSION, [f"{round(self._timeout * 1000)}ms"])
        return connection

    def _prepare_schema(self, cursor: Cursor, create: bool) -> None:
        cursor.execute("BEGIN")
        cursor.execute("SELECT pg_advisory_xact_lock(hashtext('indoubt_schema'))")
        exists = "SELECT 1 FROM pg_class WHERE relname = 'indoubt_schema' AND pg_table_is_visible(oid)"
        if cursor.execute(exists).rowcount:
            self.check_version(cursor.execute("SELECT coalesce(max(version), 0) FROM indoubt_schema").fetchall()[0][0])
        elif create:
            cursor.execute(_SCHEMA.encode(), prepare=False)
        else:
            raise StoreError(f"{self.name} holds no ledger")
        cursor.execute("COMMIT")

    def _check_clock(self) -> None:
        """Leases and expiries go by the server's clock, whatever each machine believes the time to be."""
        ((server_time,),) = self.query("SELECT extract(epoch FROM clock_timestamp())::float8")
        self._clock_checked = time.monotonic()
        self._clock_offset: float = server_time - self._clock_checked


def _join(changes: list[Change]) -> Change | None:
    """One change that does the work of all, unless one of them writes what another reads."""
    readers = Counter(read[:2] for change in changes for read in change.reads)
    writes = [write for change in changes for write in change.writes]
    if any(readers[write[:2]] > 1 for write in writes):
        return None
    reads = {read for change in changes for read in change.reads}
    return Change(list(reads), writes, [entry for change in changes for entry in change.log])


@functools.cache
def _numbered(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return (first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))).encode()


@functools.lru_cache(maxsize=256)
def _statement(will_write: tuple[bool, ...], writes: int, entries: int) -> bytes:
    holds = "true"
    for exclusive in reversed(will_write):  # CASE is the one construct whose order of evaluation is promised
        holds = f"CASE WHEN indoubt_holds(?, ?, ?::bigint, {exclusive}) THEN {holds} END"
    steps = [f"valid AS MATERIALIZED (SELECT WHERE {holds})"]
    if writes:
        rows = ", ".join(["(?, ?, ?::bigint, ?::float8, ?)"] * writes)
        steps.append(f"put AS ({PUT.format(rows=f'SELECT new.* FROM valid, (VALUES {rows}) AS new')})")
    if entries:
        rows = ", ".join(["(?, ?)"] * entries)
        steps.append(f"logged AS ({APPEND.format(rows=f'SELECT new.* FROM valid, (VALUES {rows}) AS new')})")
    return _numbered(f"WITH {', '.join(steps)} SELECT 1 FROM valid")
