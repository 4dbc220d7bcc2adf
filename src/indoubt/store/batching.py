"""Concurrent callers share one commit, since the flush to disk is most of its cost."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from indoubt.store.base import Change, OnOutcome, StoreError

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
    """One caller leads: it commits all that is queued. Then each thread wakes the next, and the last one to wake
    passes the lead on. Woken all at once they would only fight for the GIL, and the next batch would start half empty.
    """

    def __init__(self, apply_all: ApplyAll, is_busy: Callable[[], bool]) -> None:
        self._apply_all = apply_all
        self._is_busy = is_busy
        self._lock = threading.Lock()
        self._queued: list[_Ticket] = []
        self._served: deque[_Ticket] = deque()
        self._awake: _Ticket | None = None

    def apply(self, change: Change) -> bool:
        # A caller that is alone needs no ticket. Any who come meanwhile queue up, and wait for it inside `apply_all`.
        if self._awake is None and not self._is_busy():
            return self._apply_all([change])[0]
        ticket = _Ticket(change)
        try:
            with self._lock:
                self._queued.append(ticket)
                must_wait = self._awake is not None
                self._awake = self._awake or ticket
            if must_wait:
                ticket.turn.acquire()
            if ticket.outcome is None:
                self._lead(ticket)
        finally:  # also on Ctrl-C, or all who come later would wait for ever
            self._leave(ticket)
        if isinstance(ticket.outcome, BaseException):
            raise StoreError(str(ticket.outcome) or "the commit was interrupted") from ticket.outcome.__cause__
        return bool(ticket.outcome)

    def _lead(self, leader: _Ticket) -> None:
        with self._lock:
            batch, self._queued = self._queued, []
        outcomes: list[Any] = []
        try:
            outcomes = self._apply_all([ticket.change for ticket in batch])
        except BaseException as error:
            outcomes = [error] * len(batch)
            raise
        finally:
            for ticket, outcome in zip(batch, outcomes, strict=False):
                ticket.outcome = outcome
            with self._lock:
                self._served.extend(ticket for ticket in batch if ticket is not leader and ticket.turn.locked())

    def _leave(self, ticket: _Ticket) -> None:
        with self._lock:
            if self._awake is ticket:
                if ticket.outcome is None:
                    self._queued = [other for other in self._queued if other is not ticket]
                self._awake = self._served.popleft() if self._served else self._queued[0] if self._queued else None
                if self._awake is not None:
                    self._awake.turn.release()
            else:  # interrupted while it waited
                ticket.turn.release()
                self._queued = [other for other in self._queued if other is not ticket]
                self._served = deque(other for other in self._served if other is not ticket)


class LoopBatcher:
    """For one event loop: its tasks' changes go to a thread together, and the loop never waits on the disk."""

    def __init__(self, apply_all: ApplyAll) -> None:
        self._apply_all = apply_all
        self._queue: list[tuple[Change, OnOutcome]] = []
        self._is_busy = False

    def submit(self, loop: "asyncio.AbstractEventLoop", change: Change, on_outcome: OnOutcome) -> None:
        self._queue.append((change, on_outcome))
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._flush, loop)

    def _flush(self, loop: "asyncio.AbstractEventLoop") -> None:
        batch, self._queue = self._queue, []
        self._is_busy = bool(batch)
        if not batch:
            return

        def deliver(commit: "asyncio.Future[list[bool]]") -> None:
            for index, (_, on_outcome) in enumerate(batch):
                on_outcome(commit.exception() or commit.result()[index])
            loop.call_soon(self._flush, loop)

        loop.run_in_executor(None, self._apply_all, [change for change, _ in batch]).add_done_callback(deliver)
