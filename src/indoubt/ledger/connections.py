"""The user's own database connection: sqlite3, aiosqlite, psycopg or SQLAlchemy, sync or async.

Each method is a generator that yields whatever the driver returns, and is sent that back once it has been awaited. So
one piece of code serves both kinds.
"""

import functools
import inspect
import re
import sys
from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Literal

type Steps[Result] = Generator[Any, Any, Result]

# It changes nothing, but takes SQLite's write lock, and has the driver begin a transaction as for any write.
_TAKE_LOCK = "UPDATE indoubt_schema SET version = version WHERE 0"


class EndedTransactionError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("a transactional function must not commit or roll back: the ledger does that, once")


class Connection:
    """One use of it, from `begin` to `end` or `give_up`. Inside a transaction, those are a savepoint's."""

    dialect: Literal["sqlite", "postgresql"]

    def __init__(self, connection: Any) -> None:
        self.own = connection

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.own.commit)

    @property
    def source(self) -> Any:
        """What stays connected to the same database from call to call."""
        return self.own

    @property
    def is_in_transaction(self) -> bool:
        raise NotImplementedError

    def query(self, sql: str, values: Sequence[object] = ()) -> Steps[list[Any]]:
        raise NotImplementedError

    def join(self) -> Steps[None]:
        """Have the driver begin the transaction that it would at the user's next write."""
        if self.dialect == "sqlite":
            yield from self.query(_TAKE_LOCK)
        elif not self.is_in_transaction:
            yield from self.query("SELECT 1")

    def begin(self) -> Steps[None]:
        raise NotImplementedError

    def check_still_open(self) -> Steps[None]:
        """Raises EndedTransactionError."""
        raise NotImplementedError

    def end(self) -> Steps[None]:
        try:
            yield from self._commit()
        except Exception as error:
            yield from self.give_up(error)
            raise

    def give_up(self, error: BaseException) -> Steps[None]:
        with suppress(Exception):  # the transaction has gone already, and `error` says why
            yield from self._roll_back(error)

    def _commit(self) -> Steps[None]:
        raise NotImplementedError

    def _roll_back(self, error: BaseException) -> Steps[None]:
        raise NotImplementedError


class _Sqlite(Connection):
    dialect = "sqlite"

    @property
    def is_in_transaction(self) -> bool:
        return bool(self.own.in_transaction)

    def query(self, sql: str, values: Sequence[object] = ()) -> Steps[list[Any]]:
        rows = yield (yield self.own.execute(sql, values)).fetchall()
        return [tuple(row.values() if isinstance(row, dict) else row) for row in rows]

    def begin(self) -> Steps[None]:
        self._is_outermost = not self.own.in_transaction
        yield self.own.execute("BEGIN IMMEDIATE" if self._is_outermost else _TAKE_LOCK)
        yield self.own.execute("SAVEPOINT indoubt")
        yield self.own.execute("SAVEPOINT indoubt_function")

    def check_still_open(self) -> Steps[None]:
        try:
            yield self.own.execute("RELEASE indoubt_function")
        except sys.modules["sqlite3"].OperationalError:
            raise EndedTransactionError from None

    def _commit(self) -> Steps[None]:
        yield self.own.execute("COMMIT" if self._is_outermost else "RELEASE indoubt")

    def _roll_back(self, error: BaseException) -> Steps[None]:
        if self._is_outermost and self.own.in_transaction:
            yield self.own.execute("ROLLBACK")
        elif self.own.in_transaction:
            yield self.own.execute("ROLLBACK TO indoubt")
            yield self.own.execute("RELEASE indoubt")


