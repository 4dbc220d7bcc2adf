"""Transactions for event loops: the tasks of one loop share a commit, and the loop never waits for a lock."""

import asyncio
import copy
import functools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

from indoubt.store.base import Change, ConnectionLostError
from indoubt.store.futures import Threads, Writing
from indoubt.store.transactions import Transaction, Transactor


class _Pending(NamedTuple):
    """A transaction that was decided on beliefs."""

    change: Change
    transaction: Transaction
    reply: Any
    future: Writing[Any]
    decide: Callable[[Transaction], Any]
    asked: float


class AsyncTransactor:
    def __init__(self, transactor: Transactor) -> None:
        self._transactor = transactor
        self._threads = Threads()
        self._batchers: WeakKeyDictionary[object, _LoopBatcher] = WeakKeyDictionary()

    def submit[Reply](self, decide: Callable[[Transaction], Reply], *, hopeful: bool) -> Writing[Reply]:
        """`Transactor.run`, without blocking the running event loop."""
        future: Writing[Reply] = Writing()
        if hopeful:
            transaction = self._transactor.begin(hopeful=True)
            reply = decide(transaction)
            if transaction.written or transaction.entries:
                loop = future.get_loop()
                if (batcher := self._batchers.get(loop)) is None:
                    batcher = self._batchers[loop] = _LoopBatcher(self._transactor, self._threads)
                batcher.add(
                    loop, _Pending(transaction.as_change(), transaction, reply, future, decide, time.monotonic())
                )
                return future
        self._threads.complete(future, functools.partial(self._transactor.run, decide, asked=time.monotonic()))
        return future


class _LoopBatcher:
    def __init__(self, transactor: Transactor, threads: Threads) -> None:
        self._transactor, self._threads = transactor, threads
        self._queue: list[_Pending] = []
        self._is_busy = False
        self._commits: SimpleQueue[Callable[[], None] | None] | None = None

    def add(self, loop: asyncio.AbstractEventLoop, pending: _Pending) -> None:
        self._queue.append(pending)
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._flush, loop)

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        batch, self._queue, self._is_busy = self._queue, [], False
        if not batch:
            return
        store, changes = self._transactor.store, [pending.change for pending in batch]
        if (outcomes := _outcomes(store.apply_all_at_once, changes)) is not None:
            self._deliver(batch, outcomes)
            return

        def commit() -> None:
            outcomes = _outcomes(store.apply_all, changes)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(go_on, outcomes)

        def go_on(outcomes: list[Any]) -> None:
            self._deliver(batch, outcomes)
            loop.call_soon(self._flush, loop)

        # A thread of its own, so that commits never queue behind transactions that are being tried again.
        if self._commits is None:
            self._commits = SimpleQueue()
            threading.Thread(target=_run_each, args=[self._commits], name="indoubt-commits", daemon=True).start()
            finalize(self, self._commits.put, None)
        self._is_busy = True
        self._commits.put(commit)

    def _deliver(self, batch: list[_Pending], outcomes: list[Any]) -> None:
        for pending, outcome in zip(batch, outcomes, strict=True):
            if outcome is True:
                self._transactor.learn(pending.transaction)
                pending.future.settle(pending.reply, None)
            elif outcome is False or isinstance(outcome, ConnectionLostError):
                again = functools.partial(self._transactor.run, pending.decide, asked=pending.asked)
                self._threads.complete(pending.future, again)
            else:
                pending.future.settle(None, outcome)


def _outcomes(apply_all: Callable[[list[Change]], Any], changes: list[Change]) -> Any:
    try:
        return apply_all(changes)
    except Exception as error:
        return [copy.copy(error) for _ in changes]  # each caller adds its own traceback and notes


def _run_each(commits: SimpleQueue[Callable[[], None] | None]) -> None:
    while (commit := commits.get()) is not None:
        commit()
        del commit  # it holds the batcher, whose end is this thread's
