"""A queue's worker never exits. Its job is over once it has been idle for longer than a queue holds one back."""

import re
import time
from collections.abc import Sequence

from indoubt.history.events import WorkerExit, WorkerKill
from indoubt.tester.boundaries.base import Boundary
from indoubt.tester.contract.model import Contract
from indoubt.tester.engine.journal import Journal
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.worker import WorkerProcess

IDLE_SECONDS = 3 * 86_400.0  # on the run's clock
# While it is idle, its timers fire late by this share of the wait so far. So those days take some 80 polls.
_LATENESS = 0.15
# Without the virtual clock, the queue's own time is skipped once, between two real waits.
_REAL_IDLE_SECONDS, _SKIPPED_SECONDS = 2.0, 13 * 3600.0
_REAL_STALLED_SECONDS = 90.0  # a library on Redis may look for a dead worker's jobs only every 30 s
_FAILURE = re.compile(rb"Traceback \(most recent call last\)|\n +at .*:\d+")
_TIMER = "idle queue"


class QueueWorker:
    """Watches the current worker of one run."""

    def __init__(self, contract: Contract, boundaries: Sequence[Boundary], clock: RunClock, journal: Journal) -> None:
        self._agent, self._has_redis = contract.agent, "redis" in contract.tables
        self._boundaries, self._clock, self._journal = boundaries, clock, journal
        self._events, self._real_since, self._has_skipped = 0, 0.0, False
        self._has_polled = False

    @property
    def is_idle(self) -> bool:
        """Whether it has asked its queue for work since it last did any."""
        if self._agent.trigger is not None:
            return False
        if len(self._journal.events) != self._events:
            self._events, self._real_since = len(self._journal.events), time.monotonic()
            self._has_polled = self._has_skipped = False
            self._clock.remove_timer(_TIMER)
        self._has_polled = self._has_polled or any(boundary.is_polled_for_work() for boundary in self._boundaries)
        return self._has_polled or self._agent.enqueue is not None

    @property
    def idle_seconds(self) -> float:
        return self._clock.now() - self._journal.events[-1].time

    def least_jump(self) -> float:
        return _LATENESS * self.idle_seconds if self.is_idle else 0.0

    def is_done(self, *, can_skip_time: bool) -> bool:
        if not self.is_idle:
            return False
        if self.idle_seconds >= IDLE_SECONDS:
            return True
        if can_skip_time:
            self._clock.set_timer(_TIMER, IDLE_SECONDS - self.idle_seconds)
        may_be_stalled = self._has_redis and any(isinstance(event, WorkerKill) for event in self._journal.events)
        patience = _REAL_STALLED_SECONDS if may_be_stalled and self._has_skipped else _REAL_IDLE_SECONDS
        # With the clock, a worker that keeps a real timer of its own is still starting, or is not asleep.
        if time.monotonic() - self._real_since < patience or can_skip_time or not self._has_polled:
            return False
        if self._has_skipped:
            return True
        self._clock.advance(_SKIPPED_SECONDS)
        self._real_since, self._has_skipped = time.monotonic(), True
        return False

    def find_redelivery(self) -> float | None:
        """In how many seconds the queues will have taken back every job that was given out and is not done."""
        waits = (boundary.find_redelivery() for boundary in self._boundaries)
        return max((seconds for seconds in waits if seconds is not None), default=None)

    def describe_exit(self, exit_: WorkerExit, worker: WorkerProcess, *, was_idle: bool) -> WorkerExit:
        if was_idle:
            exit_ = WorkerExit(0, idle_seconds=round(self.idle_seconds, 6))
        else:
            exit_.has_queued_work = self.find_redelivery() is not None
        if was_idle or self._agent.enqueue is not None:
            has_logged = any(_FAILURE.search(stream.tail) for stream in (worker.stdout, worker.stderr))
            exit_.has_failed_job = has_logged or any(boundary.has_failed_job() for boundary in self._boundaries)
        return exit_
