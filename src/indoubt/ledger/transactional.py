"""Effects that are rows in the ledger's own database, written on the user's connection along with their receipts.

Invariants:
- The receipt is written before the function runs, in the same transaction. So no commit holds one without the other.
- Every document that a decision reads is locked first, and stays locked until that transaction ends.
- A call that fails leaves nothing, and so there is never any doubt.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast
from weakref import WeakSet

from msgspec.structs import replace

from indoubt.history.ledger import Effect, Request
from indoubt.ledger import results
from indoubt.ledger.attempts import Finish, Ruling
from indoubt.ledger.call import Call
from indoubt.ledger.connections import Connection, Steps
from indoubt.ledger.context import Current, running
from indoubt.ledger.queue import Begin, Commit, Decision
from indoubt.ledger.tables import EFFECTS, JOBS, address
from indoubt.store.base import APPEND, PUT, Change, Store, StoreError
from indoubt.store.documents import TEXTS_PREFIX
from indoubt.store.transactions import Transaction

_Place = tuple[str, str]

_READ = "SELECT version, body FROM indoubt_documents WHERE space = ? AND key = ?"
_LOCK = "indoubt_unchanged(?, ?, 0, {is_exclusive})"  # true if the document does not exist


class _UnreadError(Exception):
    pass


class _KnownRows:
    """Stands in for the store while an operation decides."""

    def __init__(self, store: Store) -> None:
        self.now = store.now
        self.rows: dict[_Place, tuple[int, str] | None] = {}

    def read(self, space: str, key: str) -> tuple[int, str] | None:
        if (space, key) not in self.rows:
            raise _UnreadError(space, key)
        return self.rows[space, key]


class SharedDatabase:
    """A ledger's store, as the user's connections reach it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known_sources: WeakSet[Any] = WeakSet()
        self._identity = store.query(store.IDENTITY_QUERY, store.identity_values)
        store.check_shareable()

    def run(self, connection: Connection, call: Call) -> Steps[Any]:
        ruling, result = yield from self._in_transaction(connection, self._attempt(connection, call))
        return result if ruling.status == "STARTED" else call.conclude(ruling)

    def enqueue(self, connection: Connection, request: Request, effect_id: str) -> Steps[Decision]:
        def decide(transaction: Transaction) -> Decision:
            begun = Begin(request).decide(transaction)
            return begun if begun.status == "DENIED" else Commit(request.id, effect_id).decide(transaction)

        def steps() -> Steps[Decision]:
            transaction, decision = yield from self._decide(connection, request.job, request.key, decide)
            yield from self._write(connection, transaction.as_change())
            return decision

        yield from self._check_database(connection)
        yield from connection.join()
        if not connection.is_in_transaction:
            raise ValueError("the connection commits each statement by itself, so begin a transaction first")
        return (yield from self._in_transaction(connection, steps()))

    def _in_transaction[Result](self, connection: Connection, steps: Steps[Result]) -> Steps[Result]:
        try:
            yield from connection.begin()
            result = yield from steps
        except GeneratorExit:
            raise
        except BaseException as error:
            yield from connection.give_up(error)
            raise
        yield from connection.end()
        return result

    def _attempt(self, connection: Connection, call: Call) -> Steps[tuple[Ruling, Any]]:
        start = call.start
        start.token = "transactional"  # no record ever holds it

        def decide(transaction: Transaction) -> Ruling:
            ruling = start.decide(transaction)
            if ruling.status == "STARTED" and (begun := ruling.record) is not None:
                Finish(begun.job, begun.key, start.token, begun.attempts, begun.digest, "COMMITTED").decide(transaction)
            return ruling

        yield from self._check_database(connection)
        transaction, ruling = yield from self._decide(connection, start.caller.job, start.key, decide)
        yield from self._write(connection, transaction.as_change())
        if ruling.status != "STARTED":
            return ruling, None
        place = EFFECTS.name, address(start.caller.job, start.key)
        record: Effect = transaction.written[place][1]
        token = running.set(Current(record.job, record.key, record.attempts, running.get(), record.key_number))
        try:
            result = yield call.work(None)
        finally:
            running.reset(token)
        yield from connection.check_still_open()
        text, types = results.store(result)
        version = transaction.seen[place][0] + 1
        rows = EFFECTS.rows(place[1], version, None, replace(record, result=text, result_types=types), record)
        yield from self._write(connection, Change([], rows, [], 0))
        return ruling, result

    def _check_database(self, connection: Connection) -> Steps[None]:
        store = self._store
        if connection.dialect == "postgresql" and connection.source in self._known_sources:
            return
        is_same = connection.dialect == store.DIALECT
        if not is_same or (yield from connection.query(store.IDENTITY_QUERY, store.identity_values)) != self._identity:
            raise StoreError(f"the connection leads to another database than the ledger's, which is {store.name}")
        if connection.dialect == "postgresql":
            self._known_sources.add(connection.source)

    def _decide[Reply](
        self, connection: Connection, job: str, key: str, decide: Callable[[Transaction], Reply]
    ) -> Steps[tuple[Transaction, Reply]]:
        known, wanted = _KnownRows(self._store), [(EFFECTS.name, address(job, key)), (JOBS.name, job)]
        while True:
            yield from self._read(connection, wanted, known)
            transaction = Transaction(cast(Store, known), None)
            try:
                return transaction, decide(transaction)
            except _UnreadError as unread:
                wanted = [cast(_Place, unread.args)]

    def _read(self, connection: Connection, places: list[_Place], known: _KnownRows) -> Steps[None]:
        are_absent = [False] * len(places)  # SQLite has one lock for all, which the transaction holds
        if connection.dialect == "postgresql" and not places[0][0].startswith(TEXTS_PREFIX):
            locks = ", ".join(_LOCK.format(is_exclusive=space == EFFECTS.name) for space, _ in places)
            values = [part for place in places for part in place]
            (are_absent,) = yield from connection.query(self._store.with_own_names(f"SELECT {locks}"), values)
        for place, is_absent in zip(places, are_absent, strict=True):
            rows = [] if is_absent else (yield from connection.query(self._store.with_own_names(_READ), place))
            known.rows[place] = rows[0] if rows else None

    def _write(self, connection: Connection, change: Change) -> Steps[None]:
        values = [[value for row in rows for value in row] for rows in (change.writes, change.log)]
        statements = _statements(len(change.writes), len(change.log))
        if connection.dialect == "postgresql" and all(values):  # in one round trip
            statements, values = ("WITH put AS ({}) {}".format(*statements),), [values[0] + values[1]]
        for sql, own in zip(statements, values, strict=True):
            if own:
                yield from connection.query(self._store.with_own_names(sql), own)


@functools.lru_cache(maxsize=64)
def _statements(writes: int, entries: int) -> tuple[str, ...]:
    put = PUT.format(rows="VALUES " + ", ".join(["(?, ?, ?, ?, ?)"] * writes))
    return put, APPEND.format(rows="VALUES " + ", ".join(["(?, ?)"] * entries))


def drive[Result](connection: Connection, steps: Steps[Result]) -> Result:
    if connection.is_async:
        raise TypeError("the connection is async, so the function must be too")
    value = None
    try:
        while True:
            value = steps.send(value)
            if inspect.iscoroutine(value):
                value.close()
                value = steps.throw(TypeError("the function returned a coroutine, so declare it with async def"))
    except StopIteration as stop:
        return cast(Result, stop.value)


async def drive_async[Result](steps: Steps[Result]) -> Result:
    try:
        value = next(steps)
        while True:
            try:
                value = await value if inspect.isawaitable(value) else value
            except BaseException as error:
                value = steps.throw(error)
            else:
                value = steps.send(value)
    except StopIteration as stop:
        return cast(Result, stop.value)
