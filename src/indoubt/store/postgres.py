"""The store in PostgreSQL. A change is one statement, so it costs one round trip."""

import functools
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import unquote

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from indoubt.store import postgres_schema
from indoubt.store.base import (
    APPEND,
    MAX_REWRITTEN_BYTES,
    PUT,
    SCHEMA_VERSION,
    Change,
    ConnectionLostError,
    Reader,
    Store,
    StoreError,
    Upgrade,
)
from indoubt.store.postgres_session import Session

MAX_CONNECTIONS = 8


_CLOCK_CHECK_SECONDS = 60.0
_CLOCK_TOLERANCE_SECONDS = 0.5
_SLOWEST_BYTES_PER_SECOND = 100_000
_MAINTENANCE_SECONDS = 3600.0  # for a migration or a vacuum
_MOST_CHANGES_JOINED = 128  # each takes a few of the server's lock slots
_OUR_NAMES = re.compile(r"\bindoubt_(schema|documents|log|named|holds|unchanged|refuse)\b")
_SCHEMA_IN_URL = re.compile(rf"(?<=[?&]){postgres_schema.SCHEMA_PARAMETER}=([^&]*)&?")
# No clock of ours can be trusted to count a suspend, so the server compares its own with what we believe.
_IS_ON_TIME = "abs(date_part('epoch', statement_timestamp()) - ?::float8) < ?::float8"
_ANY_CHANGE = f"""
WITH valid AS MATERIALIZED (SELECT WHERE CASE WHEN {_IS_ON_TIME} THEN (
    SELECT coalesce(bool_and(indoubt_unchanged(r->>0, r->>1, (r->>2)::bigint, (r->>3)::boolean)), true)
    FROM jsonb_array_elements(?::jsonb) r) END),
put AS ({
    PUT.format(
        rows='''SELECT w->>0, w->>1, (w->>2)::bigint, (w->>3)::float8, w->>4
    FROM valid, jsonb_array_elements(?::jsonb) w'''
    )
}),
logged AS ({APPEND.format(rows="SELECT e->>0, e->>1 FROM valid, jsonb_array_elements(?::jsonb) e")})
SELECT (SELECT 1 FROM valid), date_part('epoch', statement_timestamp())
"""
# Small changes are quicker with a statement of their own shape. Large ones have too many shapes to prepare.
_MOST_ROWS_SPELLED_OUT = 7


