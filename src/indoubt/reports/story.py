"""Events in words: a run's whole timeline, or the few lines that tell a finding."""

from indoubt.history.events import (
    AnyEvent,
    Blocked,
    BranchJoin,
    CheckpointSaved,
    CheckpointWrite,
    Claim,
    Commit,
    DatabaseCommit,
    DatabaseQuery,
    FaultFired,
    FileLock,
    FileWrite,
    Hangup,
    LedgerEntry,
    LedgerTables,
    ModelReply,
    ModelRequest,
    Note,
    Outbound,
    Reply,
    RowWrite,
    RunEnd,
    ToolCall,
    Undo,
    Unserved,
    WorkerExit,
    WorkerKill,
    WorkerPause,
    WorkerResume,
    WorkerStart,
    WorkerTrigger,
    WorkerWake,
    describe_identity,
)
from indoubt.history.record import History
from indoubt.history.report import Finding
from indoubt.history.schedule import Fault, Schedule
from indoubt.tester.faults import CATALOG

MAX_STORY_LINES = 20

_PLAIN = {
    "worker.resume": "takes the job up again",
    "worker.trigger": "is sent its job",
    "worker.wake": "goes on",
    "ledger.tables": "is compared with its log",
}
_EVENTS = {
    "http.request": "request",
    "smtp.message": "mail",
    "tool.call": "tool call",
    "model.request": "model call",
    "worker.start": "start",
    "worker.resume": "restart",
    "checkpoint.write": "checkpoint",
    "file.write": "file change",
    "file.lock": "lock",
    "database.query": "query",
    "database.commit": "commit",
}
_CHANGES = {
    "create": "creates",
    "truncate": "truncates",
    "write": "writes to",
    "remove": "removes",
    "commit": "commits to",
}
_ROW_CHANGES = {
    "insert": "has a new row in",
    "move": "has a value moved in",
    "update": "has a row changed in",
    "delete": "has a row deleted from",
}
_KINDS = {"reset": "dropped connection", "late_commit": "write that lands late", "stream_cut": "cut stream"}
_KINDS |= {"overlap": "the other copy's turn", "sigterm": "SIGTERM", "disk_full": "full disk"}
_ENDINGS = {
    "exit": "the run ends",
    "no_restarts_left": "no restart is left",
    "endless_wait": "nothing will ever end the wait",
    "deadline": "the deadline passes",
    "limit": "the run is stopped at a limit",
    "retry_storm": "the run is stopped, with the agent still retrying",
}


def tell_story(finding: Finding) -> list[AnyEvent]:
    """The events that matter to a finding: its writes, the faults, the restarts and the claim."""
    events = finding.history.events
    requests = {event.target for event in events if isinstance(event, FaultFired)}
    requests |= {event.seq for event in events if isinstance(event, Outbound) and _concerns(event, finding)}
    requests |= _file_operations_to_tell(events) | _commits_behind(events, requests)
    told = [
        event
        for event in events
        if event.seq in requests
        or event.seq == finding.seq
        or (getattr(event, "request", None) in requests and not isinstance(events[event.seq - 2], RowWrite))
        or isinstance(event, FaultFired | Claim | WorkerExit | WorkerWake)
        or (isinstance(event, WorkerPause) and event.is_waiting)
        or (isinstance(event, WorkerStart) and event.seq > 1 and not event.is_subgraph)
    ]
    if len(told) <= MAX_STORY_LINES:
        return told
    told = [event for event in told if event.seq <= finding.seq]
    half = MAX_STORY_LINES // 2
    return told if len(told) <= MAX_STORY_LINES else told[:half] + told[-half:]


def _file_operations_to_tell(events: list[AnyEvent]) -> set[int]:
    """What led up to a fault at a file, or to a race, and what the next worker first did to that file."""
    operations = [event for event in events if isinstance(event, FileWrite | FileLock)]
    told = set()
    for fault in (event for event in events if isinstance(event, FaultFired)):
        target = events[fault.target - 1]
        if isinstance(target, FileWrite | FileLock) or fault.kind in ("overlap", "sigterm", "machine_loss"):
            changes = [each for each in operations if isinstance(each, FileWrite)]
            told |= {each.seq for each in [each for each in changes if each.seq < target.seq][-1:]}
            path = getattr(target, "path", None)
            told |= {
                each.seq
                for each in [each for each in changes if each.seq > fault.seq and path in (None, each.path)][:1]
            }
    return told


def _commits_behind(events: list[AnyEvent], told: set[int]) -> set[int]:
    """A row comes from its database, so the commit before it shows which worker wrote it."""
    commits, last = set(), None
    for event in events:
        if isinstance(event, DatabaseCommit | FileWrite):
            last = event.seq
        elif isinstance(event, RowWrite) and event.seq in told and last is not None:
            commits.add(last)
    return commits


