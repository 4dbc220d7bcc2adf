"""Rules about an agent that cannot stop: one that dies at every restart, or retries without a pause."""

from collections import Counter
from collections.abc import Iterator

from indoubt.history.events import (
    AnyEvent,
    Claim,
    FaultFired,
    ModelRequest,
    Outbound,
    Reply,
    RunEnd,
    WorkerExit,
    WorkerKill,
    WorkerPause,
    WorkerStart,
    WorkerWake,
)
from indoubt.history.report import Violation

TRY_AGAIN = 75  # EX_TEMPFAIL, the exit code by which a program asks to be started again

_DEATHS_IN_A_LOOP = 2  # one may have been the worker's own way of clearing up
_STORM_WINDOW = 100
_SERVER_ERROR = 500
_LOCKS_LIFETIME_SECONDS = 3600
_ON_PURPOSE = (None, "Error", "Exception", "RuntimeError")


def find_crash_loop(events: list[AnyEvent], end: RunEnd) -> Iterator[Violation]:
    """For a run none of whose faults lasts."""
    deaths: list[WorkerExit] = []
    is_excused = has_had_fault = has_waited = False
    faults_own_error: str | None = None  # a durable workflow saves it as the job's result, and raises it again
    for event in events:
        match event:
            case WorkerStart(is_subgraph=False):
                is_excused, has_waited = event.is_copy, event.pause >= _LOCKS_LIFETIME_SECONDS
            case FaultFired():
                is_excused = has_had_fault = True
            case Claim() | WorkerPause() | WorkerWake():
                is_excused = True
            case Reply() if event.status >= _SERVER_ERROR:  # as when the service has saved an error under its key
                is_excused = True
            case WorkerExit() if is_excused:
                deaths, faults_own_error = [], event.error
            case WorkerExit() if has_had_fault and _is_death(event) and (event.error or "") != faults_own_error:
                deaths.append(event)
            case WorkerExit() | WorkerKill():
                deaths.clear()
    if end.reason != "no_restarts_left" or len(deaths) < _DEATHS_IN_A_LOOP:
        return
    last = deaths[-1]
    # One that stops on purpose may have found a lock, and would go on once that is stale.
    if has_waited or not (last.code == 1 and last.error in _ON_PURPOSE):
        message = f"the faults had passed, and at every restart {describe_exit(last)}"
        yield Violation(code="CRASH_LOOP", message=message, seq=last.seq)


def describe_storm(events: list[AnyEvent], end: RunEnd) -> Violation:
    calls = [event for event in events if isinstance(event, Outbound | ModelRequest)][-_STORM_WINDOW:]
    routes = Counter(call.route for call in calls if isinstance(call, Outbound))
    route = routes.most_common(1)[0][0] if routes else None
    call = next((each for each in reversed(calls) if isinstance(each, Outbound) and each.route == route), None)
    return Violation(
        code="RETRY_STORM",
        message=f"the agent called {route or 'the model'} again and again, without a pause and without an end",
        seq=end.seq,
        effect=call.effects[0] if call and call.effects else None,
        identity=call.identity if call else {},
        site=call.site if call else None,
    )


def describe_exit(exit_: WorkerExit) -> str:
    ending = f"died of signal {-exit_.code}" if exit_.code < 0 else f"exited {exit_.code}"
    if exit_.answer:
        ending = f"answered {exit_.answer}"
    return f"the agent {ending}" + (f" with {exit_.error}" if exit_.error else "")


def _is_death(exit_: WorkerExit) -> bool:
    if exit_.answer is not None:
        return exit_.answer == _SERVER_ERROR
    # The ledger's InDoubt is a report of unknown, even when nothing catches it.
    return exit_.code not in (0, TRY_AGAIN) and not (exit_.error or "").endswith("InDoubt")
