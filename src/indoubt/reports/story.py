"""Events in words: a run's whole timeline, or the few lines that tell a finding."""

from indoubt.history.events import (
    AnyEvent,
    Blocked,
    Claim,
    Commit,
    FaultFired,
    Hangup,
    ModelReply,
    ModelRequest,
    Outbound,
    Reply,
    RunEnd,
    ToolCall,
    Unserved,
    WorkerExit,
    WorkerKill,
    WorkerStart,
    describe_identity,
)
from indoubt.history.record import History
from indoubt.history.report import Finding
from indoubt.history.schedule import Fault, Schedule

MAX_STORY_LINES = 16

_FAULTS = {
    "crash": "the worker is killed",
    "reset": "the connection is cut",
    "timeout": "no reply ever comes",
    "error": "an error is sent",
    "stream_cut": "the model's stream is cut half way",
    "server_crash": "the MCP server is killed",
    "late_commit": "no reply comes, and the write will land late",
}
_ENDINGS = {
    "exit": "the run ends",
    "no_restarts_left": "no restart is left",
    "endless_wait": "nothing will ever end the wait",
    "deadline": "the deadline passes",
    "limit": "the run is stopped at a limit",
}


def tell_story(finding: Finding) -> list[AnyEvent]:
    """The events that matter to a finding: its writes, the faults, the restarts and the claim."""
    events = finding.history.events
    requests = {event.target for event in events if isinstance(event, FaultFired)}
    requests |= {event.seq for event in events if isinstance(event, Outbound) and _concerns(event, finding)}
    told = [
        event
        for event in events
        if event.seq in requests
        or event.seq == finding.seq
        or getattr(event, "request", None) in requests
        or isinstance(event, FaultFired | Claim | WorkerExit)
        or (isinstance(event, WorkerStart) and event.seq > 1)
    ]
    if len(told) <= MAX_STORY_LINES:
        return told
    told = [event for event in told if event.seq <= finding.seq]
    half = MAX_STORY_LINES // 2
    return told if len(told) <= MAX_STORY_LINES else told[:half] + told[-half:]


def _concerns(request: Outbound, finding: Finding) -> bool:
    if request.role == "write" and finding.identity:
        return request.identity == finding.identity
    return finding.effect in request.effects and request.identity.items() <= finding.identity.items()


def describe_event(event: AnyEvent, history: History) -> str:
    match event:
        case WorkerStart():
            return "starts" if event.seq == 1 else "starts again, with nothing in memory"
        case WorkerExit() if event.answer:
            return f"answers its trigger with {event.answer}"
        case WorkerExit():
            ending = f"exits {event.code}" if event.code >= 0 else f"dies of signal {-event.code}"
            return ending + (f" with {event.error}" if event.error else "")
        case WorkerKill():
            return "dies of SIGKILL"
        case Outbound():
            about = describe_identity("", event.identity)
            parts = [
                f"{'calls' if isinstance(event, ToolCall) else 'sends'} {event.route}",
                about,
                f"with key #{event.key}" if event.key else "",
            ]
            return " ".join(part for part in parts if part)
        case Commit():
            return f"commits {event.id}"
        case Reply():
            request = history.events[event.request - 1]
            if isinstance(request, Outbound) and request.role == "lookup" and event.status == 200:
                return f"answers 200, and lists {len(event.shows) or 'nothing'}"
            if isinstance(request, ToolCall):
                return "returns" if event.status < 300 else "returns an error"
            return f"answers {event.status}"
        case ModelRequest():
            return "asks the model"
        case ModelReply():
            return {"call": f"calls {', '.join(event.tools)}", "say": "answers", "give_up": "gives up"}[event.action]
        case FaultFired():
            if isinstance(history.events[event.target - 1], WorkerExit):
                return "FAULT: the job is delivered again, as by an at-least-once queue"
            when = {"before": ", before the request is handled", "after": ", after the write is applied", None: ""}
            return f"FAULT: {_FAULTS[event.kind]}{when[None if event.kind == 'late_commit' else event.phase]}"
        case Hangup():
            return "stops waiting" if event.by == "client" else "resets the connection, after 10 s of real time"
        case Claim():
            return f"reports {event.status}"
        case Blocked():
            return f"blocks {event.target}"
        case Unserved():
            return "cannot serve the request"
        case RunEnd():
            return _ENDINGS[event.reason]


def describe_schedule(schedule: Schedule) -> str:
    return ", then ".join(map(_describe_fault, schedule.faults)) or "no fault at all"


def _describe_fault(fault: Fault) -> str:
    if fault.event == "worker.exit":
        return "redelivery after finishing"
    target = (
        fault.effect or fault.route or fault.tool or ("model call" if fault.event == "model.request" else "request")
    )
    kind = str(fault.status) if fault.status else fault.kind.replace("_", " ")
    when = "of" if fault.kind in ("late_commit", "stream_cut") else fault.phase or "before"
    return f"{kind} {when} {describe_identity(target, fault.identity or {})} #{fault.ordinal}"