class PostgresStore(Store):
    DIALECT = "postgresql"
    IDENTITY_QUERY = "SELECT CAST(current_database() AS text), CAST(to_regclass(CAST(? AS text)) AS bigint)"
    has_own_clock = True

    def __init__(self, url: str, upgrade: Upgrade, timeout: float, create: bool) -> None:
        named = _SCHEMA_IN_URL.search(url)
        try:
            given = conninfo_to_dict(_SCHEMA_IN_URL.sub("", url).rstrip("?&") if named else url)
        except psycopg.Error:
            raise StoreError("the PostgreSQL URL cannot be parsed") from None  # psycopg's message may quote a password
        self.name = f"PostgreSQL database {given.get('dbname', '')!r} at {given.get('host', 'the default host')}"
        # Without these, a connection to a server that has vanished stays in the pool for hours.
        patience = {"connect_timeout": max(2, round(timeout)), "tcp_user_timeout": round(timeout * 3000)}
        self._settings: dict[str, Any] = {"keepalives_idle": max(1, round(timeout)), **patience, **given}
        self._settings["client_encoding"] = "UTF8"
        self._schema = ""
        self._idle: list[Session] = []
        self._inherited: list[Session] = []
        self._start_pool()
        super().__init__(timeout)
        self._use(self._prepare_schema, unquote(named[1]) if named else None, upgrade, create)
        self.identity_values = [self.with_own_names("indoubt_documents")]
        self._clock_jumped = 0.0
        self._check_clock()

    def now(self) -> float:
        return time.monotonic() + self._clock_offset

    def apply_all(self, changes: list[Change]) -> list[bool]:
        if len(changes) == 1:
            return [self._apply(changes[0])]
        if len(changes) <= _MOST_CHANGES_JOINED and (joined := _join(changes)) and self._apply(joined):
            return [True] * len(changes)
        half = len(changes) // 2
        return self.apply_all(changes[:half]) + self.apply_all(changes[half:])

    @contextmanager
    def snapshot(self) -> Iterator[Reader]:
        def query(sql: str, values: Sequence[object] = ()) -> list[Any]:
            session.deadline = time.monotonic() + self.timeout
            return session.query(_in_schema(sql, self._schema), values)

        try:
            with closing(Session(self._settings, self.timeout, time.monotonic() + self.timeout)) as session:
                session.run_script("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
                yield Reader(query)
        except ConnectionLostError as error:
            raise StoreError(f"{self.name}: {error}") from error

    def give_space_back(self) -> None:
        def vacuum(session: Session) -> None:
            table = _in_schema("indoubt_documents", self._schema).decode()
            session.deadline = time.monotonic() + _MAINTENANCE_SECONDS
            session.run_script(f"VACUUM {table}")
            if session.query(b"SELECT pg_total_relation_size($1::regclass)", [table])[0][0] <= MAX_REWRITTEN_BYTES:
                session.run_script(f"VACUUM (FULL, SKIP_LOCKED) {table}")

        self._use(vacuum)

    def with_own_names(self, sql: str) -> str:
        return _qualify(sql, self._schema)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for session in idle:
            session.close()

    def around_fork(self, phase: str) -> None:
        if phase == "child":
            self._inherited += self._idle  # closing them would end the parent's sessions
            self._start_pool()

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        try:
            return self._use(Session.query, _in_schema(sql, self._schema), values)
        except ConnectionLostError:  # perhaps only an idle one
            return self._use(Session.query, _in_schema(sql, self._schema), values)

    def _apply(self, change: Change) -> bool:
        if time.monotonic() > self._clock_checked + _CLOCK_CHECK_SECONDS:
            self._check_clock()
        if change.decided < self._clock_jumped:
            return False
        written = {write[:2] for write in change.writes}
        reads = sorted(change.reads)  # everyone locks in the same order, so nobody deadlocks
        values: list[Any]
        if max(len(reads) + len(change.writes), len(change.log)) > _MOST_ROWS_SPELLED_OUT:
            parts = [(*read, read[:2] in written) for read in reads], change.writes, change.log
            sql, values = _ANY_CHANGE, [msgspec.json.encode(part) for part in parts]
        else:
            sql = _statement(tuple([read[:2] in written for read in reads]), len(change.writes), len(change.log))
            rows = chain(reads, change.writes, change.log)
            values = [None if value is None else str(value).encode() for row in rows for value in row]
        return self._use(self._commit, _in_schema(sql, self._schema), values)

    def _commit(self, session: Session, sql: bytes, values: list[Any]) -> bool:
        believed = time.monotonic() + self._clock_offset
        tolerance = self._tolerance + sum(map(len, filter(None, values))) / _SLOWEST_BYTES_PER_SECOND
        result = session.commit_statement(sql, [b"%f" % believed, b"%f" % tolerance, *values])
        if result.get_value(0, 0) is not None:
            return True
        server_time = float(result.get_value(0, 1) or 0)
        if abs(server_time - believed) >= tolerance:
            self._read_clock(session)
            self._clock_jumped = server_time if server_time > believed else 0.0
        return False

    def _start_pool(self) -> None:
        self._idle = []
        self._room: SimpleQueue[None] = SimpleQueue()  # a semaphore, but in C
        for _ in range(MAX_CONNECTIONS):
            self._room.put(None)

    def _use[Result](self, action: Callable[..., Result], *args: Any) -> Result:
        deadline, session = time.monotonic() + self.timeout, None
        try:
            self._room.get(timeout=self.timeout)
        except Empty:
            raise StoreError(f"{self.name}: no connection came free within {self.timeout:g} s") from None
        try:
            try:
                session = self._idle.pop()
                session.deadline = deadline
            except IndexError:
                session = Session(self._settings, self.timeout, deadline)
            result = action(session, *args)
        except BaseException as error:
            if session is not None:
                session.close()
            if isinstance(error, ConnectionLostError):
                self.close()  # the others went the same way
            if isinstance(error, StoreError) and not str(error).startswith(self.name):
                raise type(error)(f"{self.name}: {error}") from error
            raise
        else:
            self._idle.append(session)
            return result
        finally:
            self._room.put(None)

    def _prepare_schema(self, session: Session, named: str | None, upgrade: Upgrade, create: bool) -> None:
        def query(sql: str, values: Sequence[object] = ()) -> list[Any]:
            return session.query(_in_schema(sql, self._schema), values)

        def run(*scripts: str) -> None:
            session.run_script(_in_schema("".join(scripts), self._schema).decode())

        session.begin()
        session.deadline = time.monotonic() + _MAINTENANCE_SECONDS
        session.run_script("SET LOCAL lock_timeout = 0; SET LOCAL enable_seqscan = on")
        session.run_script("SELECT pg_advisory_xact_lock(hashtext('indoubt_schema'))")
        self._schema, exists = postgres_schema.choose_schema(query, named)
        if exists:
            ((version,),) = query("SELECT coalesce(max(version), 0) FROM indoubt_schema")
            self.check_version(version)
            if version < SCHEMA_VERSION:
                run(postgres_schema.BEFORE_UPGRADE)
                upgrade(query)
                run(postgres_schema.AFTER_UPGRADE, postgres_schema.UNCHANGED_FUNCTION)
        elif create:
            run(postgres_schema.NEW_TABLES, postgres_schema.UNCHANGED_FUNCTION)
            if named is not None:
                run(postgres_schema.NAMED_MARK)
            self.is_new = True
        else:
            raise StoreError(f"{self.name} holds no ledger")
        session.run_script("COMMIT")

    def _check_clock(self) -> None:
        self._use(self._read_clock)

    def _read_clock(self, session: Session) -> None:
        """Leases and expiries go by the server's clock, whatever each machine believes the time to be."""
        asked = time.monotonic()
        ((server_time,),) = session.query(b"SELECT date_part('epoch', clock_timestamp())")
        self._clock_checked: float = time.monotonic()
        self._clock_offset: float = server_time - self._clock_checked
        self._tolerance: float = _CLOCK_TOLERANCE_SECONDS + 3 * (self._clock_checked - asked)


def _join(changes: list[Change]) -> Change | None:
    """One change that does the work of all, unless one of them writes what another reads."""
    readers = Counter([read[:2] for change in changes for read in change.reads])
    writes = [write for change in changes for write in change.writes]
    if any(readers.get(write[:2], 0) > 1 for write in writes):
        return None
    reads = {read for change in changes for read in change.reads}
    log = [entry for change in changes for entry in change.log]
    return Change(list(reads), writes, log, min([change.decided for change in changes]))


@functools.lru_cache(maxsize=1024)
def _in_schema(sql: str, schema: str) -> bytes:
    """With numbered parameters, and with our names qualified, so that search_path has no say."""
    first, *rest = sql.split("?")
    numbered = first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))
    return _qualify(numbered, schema).encode()


