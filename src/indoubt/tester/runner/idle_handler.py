"""What the runner does while nothing happens: jump the clock, prove the wait endless, or wait for real."""

import time
from collections.abc import Callable

from indoubt.tester.engine import inputs
from indoubt.tester.engine.engine import Engine
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.sandbox.idleness import Snapshot, is_asleep, take_snapshot

REAL_WAIT_SECONDS = 10.0
ENDLESS_CALL_SECONDS = 3600.0

_FIRST_LOOK_SECONDS = 0.001
_LAST_LOOK_SECONDS = 0.05
# Idleness must last this long to count as endless. With no withheld reply to explain it, be more careful.
_ENDLESS_PROOF_SECONDS = {True: 0.004, False: 1.0}


class IdleHandler:
    """Waits for one run's next event."""

    def __init__(
        self,
        reactor: Reactor,
        clock: RunClock,
        engine: Engine,
        init_pid: int,
        *,
        jumps: bool,
        proves: bool,
        dispatch: Callable[[inputs.Input], None],
        on_sleep: Callable[[bool], None],
    ) -> None:
        self._reactor = reactor
        self._clock = clock
        self._engine = engine
        self._dispatch = dispatch
        self._init_pid = init_pid
        self._jumps = jumps
        self._proves = proves
        self._on_sleep = on_sleep
        self._look_seconds = _FIRST_LOOK_SECONDS
        self._idle_since: tuple[Snapshot, float] | None = None
        self._jumped_at = 0.0

    def wait(self, deadline: float | None) -> bool:
        """Serve one round of events, or let time pass. True if the worker would wait for ever."""
        waking = self._clock.first_waking()
        due = min((time for time in (waking, self._engine.next_settling(), deadline) if time is not None), default=None)
        may_skip = (waking is not None and self._jumps) or (bool(self._engine.withheld) and self._proves)
        seconds = self._look_seconds if may_skip else _LAST_LOOK_SECONDS
        was_busy = self._reactor.poll(seconds if due is None else min(seconds, max(0, due - self._clock.now())))
        if self._engine.has_timers:
            self._dispatch(inputs.TimePassed())
        if self._clock.wake_due() or was_busy or self._engine.workers.is_current_killed:
            self._look_seconds, self._idle_since = _FIRST_LOOK_SECONDS, None
            self._on_sleep(False)
            return False
        self._look_seconds = min(seconds * 1.5, _LAST_LOOK_SECONDS)
        if seconds == _LAST_LOOK_SECONDS:
            self._on_sleep(is_asleep(self._init_pid))
        self._cut_off_real_waits()
        if not self._proves or (waking is not None and not self._jumps) or not (snapshot := self._find_idleness()):
            self._idle_since = None
            return False
        if waking is None or due is None:
            return self._has_lasted(snapshot)
        if self._only_pollers_are_left():
            return True
        self._clock.advance(due - self._clock.now())
        self._jumped_at = self._clock.now()
        self._dispatch(inputs.TimePassed())
        self._clock.wake_due()
        self._look_seconds = _FIRST_LOOK_SECONDS
        return False

    def _find_idleness(self) -> Snapshot | None:
        first = take_snapshot(self._init_pid)
        return first if first and not self._reactor.poll(0) and take_snapshot(self._init_pid) == first else None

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