def _concerns(request: Outbound, finding: Finding) -> bool:
    if request.role == "write" and finding.identity:
        return request.identity == finding.identity
    return finding.effect in request.effects and request.identity.items() <= finding.identity.items()


def describe_event(event: AnyEvent, history: History) -> str:
    match event:
        case WorkerStart(is_subgraph=True):
            return "starts a subgraph"
        case WorkerStart(is_copy=True):
            return "starts the same job, while the other is still at it"
        case WorkerPause():
            return "waits, so the other goes on" if event.is_waiting else "is held where it is"
        case WorkerTrigger() | WorkerResume() | WorkerWake() | LedgerTables():
            return _PLAIN[event.name]
        case DatabaseCommit(is_command=False):
            return f"commits to {event.route}"
        case DatabaseQuery() | DatabaseCommit():
            return f"sends {event.route}"
        case RowWrite():
            return f"{_ROW_CHANGES[event.change]} {event.route} {describe_identity('', event.identity)}".rstrip()
        case Undo():
            return f"takes {event.id} back"
        case FileLock():
            return f"locks {event.path}"
        case FileWrite(change="rename"):
            return f"renames {event.source or 'a file'} to {event.path}"
        case FileWrite():
            return f"{_CHANGES[event.change]} {event.path}"
        case CheckpointWrite():
            return f"writes checkpoint {event.number}"
        case CheckpointSaved():
            return "has saved it"
        case BranchJoin():
            return f"ends the branch {event.branch}, which {event.state.replace('_', ' ')}"
        case LedgerEntry(entry=entry):
            return " ".join(filter(None, (entry.step, entry.key or f"job {entry.job}", entry.status, entry.reason)))
        case Note():
            return " ".join(filter(None, ("notes", event.note, event.node, event.operation, event.job)))
        case WorkerStart() if getattr(history.events[event.seq - 2], "has_next_step", False):
            return f"starts step {event.step + 1}"
        case WorkerStart():
            return "starts" if event.seq == 1 else "starts again, with nothing in memory"
        case WorkerExit() if event.idle_seconds:
            return "waits for work, and its queue has none left to give"
        case WorkerExit() if event.answer:
            return f"answers its trigger with {event.answer}"
        case WorkerExit():
            ending = f"exits {event.code}" if event.code >= 0 else f"dies of signal {-event.code}"
            ending += f" with {event.error}" if event.error else ""
            return ending + (", and its queue will deliver the job again" if event.has_queued_work else "")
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
            if isinstance(request, ToolCall) and event.status == 502:
                return "returns garbage"
            if isinstance(request, ToolCall):
                return "returns" if event.status < 300 else "returns an error"
            if event.is_bare:
                return f"answers {event.status}, with no Retry-After"
            return f"answers {event.status}" + (", and refuses" if event.refuses else "")
        case ModelRequest():
            return "asks the model"
        case ModelReply(action="refuse"):
            return "answers 400, because a tool call and its result do not pair up"
        case ModelReply():
            return {"call": f"calls {', '.join(event.tools)}", "say": "answers", "give_up": "gives up"}[event.action]
        case FaultFired():
            if isinstance(history.events[event.target - 1], WorkerExit):
                return "FAULT: the job is delivered again, as by an at-least-once queue"
            meaning = CATALOG[event.kind]
            if isinstance(history.events[event.target - 1], FileWrite | FileLock):
                return f"FAULT: {meaning.words}, just before that"
            when = {"before": ", before it is handled", "after": ", after the write is applied", None: ""}
            return f"FAULT: {meaning.words}{when[event.phase if meaning.applied == 'by_phase' else None]}"
        case Hangup():
            return "stops waiting" if event.by == "client" else "resets the connection, after 10 s of real time"
        case Claim():
            return f"reports {event.status}" + (f" for job {event.job}" if event.job else "")
        case Blocked():
            return f"blocks {event.target}"
        case Unserved():
            return event.problem.partition("\n")[0]
        case RunEnd():
            return _ENDINGS[event.reason]


def describe_schedule(schedule: Schedule) -> str:
    return ", then ".join(map(_describe_fault, schedule.faults)) or "no fault at all"


def _describe_fault(fault: Fault) -> str:
    if fault.event == "worker.exit":
        return "redelivery after finishing"
    target = fault.effect or fault.route or fault.tool or fault.branch or _EVENTS.get(fault.event, fault.event)
    if fault.event == "database.commit" and fault.route is not None:
        target = f"commit of {fault.route}"
    if fault.path is not None:
        target = f"{'lock on' if fault.event == 'file.lock' else 'change to'} {fault.path}"
    kind = f"error {fault.status}" if fault.status else _KINDS.get(fault.kind, fault.kind.replace("_", " "))
    return f"{kind} {fault.phase or 'at'} {describe_identity(target, fault.identity or {})} #{fault.ordinal}"
