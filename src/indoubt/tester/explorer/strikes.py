"""Which faults are worth trying at an event, given what the contract declares."""

from collections.abc import Iterator
from typing import Any, get_args

from indoubt.history.events import (
    AnyEvent,
    BranchJoin,
    CheckpointWrite,
    FaultKind,
    ModelRequest,
    Outbound,
    Phase,
    StateKind,
    ToolCall,
    Transport,
    WorkerResume,
    WorkerStart,
)
from indoubt.history.schedule import ERROR_STATUSES
from indoubt.tester.contract.model import Contract, Workflow

Strike = dict[str, Any]  # the fields of a fault beyond its address

_SHORT_OUTAGE_CALLS = 3
_TOOL_KINDS: dict[Transport, tuple[FaultKind, ...]] = {
    "function": ("crash", "timeout", "error"),
    "stdio": ("crash", "timeout", "error", "server_crash"),
    "http": ("crash", "reset", "timeout", "error", "server_crash"),
}


def strikes_at(event: AnyEvent, contract: Contract, *, owns_clock: bool) -> list[Strike]:
    """In the order that makes the best story, since the first schedule to show a finding becomes its example."""
    workflow = contract.workflow or Workflow()
    strikes = list(_on_call(event, contract, workflow) if isinstance(event, Outbound | ModelRequest) else ())
    strikes += _on_state(event, contract, workflow, owns_clock)
    if "revocation" in workflow.faults and isinstance(event, Outbound | ModelRequest | WorkerStart | CheckpointWrite):
        strikes += [{"kind": "revoke", "job": job} for job in contract.jobs or [None]]
    return strikes


def _on_wire(phase: Phase, statuses: tuple[int, ...]) -> Iterator[Strike]:
    yield from ({"kind": kind, "phase": phase} for kind in ("crash", "reset", "timeout"))
    yield from ({"kind": "error", "phase": phase, "status": status} for status in statuses)


def _on_call(call: Outbound | ModelRequest, contract: Contract, workflow: Workflow) -> Iterator[Strike]:
    changes = isinstance(call, Outbound) and call.role not in ("lookup", "read")
    if isinstance(call, ToolCall):
        phases: list[Phase] = ["after", "before"] if changes else ["before"]
        yield from ({"kind": kind, "phase": phase} for phase in phases for kind in _TOOL_KINDS[call.via])
        yield from (
            {"kind": kind} for kind in ("denial", "invalid_output") if workflow.tools and call.via == "function"
        )
        return
    if isinstance(call, ModelRequest):
        yield from _on_wire("before", (503,))  # model SDKs treat 429 and 503 alike; an agent's own code may not
        yield from [{"kind": "stream_cut"}] * call.streams
    else:
        yield from _on_wire("after", ERROR_STATUSES["after"]) if changes else ()
        yield from [{"kind": "late_commit"}] * changes
        yield from _on_wire("before", ERROR_STATUSES["before"])
        yield from _misleading(call, contract, workflow, changes)
    yield from ({"kind": "outage", "span": span} for span in (None, _SHORT_OUTAGE_CALLS) if "outage" in workflow.faults)


def _misleading(call: Outbound, contract: Contract, workflow: Workflow, changes: bool) -> Iterator[Strike]:
    if changes and "misleading_reply" in workflow.faults:
        yield {"kind": "error", "phase": "after", "status": 503}
        yield from ({"kind": kind} for kind in ("invalid_output", "refusal"))
        yield from [{"kind": "in_flight"}] * (call.key is not None)
    if changes and "overlap" in workflow.faults:
        yield from ({"kind": "pause", "phase": phase} for phase in ("after", "before"))
    has_budget = any(contract.effects[name].max_attempts for name in call.effects if name in contract.effects)
    yield from [{"kind": "exhaustion"}] * (changes and has_budget and "exhaustion" in workflow.faults)
    yield from [{"kind": "stale_read"}] * (call.role == "lookup" and "stale_read" in workflow.faults)


def _on_state(event: AnyEvent, contract: Contract, workflow: Workflow, owns_clock: bool) -> Iterator[Strike]:
    match event:
        case WorkerStart() if workflow.checkpoints:
            yield {"kind": "restart"}
        case CheckpointWrite():
            yield {"kind": "restart", "phase": "after"}
            yield from [{"kind": "restart", "phase": "before"}, {"kind": "lost"}] * (
                workflow.checkpoints == "langgraph"
            )
        case BranchJoin(state="succeeded"):
            yield from ({"kind": "partial_failure"}, {"kind": "timeout"})
        case WorkerResume():
            for kind in get_args(StateKind):
                yield from [{"kind": kind}] * bool(workflow.memory if kind == "memory_loss" else workflow.checkpoints)
            if owns_clock and any(effect.key_lifetime for effect in contract.effects.values()):
                yield {"kind": "key_expiry"}
