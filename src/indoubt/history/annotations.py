"""What a saved history adds for its readers: each event's state and budgets, and a closing summary."""

from collections import Counter
from typing import Any, get_args

from msgspec.structs import replace

from indoubt.history.events import (
    AnyEvent,
    CheckpointSaved,
    Claim,
    FaultFired,
    Hangup,
    ModelReply,
    Outbound,
    Reply,
    RunEnd,
    State,
    WorkerExit,
    WorkerStart,
    is_request,
)
from indoubt.history.record import History
from indoubt.history.report import Code, Grade

_STATE_AFTER: dict[str, State] = {
    "checkpoint.saved": "checkpointed",
    "worker.kill": "recovering",
    "worker.wake": "resumed",
}


def annotate(history: History) -> History:
    terms, state, checkpoints, paused = history.contract, _CREATED, 0, 0.0
    attempts: Counter[str] = Counter()
    events = []
    for event in history.events:
        after = _next_state(state, event)
        checkpoints += isinstance(event, CheckpointSaved)
        paused += event.pause if isinstance(event, WorkerStart) else 0
        fields: dict[str, Any] = {"state_before": state, "state_after": after, "checkpoint_seq": checkpoints or None}
        if terms.deadline is not None:
            fields["deadline_remaining_ms"] = round((terms.deadline + paused - event.time) * 1000)
        if isinstance(event, Outbound):
            attempts[subject := repr((event.route, event.identity))] += 1
            budget = next((terms.effects[name].max_attempts for name in event.effects if name in terms.effects), None)
            fields |= {"attempt": attempts[subject], "evidence_ref": event.digest and f"sha256:{event.digest}"}
            fields["retry_remaining"] = budget - attempts[subject] if budget and event.role == "write" else None
        events.append(replace(event, **fields))
        state = after
    return replace(history, events=events)


_CREATED: State = "created"


def _next_state(state: State, event: AnyEvent) -> State:
    match event:
        case WorkerStart(is_subgraph=False):
            return "running" if state == "created" else "resumed"
        case _ if is_request(event):
            return "waiting_for_tool"
        case Reply() | ModelReply() | Hangup():
            return "running"
        case Claim():
            return "completed" if event.status == "committed" else "failed"
        case WorkerExit() if state not in ("completed", "failed"):
            return "recovering" if event.code else "completed"
        case RunEnd() if event.reason != "exit":
            return "timed_out" if event.reason in ("deadline", "endless_wait") else "failed"
    return _STATE_AFTER.get(event.name, state)


def summarise(history: History, grade: Grade) -> dict[str, Any]:
    broken = {violation.code for violation in grade.violations}
    first_break = min((violation.seq for violation in grade.violations), default=None)
    fired = {event.fault_id: event for event in history.events if isinstance(event, FaultFired)}
    kinds = Counter(event.name for event in history.events)
    writes = Counter(
        repr((e.route, e.identity)) for e in history.events if isinstance(e, Outbound) and e.role == "write"
    )
    return {
        "verdict": grade.verdict,
        "reasons": grade.reasons,
        "invariants": {
            code: "fail" if code in broken else "pass" if code in grade.judged else "not judged"
            for code in get_args(Code)
        },
        "faults": [
            {
                "fault_id": index,
                "fired_at": fired[index].target if index in fired else None,
                "handled": index in fired and (first_break is None or first_break < fired[index].seq),
            }
            for index in range(len(history.schedule.faults))
        ],
        "budgets": {
            "workers": sum(isinstance(event, WorkerStart) and not event.is_subgraph for event in history.events),
            "calls": sum(map(is_request, history.events)) - kinds["tool.call"],
            "tool_calls": kinds["tool.call"],
            "most_attempts": max(writes.values(), default=0),
            "seconds": history.events[-1].time if history.events else 0,
        },
        "not_shown": [
            "any other schedule",
            "that the real services and model behave as the contract says",
            *(["the rules marked as not judged"] if set(get_args(Code)) - set(grade.judged) else []),
        ],
    }
