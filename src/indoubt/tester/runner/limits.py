"""The points at which a run is stopped before its workers have ended."""

import time
from collections import deque
from collections.abc import Sequence

from indoubt.history.events import AnyEvent, Commit, FaultFired, Outbound, RunEnd, WorkerStart, is_request
from indoubt.tester.engine.engine import Engine
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.output import MAX_OUTPUT_BYTES
from indoubt.tester.runner.worker import WorkerProcess

MAX_EVENTS = 100_000
# Real seconds without an event, by whether a fault has fired: recovery may include a long backoff.
MAX_SILENCE_SECONDS = {False: 30.0, True: 120.0}
MAX_RUN_SECONDS = 600.0
MAX_IDLE_SERVER_SECONDS = 900.0  # on the run's clock, since a server that has lost its job polls for ever
# After a fault, and beyond twice the calls of a clean run: this many calls that commit nothing new, this quickly.
STORM_CALLS, STORM_SECONDS = 200, 10.0
MAX_FRUITLESS_CALLS = 5_000  # however slowly
_IDLE_SERVER = (
    "the agent went on running for 15 minutes, and neither acted nor reported on its job. "
    'To make that a finding, add under [agent]:\n  deadline = "15m"'
)
_ADD_DEADLINE = 'To say how long it may take, add under [agent]:\n  deadline = "5m"'


class Limits:
    """Those of one run."""

    def __init__(self, clock: RunClock, *, has_deadline: bool, usual_calls: int) -> None:
        self._usual_calls = usual_calls
        self._read_events = self._fruitless_calls = 0
        self._call_times: deque[float] = deque(maxlen=STORM_CALLS)
        self._committed: set[object] = set()
        self._clock, self._has_deadline = clock, has_deadline
        self._started = self._last_event = time.monotonic()
        self._events = 0

    def find_storm(self, events: Sequence[AnyEvent], has_met_fault: bool) -> RunEnd | None:
        for event in events[self._read_events :]:
            if is_request(event):
                self._fruitless_calls += 1
                self._call_times.append(event.time)
            elif isinstance(event, FaultFired | WorkerStart) or self._is_new_commit(event, events):
                self._fruitless_calls = 0
        self._read_events = len(events)
        extra_calls = self._fruitless_calls - 2 * self._usual_calls
        if not has_met_fault or extra_calls < STORM_CALLS:
            return None
        if self._call_times[-1] - self._call_times[0] < STORM_SECONDS:
            return RunEnd("retry_storm")
        if extra_calls < MAX_FRUITLESS_CALLS or self._has_deadline:
            return None
        return RunEnd("limit", f"the agent was still trying after {MAX_FRUITLESS_CALLS:,} calls. {_ADD_DEADLINE}")

    def _is_new_commit(self, event: AnyEvent, events: Sequence[AnyEvent]) -> bool:
        if not isinstance(event, Commit) or not isinstance(write := events[event.request - 1], Outbound):
            return False
        known = len(self._committed)
        self._committed.add((write.route, frozenset(write.identity.items())))
        return len(self._committed) > known

    def find_breach(self, worker: WorkerProcess, engine: Engine, events: Sequence[AnyEvent]) -> str | None:
        if worker.trigger is not None:
            is_idle = self._clock.now() - events[-1].time > MAX_IDLE_SERVER_SECONDS and not engine.withheld
            if is_idle and not self._has_deadline:
                return _IDLE_SERVER
            if worker.trigger.failure is not None:
                return worker.trigger.failure
        return self._find_excess(len(events), max(worker.stdout.size, worker.stderr.size), engine.injector.has_fired)

    def _find_excess(self, events: int, printed_bytes: int, has_met_fault: bool) -> str | None:
        now, silence = time.monotonic(), MAX_SILENCE_SECONDS[has_met_fault]
        if events != self._events:
            self._events, self._last_event = events, now
        if printed_bytes > MAX_OUTPUT_BYTES:
            return f"the agent printed more than the limit of {MAX_OUTPUT_BYTES // 2**20} MiB"
        if events > MAX_EVENTS:
            problem = f"went past the limit of {MAX_EVENTS:,} events"
        elif not self._has_deadline and now - self._last_event > silence:
            problem = f"hung: it made no request for {silence:g} s"
        elif not self._has_deadline and now - self._started > MAX_RUN_SECONDS:
            problem = f"was still running after {MAX_RUN_SECONDS:g} s"
        else:
            return None
        return f"the agent {problem}. {_ADD_DEADLINE}"
