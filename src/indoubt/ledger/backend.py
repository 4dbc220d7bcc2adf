"""Where operations are decided: in a database that this process opens, or by a server."""

import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
lazy from asyncio import Future

from msgspec.structs import replace

from indoubt.history.ledger import Effect, Entry, Grant, State
from indoubt.ledger import version1
from indoubt.ledger.attempts import is_abandoned
from indoubt.ledger.operation import Operation
from indoubt.ledger.pruning import plan_pruning
from indoubt.ledger.queue import NEVER, Delivery, as_delivery
from indoubt.ledger.tables import EFFECTS, GRANTS, LOG, address, queue_spaces
from indoubt.store.base import Store
from indoubt.store.connect import open_store
from indoubt.store.transactions import Transactor
lazy from indoubt.ledger.remote import RemoteBackend
lazy from indoubt.store.async_transactions import AsyncTransactor


class Backend(ABC):
    name: str  # the same in every process, and without a password
    timeout: float
    is_new = False

    @property
    @abstractmethod
    def store(self) -> Store: ...

    @property
    def subject(self) -> str | None:
        """Who every call is by, where that is not the caller's to say."""
        return None

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def perform[Reply](self, operation: Operation[Reply]) -> Reply: ...

    @abstractmethod
    def submit[Reply](self, operation: Operation[Reply]) -> Future[Reply]:
        """For a running event loop. A task that is cancelled while it awaits this first gives it a moment to finish."""

    @abstractmethod
    def effects(self, job: str | None, state: State | None, after: str = "") -> Iterator[Effect]:
        """In the order of their addresses, from the one that follows `after`."""

    @abstractmethod
    def find(self, job: str, key: str) -> Effect | None: ...

    @abstractmethod
    def log(self, job: str | None, key: str | None, after: int = 0) -> Iterator[tuple[int, Entry]]: ...

    @abstractmethod
    def grants(self) -> Iterable[Grant]: ...

    @abstractmethod
    def dead_letters(self) -> Iterable[Delivery]: ...

    @abstractmethod
    def prune(self, older_than: float) -> int: ...

    @abstractmethod
    def close(self) -> None: ...


class LocalBackend(Backend):
    def __init__(self, store: Store) -> None:
        self.name, self.timeout, self.is_new = store.name, store.timeout, store.is_new
        self._store = store
        self._transactor = Transactor(store)

    @property
    def store(self) -> Store:
        return self._store

    @functools.cached_property
    def _async_transactor(self) -> AsyncTransactor:
        return AsyncTransactor(self._transactor)

    def now(self) -> float:
        return self._store.now()

    def perform[Reply](self, operation: Operation[Reply]) -> Reply:
        return self._transactor.run(operation.decide, hopeful=operation.hopeful)

    def submit[Reply](self, operation: Operation[Reply]) -> Future[Reply]:
        return self._async_transactor.submit(operation.decide, hopeful=operation.hopeful)

    def effects(self, job: str | None, state: State | None, after: str = "") -> Iterator[Effect]:
        if state in ("running", "in_doubt"):
            unsettled = self._store.due(EFFECTS.name, math.inf, 2**62)
            rows: Iterable[tuple[str, str]] = sorted(row for row in unsettled if row[0] > after)
        else:
            rows = self._store.scan(EFFECTS.name, "" if job is None else address(job, ""), after)
        records = map(self._as_of_now, EFFECTS.load(self._store, rows))
        return (record for record in records if state in (None, record.state) and job in (None, record.job))

    def find(self, job: str, key: str) -> Effect | None:
        _, record = EFFECTS.read(self._store, address(job, key))
        return None if record is None else self._as_of_now(record)

    def log(self, job: str | None, key: str | None, after: int = 0) -> Iterator[tuple[int, Entry]]:
        subject = None if job is None or key is None else address(job, key)
        return ((position, LOG.decode(body)) for position, body in self._store.log(subject, after))

    def grants(self) -> Iterable[Grant]:
        return GRANTS.scan(self._store)

    def dead_letters(self) -> Iterable[Delivery]:
        for queue in queue_spaces(self._store):
            yield from map(as_delivery, queue.load(self._store, self._store.due(queue.name, NEVER, 2**62, NEVER)))

    def prune(self, older_than: float) -> int:
        pruned = sum(self.perform(batch) for batch in plan_pruning(self._store, self.now() - older_than))
        self._store.give_space_back()
        return pruned

    def close(self) -> None:
        self._store.close()

    def _as_of_now(self, record: Effect) -> Effect:
        record = version1.as_shown(record)
        if record.running is not None and is_abandoned(record, self.now()):
            since = max(record.doubt_since, min(self.now(), record.running.lease_until))
            return replace(record, state="committed" if record.succeeded else "in_doubt", doubt_since=since)
        return record


def default_database() -> str:
    return os.environ.get("INDOUBT_DB") or "effects.db"


def is_server(location: str | os.PathLike[str]) -> bool:
    return os.fspath(location).lower().startswith(("http://", "https://"))


def open_backend(
    location: str | os.PathLike[str], *, token: str | None = None, timeout: float = 10.0, create: bool = True
) -> Backend:
    if is_server(location):
        return RemoteBackend(os.fspath(location), token, timeout)
    return open_local(location, timeout=timeout, create=create)


def open_local(location: str | os.PathLike[str], *, timeout: float = 10.0, create: bool = True) -> LocalBackend:
    return LocalBackend(open_store(location, version1.upgrade, timeout=timeout, create=create))
