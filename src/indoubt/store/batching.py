"""Concurrent callers share one commit, since the flush to disk is most of its cost."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from indoubt.store.base import Change, StoreError

if TYPE_CHECKING:
    import asyncio

ApplyAll = Callable[[list[Change]], list[bool]]


class _Ticket:
    __slots__ = ("change", "outcome", "turn")

    def __init__(self, change: Change) -> None:
        self.change = change
        self.outcome: bool | BaseException | None = None
        self.turn = threading.Lock()
        self.turn.acquire()


class ThreadBatcher:
    """One caller leads: it commits all that is queued, then hands the lead to the first who queued meanwhile."""

    def __init__(self, apply_all: ApplyAll) -> None:
        self._apply_all = apply_all
        self._lock = threading.Lock()
        self._queue: list[_Ticket] = []
        self._leader: _Ticket | None = None

    def apply(self, change: Change) -> bool:
        ticket = _Ticket(change)
        try:
            with self._lock:
                self._queue.append(ticket)
                self._leader = self._leader or ticket
                must_wait = self._leader is not ticket
            if must_wait:
                ticket.turn.acquire()
            if ticket.outcome is None:
                self._lead()
        finally:
            # Also on Ctrl-C, or all who come later would wait for ever.
            if ticket.outcome is None or self._leader is ticket:
                self._leave(ticket)
        if isinstance(ticket.outcome, BaseException):
            raise StoreError(str(ticket.outcome) or "the commit was interrupted") from ticket.outcome.__cause__
        return bool(ticket.outcome)

    def _lead(self) -> None:
        with self._lock:
            batch, self._queue = self._queue, []
        outcomes: list[Any] = []
        try:
            outcomes = self._apply_all([ticket.change for ticket in batch])
        except BaseException as error:
            outcomes = [error] * len(batch)
            raise
        finally:
            for ticket, outcome in zip(batch, outcomes, strict=False):
                ticket.outcome = outcome
                ticket.turn.release()

    def _leave(self, ticket: _Ticket) -> None:
        with self._lock:
            if ticket.outcome is None and ticket in self._queue:
                self._queue.remove(ticket)
            if self._leader is ticket:
                self._leader = self._queue[0] if self._queue else None
                if self._leader is not None:
                    turn = self._leader.turn
                    turn.release()


class LoopBatcher:
    """For one event loop: its tasks' changes go to a thread together, and the loop never waits on the disk."""

    def __init__(self, apply_all: ApplyAll) -> None:
        self._apply_all = apply_all
        self._queue: list[tuple[Change, asyncio.Future[bool]]] = []
        self._is_busy = False

    def submit(self, loop: "asyncio.AbstractEventLoop", change: Change) -> "asyncio.Future[bool]":
        future: asyncio.Future[bool] = loop.create_future()
        self._queue.append((change, future))
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._flush, loop)
        return future

    def _flush(self, loop: "asyncio.AbstractEventLoop") -> None:
        batch, self._queue = self._queue, []
        self._is_busy = bool(batch)
        if not batch:
            return

        def deliver(commit: "asyncio.Future[list[bool]]") -> None:
            for index, (_, future) in enumerate(batch):
                if future.done():
                    continue
                if error := commit.exception():
                    future.set_exception(error)
                else:
                    future.set_result(commit.result()[index])
            loop.call_soon(self._flush, loop)

        loop.run_in_executor(None, self._apply_all, [change for change, _ in batch]).add_done_callback(deliver)
