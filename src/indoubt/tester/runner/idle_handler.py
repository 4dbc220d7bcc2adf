"""What the runner does while nothing happens: jump the clock, end a turn, prove the wait endless, or wait for real."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from indoubt.tester.boundaries.base import Boundary
from indoubt.tester.engine import inputs
from indoubt.tester.engine.engine import Engine
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.native_clock import NativeClock
from indoubt.tester.sandbox.idleness import Snapshot, count_runs, find_running, is_asleep, is_running, take_snapshot

REAL_WAIT_SECONDS = 10.0
ENDLESS_CALL_SECONDS = 3600.0
MAX_RESTLESS_SECONDS = 2.0  # a worker with a thread that never sleeps is taken to be at rest after this long
MAX_REAL_TURN_SECONDS = 60.0

_FIRST_LOOK_SECONDS = 0.001
_LAST_LOOK_SECONDS = 0.05
# Idleness must last this long to count as endless. With no withheld reply to explain it, be more careful.
_ENDLESS_PROOF_SECONDS = {True: 0.004, False: 1.0}
_TURN = "turn"


class _Wait(NamedTuple):
    """Of the copy that has the turn."""

    steps: int
    since: float
    real_since: float


class IdleHandler:
    """Waits for one run's next event."""

    def __init__(
        self,
        reactor: Reactor,
        clock: RunClock,
        native: NativeClock,
        engine: Engine,
        init_pid: int,
        *,
        jumps: bool,
        proves: bool,
        held_threads: Collection[int],
        boundaries: Sequence[Boundary],
        least_jump: Callable[[], float],
        dispatch: Callable[[inputs.Input], None],
        on_sleep: Callable[[bool], None],
    ) -> None:
        self._reactor = reactor
        self._clock, self._native = clock, native
        self._engine = engine
        self._dispatch = dispatch
        self._init_pid = init_pid
        self.jumps = jumps
        self._proves = proves
        self._on_sleep = on_sleep
        self._look_seconds = _FIRST_LOOK_SECONDS
        self._idle_since: tuple[Snapshot, float] | None = None
        self._jumped_at = 0.0
        self._held_threads, self._boundaries, self._least_jump = held_threads, boundaries, least_jump
        self._turn = 0
        self._busy_thread: str | None = None
        self._wait: _Wait | None = None

    def wait_for_rest(self) -> None:
        """Until every thread is asleep, with or without a timer. The clock does not jump meanwhile."""
        deadline, seconds = time.monotonic() + MAX_RESTLESS_SECONDS, _FIRST_LOOK_SECONDS
        while self._engine.awaits_rest and time.monotonic() < deadline:
            if not self._reactor.poll(seconds) and self._is_at_rest():
                return
            self._clock.wake_due()

    def wait(self, deadline: float | None) -> bool:
        """Serve one round of events, or let time pass. True if the worker would wait for ever."""
        workers = self._engine.workers
        if workers.turn != self._turn:
            self._turn, self._wait = workers.turn, None
            self._clock.remove_timer(_TURN)
            self._native.stamp_files()
        waking, due = self._clock.first_waking(), self._next_due(deadline)
        may_skip = (waking is not None and self.jumps) or (bool(self._engine.withheld) and self._proves)
        may_skip = may_skip or self._native.can_jump
        seconds = self._look_seconds if may_skip or workers.is_other_ready else _LAST_LOOK_SECONDS
        was_busy = self._reactor.poll(seconds if due is None else min(seconds, max(0, due - self._clock.now())))
        if self._engine.has_timers:
            self._dispatch(inputs.TimePassed())
        if self._clock.wake_due() or was_busy or self._engine.workers.is_current_killed:
            self._look_seconds, self._idle_since = _FIRST_LOOK_SECONDS, None
            self._on_sleep(False)
            return False
        self._look_seconds = min(seconds * 1.5, _LAST_LOOK_SECONDS)
        if seconds == _LAST_LOOK_SECONDS:
            self._on_sleep(is_asleep(self._init_pid, self._held_threads))
        if workers.is_other_ready and not self._keeps_turn():
            return False
        self._cut_off_real_waits()
        if self._native.can_jump:
            self._skip_native_wait(deadline)
            return False
        waking, due = self._clock.first_waking(), self._next_due(deadline)
        if not self._proves or (waking is not None and not self.jumps) or not (snapshot := self._find_idleness()):
            self._idle_since = None
            return False
        if waking is None or due is None:
            return self._has_lasted(snapshot)
        if self._only_pollers_are_left():
            return True
        self._clock.advance(max(due - self._clock.now(), self._least_jump()))
        self._jumped_at = self._clock.now()
        self._dispatch(inputs.TimePassed())
        self._clock.wake_due()
        self._look_seconds = _FIRST_LOOK_SECONDS
        return False

    def _skip_native_wait(self, deadline: float | None) -> None:
        """What follows is what real time would bring, so no wait counts as endless."""
        # A program such as Node has dozens of threads, and the one that was at work most likely still is.
        if self._busy_thread is None or not is_running(self._busy_thread):
            self._busy_thread = find_running(self._init_pid, self._held_threads)
        if self._busy_thread is not None:
            return
        cut_offs = (since + REAL_WAIT_SECONDS for since in self._engine.withheld.values())
        with suppress(OSError):  # a process has been killed meanwhile
            if self._look_twice(self._look_at_timed_waits) is None:
                return
            times = [self._native.first_waking(), self._next_due(deadline), *cut_offs]
            if (due := min((time for time in times if time is not None), default=None)) is not None:
                self._native.jump(due - self._clock.now() + 1e-4)
                self._dispatch(inputs.TimePassed())
                self._clock.wake_due()
                self._look_seconds = _FIRST_LOOK_SECONDS

    def _look_at_timed_waits(self, init_pid: int, held_threads: Collection[int]) -> Snapshot | None:
        """A timeout is read from a thread's memory, so only a second look shows that the thread was still waiting."""
        if (snapshot := take_snapshot(init_pid, held_threads, takes_timed=True)) is not None:
            self._native.note_waits(snapshot.timed_waits)
        return snapshot

    def _next_due(self, deadline: float | None) -> float | None:
        times = (self._clock.first_waking(), self._engine.next_settling(), deadline)
        return min((time for time in times if time is not None), default=None)

    def _keeps_turn(self) -> bool:
        """Whether the current copy is waiting, and the clock may go on before the other has its turn."""
        if not self._is_at_rest():
            return False
        waits_for_lock = any(boundary.has_blocked_caller() for boundary in self._boundaries)
        patience = self._engine.workers.patience(waits_for_lock=waits_for_lock)
        if patience.seconds:
            if self._wait is None or self._wait.steps != patience.steps:
                self._wait = _Wait(patience.steps, self._clock.now(), time.monotonic())
            seconds_left = self._wait.since + patience.seconds - self._clock.now()
            if seconds_left > 0 and time.monotonic() < self._wait.real_since + MAX_REAL_TURN_SECONDS:
                self._clock.set_timer(_TURN, seconds_left)
                return True
        self._dispatch(inputs.WorkerWaits())
        self._look_seconds = _FIRST_LOOK_SECONDS
        return False

    def _is_at_rest(self) -> bool:
        return self._look_twice(count_runs) is not None

    def _find_idleness(self) -> Snapshot | None:
        return self._look_twice(take_snapshot)

    def _look_twice[Seen](self, look: Callable[[int, Collection[int]], Seen | None]) -> Seen | None:
        first = look(self._init_pid, self._held_threads)
        if first is None or any(boundary.owes_reply() for boundary in self._boundaries) or self._reactor.poll(0):
            return None
        return first if look(self._init_pid, self._held_threads) == first else None

    def _has_lasted(self, snapshot: Snapshot) -> bool:
        if self._idle_since is None or self._idle_since[0] != snapshot:
            self._idle_since = snapshot, time.monotonic()
        needed = _ENDLESS_PROOF_SECONDS[bool(self._engine.withheld)]
        return time.monotonic() - self._idle_since[1] >= needed and snapshot.has_no_hidden_timer()

    def _only_pollers_are_left(self) -> bool:
        """A heartbeat thread keeps the clock moving, but will never end a call that has no timeout."""
        since = min(self._engine.withheld.values(), default=None)
        now, last = self._clock.now(), self._clock.last_waking() or 0.0
        return since is not None and now - since > ENDLESS_CALL_SECONDS and last - now < ENDLESS_CALL_SECONDS / 6

    def _cut_off_real_waits(self) -> None:
        for call, since in list(self._engine.withheld.items()):
            if self._clock.now() - max(since, self._jumped_at) > REAL_WAIT_SECONDS:
                self._dispatch(inputs.WaitedTooLong(call))
