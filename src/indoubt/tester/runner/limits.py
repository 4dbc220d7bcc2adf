"""The points at which a run is given up as one that cannot be judged."""

import time
from collections.abc import Sequence

from indoubt.history.events import AnyEvent
from indoubt.tester.engine.engine import Engine
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.output import MAX_OUTPUT_BYTES
from indoubt.tester.runner.worker import WorkerProcess

MAX_EVENTS = 100_000
# Real seconds without an event, by whether a fault has fired: recovery may include a long backoff.
MAX_SILENCE_SECONDS = {False: 30.0, True: 120.0}
MAX_RUN_SECONDS = 600.0
MAX_IDLE_SERVER_SECONDS = 900.0  # on the run's clock, since a server that has lost its job polls for ever
_IDLE_SERVER = (
    "the agent went on running for 15 minutes, and neither acted nor reported on its job. "
    'To make that a finding, add under [agent]:\n  deadline = "15m"'
)


class Limits:
    """Those of one run."""

    def __init__(self, clock: RunClock, *, has_deadline: bool) -> None:
        self._clock, self._has_deadline = clock, has_deadline
        self._started = self._last_event = time.monotonic()
        self._events = 0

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
        return f'the agent {problem}. To say how long it may take, add under [agent]:\n  deadline = "5m"'
