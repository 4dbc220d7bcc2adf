"""Whether a history could have happened at all. The rules assume that it could."""

from indoubt.history.events import (
    AnyEvent,
    BranchJoin,
    CheckpointWrite,
    Claim,
    Commit,
    DatabaseCall,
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
    Undo,
    WorkerExit,
    WorkerKill,
    WorkerPause,
    WorkerStart,
    WorkerWake,
)
from indoubt.history.record import History

_BY_A_WORKER = (
    Outbound
    | ModelRequest
    | Claim
    | Note
    | CheckpointWrite
    | BranchJoin
    | FileWrite
    | FileLock
    | DatabaseCall
    | WorkerExit
    | WorkerKill
    | WorkerPause
)


def find_damage(history: History) -> str | None:
    if not history.events or not isinstance(history.events[-1], RunEnd):
        return "it is cut off before the end of the run"
    replay = _Replay(history)
    clock = 0.0
    for seq, event in enumerate(history.events, 1):
        if event.seq != seq:
            return f"event {seq} is missing or out of place"
        if event.time < clock:
            return f"event {seq} is earlier than the one before it"
        clock = event.time
        if problem := replay.step(event):
            return f"event {seq} {problem}"
    return None


class _Replay:
    def __init__(self, history: History) -> None:
        self.history = history
        self.worker: str | None = None
        self.unanswered: set[int] = set()
        self.uncommitted: set[int] = set()
        self.ids: set[str] = set()
        self.undone: set[str] = set()
        self.unfired = set(range(len(history.schedule.faults)))

    def step(self, event: AnyEvent) -> str | None:
        is_subgraph = isinstance(event, WorkerStart) and event.is_subgraph
        if is_subgraph or (isinstance(event, _BY_A_WORKER) and not isinstance(event, RowWrite)):
            if event.actor != self.worker:
                return "comes from a worker that is not running"
        elif isinstance(event, WorkerStart | WorkerWake | RunEnd) and self.worker is not None:
            return "comes while the last worker still runs"
        match event:
            case WorkerStart() | WorkerWake():
                self.worker = event.actor
            case WorkerExit() | WorkerKill() | WorkerPause():
                self.worker = None
            case Outbound() | ModelRequest():
                return self._request(event)
            case Commit():
                if event.request not in self.uncommitted or event.id in self.ids:
                    return "commits something that no request asked for"
                self.uncommitted.remove(event.request)
                self.ids.add(event.id)
            case Undo():
                if event.id not in self.ids or event.id in self.undone:
                    return "takes back something that does not stand"
                self.undone.add(event.id)
            case Reply() | ModelReply() | Hangup():
                return self._answer(event)
            case FaultFired():
                if event.fault_id not in self.unfired or not 0 < event.target < event.seq:
                    return "is a fault that the schedule does not hold"
                self.unfired.remove(event.fault_id)
                scheduled = self.history.schedule.faults[event.fault_id]
                if (scheduled.kind, scheduled.phase) != (event.kind, event.phase):
                    return "is not the fault that the schedule holds"
            case LedgerEntry() | LedgerTables() if event.actor != "ledger":
                return "is about the ledger, and does not come from it"
            case LedgerTables() if event.seq != len(self.history.events) - 1:
                return "holds tables from before the run's end"
            case RunEnd() if event.seq != len(self.history.events):
                return "ends the run before its last event"
        return None

    def _request(self, event: Outbound | ModelRequest) -> str | None:
        self.unanswered.add(event.seq)
        if isinstance(event, Outbound) and event.role in ("write", "undeclared_write"):
            if event.role == "write" and len(event.effects) != 1:
                return "is a write without its effect"
            self.uncommitted.add(event.seq)
        return None

    def _answer(self, event: Reply | ModelReply | Hangup) -> str | None:
        if event.request not in self.unanswered:
            return "answers a request that is not waiting"
        self.unanswered.remove(event.request)
        if isinstance(event, Reply):
            if not self.ids.issuperset(event.shows):
                return "shows a record that was never committed"
            if event.request in self.uncommitted and event.status < 300 and not (event.shows or event.refuses):
                return "accepts a write that was never committed"
        return None