@functools.lru_cache(maxsize=1024)
def _qualify(sql: str, schema: str) -> str:
    prefix = '"{}".'.format(schema.replace('"', '""')) if schema else ""
    return _OUR_NAMES.sub(lambda name: prefix + name[0], sql)


@functools.lru_cache(maxsize=256)
def _statement(will_write: tuple[bool, ...], writes: int, entries: int) -> str:
    holds = "true"
    for exclusive in reversed(will_write):  # CASE is the one construct whose order of evaluation is promised
        holds = f"CASE WHEN indoubt_unchanged(?, ?, ?::bigint, {exclusive}) THEN {holds} END"
    steps = [f"valid AS MATERIALIZED (SELECT WHERE CASE WHEN {_IS_ON_TIME} THEN {holds} END)"]
    if writes:
        rows = ", ".join(["(?, ?, ?::bigint, ?::float8, ?)"] * writes)
        steps.append(f"put AS ({PUT.format(rows=f'SELECT new.* FROM valid, (VALUES {rows}) AS new')})")
    if entries:
        rows = ", ".join(["(?, ?)"] * entries)
        steps.append(f"logged AS ({APPEND.format(rows=f'SELECT new.* FROM valid, (VALUES {rows}) AS new')})")
    return f"WITH {', '.join(steps)} SELECT (SELECT 1 FROM valid), date_part('epoch', statement_timestamp())"
