"""Threads share one commit, since the flush to disk is most of its cost."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from indoubt.store.base import Change, ConnectionLostError, StoreError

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

    def __init__(self, apply_all: ApplyAll) -> None:
        self._apply_all = apply_all
        self.reset()
        _thread_batchers.add(self)

    def reset(self) -> None:
        self._alone = threading.Lock()
        self._lock = threading.Lock()
        self._queued: list[_Ticket] = []
        self._served: deque[_Ticket] = deque()
        self._awake: _Ticket | None = None

    def apply(self, change: Change) -> bool:
        # A caller that is alone needs no ticket. Any who come meanwhile queue up, and their leader waits for it.
        if self._awake is None and not self._alone.locked():
            with self._alone:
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
        if isinstance(ticket.outcome, StoreError):
            raise type(ticket.outcome)(str(ticket.outcome)) from ticket.outcome.__cause__
        if isinstance(ticket.outcome, BaseException):  # the leader's Ctrl-C is not this thread's
            raise ConnectionLostError("the commit was interrupted") from ticket.outcome
        return bool(ticket.outcome)

    def _lead(self, leader: _Ticket) -> None:
        with self._alone, self._lock:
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


_thread_batchers: WeakSet[ThreadBatcher] = WeakSet()


def _forget_parents_threads() -> None:
    for batcher in _thread_batchers:
        batcher.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)
