"""Optimistic transactions: decide from what is believed, and apply only if the belief held.

Logic is a plain function of a `Transaction`, written once for every database. Most beliefs are right (this key is
new, that record is the one we just wrote), so most transactions cost no read at all.
"""

import time
from collections.abc import Callable
from typing import Any

from indoubt.store.base import Change, ConnectionLostError, Store
from indoubt.store.batching import ThreadBatcher
from indoubt.store.documents import Row, Space, encode

MAX_BELIEFS = 30_000

_Seen = dict[tuple[str, str], tuple[int, Any]]
_ABSENT = (0, None)


class Transaction:
    __slots__ = ("_beliefs", "added", "entries", "now", "remembered", "seen", "store", "written")

    def __init__(self, store: Store, beliefs: _Seen | None) -> None:
        self.store = store
        self.now = store.now()
        self.seen: _Seen = {}
        self.written: dict[tuple[str, str], tuple[Space[Any], Any, float | None]] = {}
        self.added: list[Row] = []
        self.remembered: list[tuple[str, str]] = []
        self.entries: list[tuple[str, str]] = []
        self._beliefs = beliefs

    def get[Document](self, space: Space[Document], key: str) -> Document | None:
        place = space.name, key
        if place in self.seen:
            document: Document | None = self.written[place][1] if place in self.written else self.seen[place][1]
            return document
        seen = space.read(self.store, key) if self._beliefs is None else self._beliefs.get(place, _ABSENT)
        self.seen[place] = seen
        if space.read_often:
            self.remembered.append(place)
        return seen[1]

    def put[Document](self, space: Space[Document], key: str, document: Document, due: float | None = None) -> None:
        place = space.name, key
        if place not in self.seen:
            self.get(space, key)
        self.written[place] = space, document, due

    def add[Document](self, space: Space[Document], key: str, document: Document) -> None:
        """Cheaper than `put`, for a key that is known to be new because of another document that is written."""
        self.added.append((space.name, key, 1, None, encode(document).decode()))

    def log(self, subject: str, entry: object) -> None:
        self.entries.append((subject, encode(entry).decode()))

    def as_change(self) -> Change:
        reads, writes = [], self.added[:]
        for place, (version, before) in self.seen.items():
            reads.append((place[0], place[1], version))
            if place in self.written:
                space, document, due = self.written[place]
                writes += space.rows(place[1], version + 1, due, document, before)
        return Change(reads, writes, self.entries, self.now)


class Transactor:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._beliefs: _Seen = {}
        self._threads = ThreadBatcher(store.apply_all)

    def begin(self, *, hopeful: bool) -> Transaction:
        return Transaction(self.store, self._beliefs if hopeful else None)

    def run[Reply](
        self, decide: Callable[[Transaction], Reply], *, hopeful: bool = False, asked: float | None = None
    ) -> Reply:
        """`decide` may run several times, and must give the same end if its change was applied already.

        A hopeful one first runs on beliefs alone, and so must not raise for what it finds.
        """
        deadline, pause = (asked or time.monotonic()) + self.store.timeout, 0.0
        while True:
            try:
                transaction = self.begin(hopeful=hopeful)
                reply = decide(transaction)
                if not (transaction.written or transaction.entries):
                    if not hopeful:
                        return reply
                elif self._threads.apply(transaction.as_change()):
                    self.learn(transaction)
                    return reply
            except ConnectionLostError:
                if pause and time.monotonic() + pause > deadline:
                    raise
                time.sleep(pause)  # none at first: the server may only have closed an idle connection
                pause = min(pause * 2 or 0.01, 0.25)
            hopeful = False

    def learn(self, transaction: Transaction) -> None:
        beliefs = self._beliefs
        if len(beliefs) > MAX_BELIEFS:
            beliefs.clear()
        for place in transaction.remembered:
            beliefs[place] = transaction.seen[place]
        for place, (_, document, due) in transaction.written.items():
            # One that is due will be changed again soon. The rest could be large, and are rarely read again.
            if due is not None or place in transaction.remembered:
                beliefs[place] = transaction.seen[place][0] + 1, document
            else:
                beliefs.pop(place, None)
