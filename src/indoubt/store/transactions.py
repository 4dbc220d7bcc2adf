"""Optimistic transactions: decide from what is believed, and apply only if the belief held.

Logic is a plain function of a `Transaction`, written once for every database. Most beliefs are right (this key is
new, that record is the one we just wrote), so most transactions cost no read at all.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast
from weakref import WeakKeyDictionary

import msgspec

from indoubt.store.base import Change, ConnectionLostError, Store, StoreError
from indoubt.store.batching import LoopBatcher

if TYPE_CHECKING:
    from asyncio import Future

Document = TypeVar("Document")
Reply = TypeVar("Reply")

MAX_BELIEFS = 30_000

_encode = msgspec.json.Encoder().encode
_Seen = dict[tuple[str, str], tuple[int, Any]]
_ABSENT = (0, None)


class Space(Generic[Document]):
    """Documents of one type. They must be immutable, since transactions share them."""

    def __init__(self, name: str, shape: type[Document], *, read_often: bool = False) -> None:
        self.name = name
        self.read_often = read_often
        self._shape = shape

    def decode(self, body: str) -> Document:
        try:
            return msgspec.json.decode(body, type=self._shape)
        except msgspec.DecodeError as error:
            raise StoreError(f"a stored {self.name} is corrupt: {error}") from None


class Transaction:
    __slots__ = ("_beliefs", "added", "entries", "now", "remembered", "seen", "store", "written")

    def __init__(self, store: Store, beliefs: _Seen | None) -> None:
        self.store = store
        self.now = store.now()
        self.seen: _Seen = {}
        self.written: dict[tuple[str, str], tuple[Any, float | None]] = {}
        self.added: list[tuple[str, str, int, float | None, str]] = []
        self.remembered: list[tuple[str, str]] = []
        self.entries: list[tuple[str, str]] = []
        self._beliefs = beliefs

    def get(self, space: Space[Document], key: str) -> Document | None:
        place = space.name, key
        if place not in self.seen:
            if self._beliefs is not None:
                self.seen[place] = self._beliefs.get(place, _ABSENT)
            elif row := self.store.read(*place):
                self.seen[place] = row[0], space.decode(row[1])
            else:
                self.seen[place] = _ABSENT
            if space.read_often:
                self.remembered.append(place)
        document: Document | None = self.written[place][0] if place in self.written else self.seen[place][1]
        return document

    def put(self, space: Space[Document], key: str, document: Document, due: float | None = None) -> None:
        if (space.name, key) not in self.seen:
            self.get(space, key)
        self.written[space.name, key] = document, due

    def add(self, space: Space[Document], key: str, document: Document) -> None:
        """Cheaper than `put`, for a key that is known to be new because of another document that is written."""
        self.added.append((space.name, key, 1, None, _encode(document).decode()))

    def log(self, subject: str, entry: object) -> None:
        self.entries.append((subject, _encode(entry).decode()))

    def as_change(self) -> Change:
        reads, writes = [], self.added[:]
        for place, (version, _) in self.seen.items():
            reads.append((place[0], place[1], version))
            if place in self.written:
                document, due = self.written[place]
                writes.append((place[0], place[1], version + 1, due, _encode(document).decode()))
        return Change(reads, writes, self.entries)


class Transactor:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._beliefs: _Seen = {}
        self._batchers: WeakKeyDictionary[object, LoopBatcher] = WeakKeyDictionary()

    def run(self, decide: Callable[[Transaction], Reply], *, hopeful: bool = False) -> Reply:
        """`decide` may run several times, and must give the same end if its change was applied already.

        A hopeful one first runs on beliefs alone, and so must not raise for what it finds.
        """
        has_reconnected = False
        while True:
            try:
                transaction = Transaction(self.store, self._beliefs if hopeful else None)
                reply = decide(transaction)
                if not (transaction.written or transaction.entries):
                    if not hopeful:
                        return reply
                elif self.store.apply(transaction.as_change()):
                    self._learn(transaction)
                    return reply
            except ConnectionLostError:
                if has_reconnected:
                    raise
                has_reconnected = True
            hopeful = False

    def submit(self, decide: Callable[[Transaction], Reply], *, hopeful: bool = False) -> "Future[Reply]":
        """`run`, without blocking the running event loop."""
        from indoubt.store.futures import Unstoppable

        future: Unstoppable[Reply] = Unstoppable()
        transaction = Transaction(self.store, self._beliefs)
        reply = decide(transaction) if hopeful else None

        def on_outcome(outcome: bool | BaseException) -> None:
            if outcome is True:
                self._learn(transaction)
                future.set_result(cast(Reply, reply))
            elif outcome is False or isinstance(outcome, ConnectionLostError):
                future.complete_in_thread(self.run, decide)
            else:
                future.set_exception(outcome)

        if transaction.written or transaction.entries:
            loop = future.get_loop()
            batcher = self._batchers.get(loop) or self._batchers.setdefault(loop, LoopBatcher(self.store.apply_all))
            batcher.submit(loop, transaction.as_change(), on_outcome)
        else:
            on_outcome(False)
        return future

    def _learn(self, transaction: Transaction) -> None:
        beliefs = self._beliefs
        if len(beliefs) > MAX_BELIEFS:
            beliefs.clear()
        for place in transaction.remembered:
            beliefs[place] = transaction.seen[place]
        for place, (document, due) in transaction.written.items():
            # One that is due will be changed again soon. The rest could be large, and are rarely read again.
            if due is not None or place in transaction.remembered:
                beliefs[place] = transaction.seen[place][0] + 1, document
            else:
                beliefs.pop(place, None)
