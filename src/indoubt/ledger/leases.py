"""Keeps the leases of running attempts alive, from one thread that exists only while there are any."""

import math
import threading
import time
from contextlib import suppress
from typing import Any

from indoubt.ledger.attempts import Renew
from indoubt.ledger.backend import Backend
from indoubt.ledger.owners import own_name
from indoubt.store.base import StoreError

_RENEWALS_PER_LEASE = 3


class Heartbeat:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._attempts: dict[str, list[Any]] = {}
        self._next_beat: float | None = None
        self._owner = own_name()

    def keep(self, renewal: Renew, until: float | None) -> None:
        """`until` is a deadline on the store's clock: past it, a hung attempt must not hold up the others."""
        if self._owner != own_name():
            self._reset()
        due = time.monotonic() + renewal.lease / _RENEWALS_PER_LEASE
        with self._lock:
            self._attempts[renewal.token] = [due, until or math.inf, renewal]
            if self._next_beat is None:
                threading.Thread(target=self._beat, name="indoubt-leases", daemon=True).start()
            elif due >= self._next_beat:
                return
            self._next_beat = due
            self._changed.set()

    def drop(self, token: str) -> None:
        self._attempts.pop(token, None)

    def _beat(self) -> None:
        while True:
            with self._lock:
                now = time.monotonic()
                if now >= (self._next_beat or 0):
                    self._next_beat = min((due for due, _, _ in list(self._attempts.values())), default=None)
                if self._next_beat is None:
                    return
                pause = self._next_beat - now
                self._changed.clear()
            if pause > 0:
                self._changed.wait(pause)
            for attempt in list(self._attempts.values()):
                due, until, renewal = attempt
                if due <= time.monotonic():
                    attempt[0] = time.monotonic() + renewal.lease / _RENEWALS_PER_LEASE
                    with suppress(StoreError):  # two more tries remain before the lease runs out
                        if self._backend.now() >= until or not self._backend.perform(renewal):
                            self.drop(renewal.token)