class _Psycopg(Connection):
    dialect = "postgresql"

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._psycopg = psycopg = sys.modules["psycopg"]
        self._is_async = isinstance(connection, psycopg.AsyncConnection)
        kind = psycopg.AsyncCursor if self._is_async else psycopg.Cursor
        self._cursor = kind(connection, row_factory=psycopg.rows.tuple_row)

    @property
    def is_in_transaction(self) -> bool:
        return bool(self.own.pgconn.transaction_status != self._psycopg.pq.TransactionStatus.IDLE)

    def query(self, sql: str, values: Sequence[object] = ()) -> Steps[list[Any]]:
        yield self._cursor.execute(_for_psycopg(sql), values)
        rows: list[Any] = (yield self._cursor.fetchall()) if sql.startswith("SELECT") else []
        return rows

    def begin(self) -> Steps[None]:
        self._block = self.own.transaction()
        yield self._block.__aenter__() if self._is_async else self._block.__enter__()

    def check_still_open(self) -> Steps[None]:
        if not self.is_in_transaction:
            raise EndedTransactionError
        yield from ()

    def _commit(self) -> Steps[None]:
        yield self._leave(None, None, None)

    def _roll_back(self, error: BaseException) -> Steps[None]:
        yield self._leave(type(error), error, error.__traceback__)

    def _leave(self, *failure: object) -> object:
        return self._block.__aexit__(*failure) if self._is_async else self._block.__exit__(*failure)


class _SqlAlchemy(Connection):
    """A connection or a session."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._engine = connection.get_bind() if hasattr(connection, "get_bind") else connection.engine
        self.dialect = self._engine.dialect.name

    @property
    def source(self) -> Any:
        return self._engine

    @property
    def is_in_transaction(self) -> bool:
        return bool(self.own.in_transaction())

    def query(self, sql: str, values: Sequence[object] = ()) -> Steps[list[Any]]:
        named = {f"p{number}": value for number, value in enumerate(values)}
        result = yield self.own.execute(_for_sqlalchemy(sql), named)
        return list(map(tuple, result)) if sql.startswith("SELECT") else []

    def begin(self) -> Steps[None]:
        self._outer = self._inner = None
        if not self.is_in_transaction:
            self._outer = yield self.own.begin()
        yield from self.join()
        # Even in a transaction of our own, since an engine that is set to AUTOCOMMIT only pretends to begin one.
        self._inner = yield self.own.begin_nested()

    def check_still_open(self) -> Steps[None]:
        inner = getattr(self._inner, "sync_transaction", self._inner)
        if inner is None or not inner.is_active:
            raise EndedTransactionError
        yield from ()

    def _commit(self) -> Steps[None]:
        for transaction in (self._inner, self._outer):
            if transaction is not None:
                yield transaction.commit()

    def _roll_back(self, error: BaseException) -> Steps[None]:
        if self._outer is not None:
            yield self.own.rollback()
        elif self._inner is not None:
            yield self._inner.rollback()


_BY_LIBRARY = {"sqlite3": _Sqlite, "aiosqlite": _Sqlite, "psycopg": _Psycopg, "sqlalchemy": _SqlAlchemy}


def adapt(connection: Any) -> Connection:
    kind: type = type(connection)
    adapted = _find_adapter(kind)
    if adapted is None:
        raise TypeError(
            "expected a connection of sqlite3, aiosqlite, psycopg or SQLAlchemy, or a session of SQLAlchemy, and got "
            f"{kind.__module__}.{kind.__qualname__}. Name the argument that holds it with connection="
        )
    return adapted(connection)


@functools.lru_cache(maxsize=64)
def _find_adapter(kind: type) -> type[Connection] | None:
    libraries = (base.__module__.partition(".")[0] for base in kind.__mro__)
    found = next((_BY_LIBRARY[name] for name in libraries if name in _BY_LIBRARY), None)
    return found if hasattr(kind, "commit") and hasattr(kind, "execute") else None


@functools.lru_cache(maxsize=256)
def _for_psycopg(sql: str) -> str:
    return sql.replace("%", "%%").replace("?", "%s")


@functools.lru_cache(maxsize=256)
def _for_sqlalchemy(sql: str) -> Any:
    numbers = count()
    return sys.modules["sqlalchemy"].text(re.sub(r"\?", lambda _: f":p{next(numbers)}", sql.replace(":", r"\:")))
