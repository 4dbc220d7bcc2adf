"""What a ledger does in the background, from one thread that exists only while there is any of it.

It renews the leases of running attempts, and writes the records that their callers could not wait for.
"""

import atexit
import math
import threading
import time
from weakref import WeakSet

from msgspec import Struct

from indoubt.ledger import owners
from indoubt.ledger.attempts import Finish, Renew, Withdraw
from indoubt.ledger.backend import Backend
from indoubt.ledger.owners import own_name
from indoubt.store.base import StoreError

_RENEWALS_PER_LEASE = 3
_RETRY_SECONDS = 0.25
_RECORDING_SECONDS = 3600.0
_EXIT_SECONDS = 1.0


class _Task(Struct, gc=False):
    operation: Renew | Finish | Withdraw
    due: float
    interval: float
    until: float  # on the store's clock for a renewal, and otherwise on ours


class Heartbeat:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._reset()
        _heartbeats.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._tasks: dict[str, _Task] = {}
        self._next_beat: float | None = None
        self._owner = own_name()

    def keep(self, renewal: Renew, until: float | None) -> None:
        """`until` is a deadline on the store's clock: past it, a hung attempt must not hold up the others."""
        interval = renewal.lease / _RENEWALS_PER_LEASE
        self._add(renewal.token, _Task(renewal, time.monotonic() + interval, interval, until or math.inf))

    def drop(self, token: str) -> None:
        self._tasks.pop(token, None)

    def record_later(self, operation: Finish | Withdraw) -> None:
        """A start that its caller gave up on may still land, for as long as the store may take over it."""
        seconds = _RECORDING_SECONDS if isinstance(operation, Finish) else 2 * self._backend.timeout
        now = time.monotonic()
        self._add(f"{operation.token} later", _Task(operation, now, _RETRY_SECONDS, now + seconds))

    def wait_for_records(self, deadline: float) -> bool:
        """Returns whether nothing is left."""
        if self._owner != own_name():
            return True
        while time.monotonic() < deadline and any(name.endswith("later") for name in list(self._tasks)):
            time.sleep(0.01)
        return not self._tasks

    def _add(self, name: str, task: _Task) -> None:
        if self._owner != own_name():
            self._reset()
        with self._lock:
            self._tasks[name] = task
            if self._next_beat is None:
                threading.Thread(target=self._beat, name="indoubt-leases", daemon=True).start()
            elif task.due >= self._next_beat:
                return
            self._next_beat = task.due
            self._changed.set()

    def _beat(self) -> None:
        while True:
            with self._lock:
                now = time.monotonic()
                if now >= (self._next_beat or 0):
                    self._next_beat = min((task.due for task in list(self._tasks.values())), default=None)
                if self._next_beat is None:
                    return
                pause = self._next_beat - now
                self._changed.clear()
            if pause > 0:
                self._changed.wait(pause)
            for name, task in list(self._tasks.items()):
                if task.due <= time.monotonic():
                    task.due = time.monotonic() + task.interval
                    if self._is_over_after(task):
                        self.drop(name)

    def _is_over_after(self, task: _Task) -> bool:
        operation = task.operation
        try:
            if isinstance(operation, Renew):
                return self._backend.now() >= task.until or not self._backend.perform(operation)
            is_recorded = self._backend.perform(operation) or isinstance(operation, Finish)
        except StoreError:
            is_recorded = False
        except Exception:  # a server has refused it, and would again
            return True
        return is_recorded or (not isinstance(operation, Renew) and time.monotonic() > task.until)


_heartbeats: WeakSet[Heartbeat] = WeakSet()


@atexit.register
def _finish_at_exit() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    unfinished = [each for each in list(_heartbeats) if not each.wait_for_records(deadline)]
    if not unfinished:
        owners.disappear()
