"""The runner's side of the virtual clock: one per run, continuous across restarts."""

import mmap
import os
import socket
import struct
import time
from contextlib import suppress


class RunClock:
    def __init__(self, shared_offset: mmap.mmap, link: socket.socket, shift_seconds: float) -> None:
        self._shared_offset = shared_offset
        self._link = link
        self._bells = os.path.join(os.path.dirname(link.getsockname()), "bells")
        self._offset = self.skipped = 0.0
        self._deadlines: dict[str, float] = {}  # by the name of the waiting thread's bell
        self.advance(shift_seconds)
        self._start = time.monotonic() + shift_seconds

    def now(self) -> float:
        return time.monotonic() + self._offset - self._start

    def save(self) -> tuple[float, float, float]:
        return self._start, self.now(), self.skipped

    def restore(self, saved: tuple[float, float, float]) -> None:
        """Go back to that moment, so that the times which earlier workers wrote down are still recent."""
        self._start, now, self.skipped = saved
        self._offset = self._start + now - time.monotonic()
        self.advance(0)

    def advance(self, seconds: float) -> None:
        self._offset += max(0.0, seconds)
        self.skipped += max(0.0, seconds)
        # One aligned store; struct.pack_into would zero the bytes first, and a worker could read that.
        self._shared_offset[:] = struct.pack("d", self._offset)

    def add_sleeper(self, bell: str, monotonic_deadline: float) -> None:
        self._deadlines[bell] = monotonic_deadline - self._start + 1e-6

    def set_timer(self, seconds: float) -> None:
        """Make this moment one that the clock may jump to, as if a thread slept until then."""
        self._deadlines["self.timer"] = self.now() + seconds

    def remove_sleeper(self, bell: str) -> None:
        self._deadlines.pop(bell, None)

    def forget_dead_sleepers(self) -> None:
        """A bell's name starts with its process's id."""
        self._deadlines = {
            bell: due for bell, due in self._deadlines.items() if os.path.exists(f"/proc/{bell.partition('.')[0]}")
        }

    def first_waking(self) -> float | None:
        return min(self._deadlines.values(), default=None)

    def last_waking(self) -> float | None:
        return max(self._deadlines.values(), default=None)

    def wake_due(self) -> bool:
        now = self.now()
        due = [bell for bell, deadline in self._deadlines.items() if deadline <= now]
        for bell in due:
            del self._deadlines[bell]
            with suppress(OSError):  # its process may be gone
                self._link.sendto(b"!", f"{self._bells}/{bell}")
        return bool(due)
