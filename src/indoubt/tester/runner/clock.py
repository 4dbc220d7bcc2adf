"""The runner's side of the virtual clock: one per run, continuous across restarts."""

import mmap
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from indoubt.tester.probe.protocol import Waiting


class RunClock:
    """Real time plus an offset, which the workers read from shared memory."""

    def __init__(self, shared_offset: mmap.mmap, shift_seconds: float) -> None:
        self._shared_offset = shared_offset
        self._offset = self.skipped = 0.0
        self._sleepers: dict[int, Waiting] = {}  # by their pipes, with deadlines on this clock
        self._timers: dict[str, float] = {}
        self._callbacks: dict[str, Callable[[], None]] = {}
        self._held: float | None = None
        self.advance(shift_seconds)
        self._start = time.monotonic() + shift_seconds

    def now(self) -> float:
        if self._held is not None:
            return self._held
        return time.monotonic() + self._offset - self._start

    @property
    def offset(self) -> float:
        return self._offset

    def unix_time(self) -> float:
        return time.time() - time.monotonic() + self._start + self.now()

    def save(self) -> tuple[float, float, float]:
        return self._start, self.now(), self.skipped

    def restore(self, saved: tuple[float, float, float]) -> None:
        """Go back to that moment, so that the times which earlier workers wrote down are still recent."""
        self._start, self._held, self.skipped = saved
        self.release()

    def hold_at(self, moment: float) -> None:
        """While no process is alive: real time no longer counts, until `release`."""
        self._held = moment if self._held is None else max(self._held, moment)

    def release(self) -> None:
        if self._held is not None:
            self._offset, self._held = self._start + self._held - time.monotonic(), None
            self.advance(0)

    def advance(self, seconds: float) -> None:
        if self._held is not None:
            self._held += max(0.0, seconds)
        self._offset += max(0.0, seconds)
        self.skipped += max(0.0, seconds)
        # One aligned store; struct.pack_into would zero the bytes first, and a worker could read that.
        self._shared_offset[:] = struct.pack("d", self._offset)

    def add_sleeper(self, waiting: Waiting) -> None:
        self._sleepers[waiting.pipe] = waiting._replace(deadline=waiting.deadline - self._start + 1e-6)

    def set_timer(self, name: str, seconds: float, then: Callable[[], None] | None = None) -> None:
        """Make this moment one that the clock may jump to, as if a thread slept until then."""
        self._timers[name] = self.now() + seconds + 1e-6
        if then is not None:
            self._callbacks[name] = then

    def remove_timer(self, name: str) -> None:
        self._timers.pop(name, None)
        self._callbacks.pop(name, None)

    def remove_sleeper(self, pipe: int) -> None:
        self._sleepers.pop(pipe, None)

    def forget_dead_sleepers(self) -> None:
        self._sleepers = {pipe: each for pipe, each in self._sleepers.items() if os.path.exists(f"/proc/{each.pid}")}

    def first_waking(self) -> float | None:
        return min([*self._timers.values(), *(each.deadline for each in self._sleepers.values())], default=None)

    def last_waking(self) -> float | None:
        return max((each.deadline for each in self._sleepers.values()), default=None)

    def wake_due(self) -> bool:
        now = self.now()
        has_called = False
        for name in [name for name, deadline in self._timers.items() if deadline <= now]:
            self._timers.pop(name, None)
            if callback := self._callbacks.pop(name, None):  # first, so that a reply comes before its timeout
                has_called = True
                callback()
        due = [each for each in self._sleepers.values() if each.deadline <= now]
        for sleeper in due:
            del self._sleepers[sleeper.pipe]
            with suppress(OSError):  # its process may be gone
                _ring(sleeper)
        return has_called or bool(due)


def _ring(sleeper: Waiting) -> None:
    path = f"/proc/{sleeper.pid}/fd/{sleeper.descriptor}"
    if os.readlink(path) == f"pipe:[{sleeper.pipe}]":  # the descriptor may by now be a file's
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, b"!")
        finally:
            os.close(pipe)
