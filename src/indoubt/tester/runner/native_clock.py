"""The virtual clock of a program that has no probe: the tester shifts its readings, and ends its waits."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from indoubt.tester.runner.clock import RunClock
from indoubt.tester.sandbox.clock_readings import shift_readings
from indoubt.tester.sandbox.idleness import descendants, is_python
from indoubt.tester.sandbox.sandbox import Sandbox
from indoubt.tester.sandbox.supervisor import Trap
from indoubt.tester.sandbox.syscalls import PROGRAM_START
from indoubt.tester.sandbox.timed_waits import TimedWait

_COARSE_NANOSECONDS = 10_000_000  # by which the time of a file may lag
_MOST_OFFSET_SECONDS = 10 * 365 * 86400  # a wait that ends later is a way to say "for ever"


class NativeClock:
    """That of one run. Until its first jump, no process is touched."""

    def __init__(self, sandbox: Sandbox, clock: RunClock, is_wanted: Callable[[], bool]) -> None:
        self.offset = 0.0  # of what the processes read, from the real time
        self._sandbox, self._clock, self._is_wanted = sandbox, clock, is_wanted
        self._is_safe = True
        self._deadlines: dict[TimedWait, float] = {}  # on the run's clock
        self._stamped: dict[str, int] = {}  # each file's time, as it was last left
        self._stamped_at = time.time_ns()

    @property
    def can_jump(self) -> bool:
        return self._is_safe and self._is_wanted()

    def take(self, trap: Trap) -> None:
        if trap.name != PROGRAM_START:
            self._is_safe = False  # it sets a timer that no wait shows, and that a jump would overtake
        elif self.offset and not is_python(trap.pid):
            shift_readings(trap.pid, self.offset)

    def note_waits(self, waits: Sequence[TimedWait]) -> None:
        """Of an idle sandbox. A wait is taken to have begun when it was first seen, so none ends too soon."""
        now, known = self._clock.now(), self._deadlines
        self._deadlines = {wait: known.get(wait) or now + wait.seconds_left(self.offset) for wait in waits}

    def first_waking(self) -> float | None:
        horizon = self._clock.now() - self.offset + _MOST_OFFSET_SECONDS
        return min((deadline for deadline in self._deadlines.values() if deadline < horizon), default=None)

    def jump(self, seconds: float) -> None:
        """Call while the sandbox is idle. Where this system forbids it, waits take real time from now on."""
        try:
            self._stamp_changes()
            for pid in descendants(self._sandbox.init_pid)[1:]:
                with suppress(ProcessLookupError, FileNotFoundError):  # it has ended, and awaits its parent
                    if not is_python(pid):
                        shift_readings(pid, self.offset + max(0.0, seconds))
            self.offset += max(0.0, seconds)
            self._clock.advance(seconds)
            for wait, deadline in self._deadlines.items():
                with suppress(ProcessLookupError):
                    if deadline <= self._clock.now():
                        wait.end()
        except OSError:
            self._is_safe = False

    def stamp_files(self) -> None:
        """The kernel dates files by the real time, which would make a fresh lock look stale to the next worker."""
        if self.offset:
            self._stamp_changes()

    def _stamp_changes(self) -> None:
        workspace, since, self._stamped_at = self._sandbox.workspace, self._stamped_at, time.time_ns()
        for path, status in workspace.list_changes():
            is_fresh = since - _COARSE_NANOSECONDS <= status.st_mtime_ns <= self._stamped_at
            if is_fresh and self._stamped.get(path) != status.st_mtime_ns:
                self._stamped[path] = stamp = status.st_mtime_ns + round(self.offset * 1e9)
                with suppress(OSError):
                    os.utime(workspace.our_path(path), ns=(stamp, stamp), follow_symlinks=False)
