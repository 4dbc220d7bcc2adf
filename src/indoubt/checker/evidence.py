"""Rules that an ordinary safe agent would break, and so apply only where a contract requires them."""

from collections import defaultdict
from collections.abc import Iterator

from indoubt.checker.ledger_log import Problem
from indoubt.history.events import (
    AnyEvent,
    Claim,
    FaultFired,
    LedgerEntry,
    Note,
    RunEnd,
    ToolCall,
    ToolReply,
    WorkerExit,
    WorkerKill,
    WorkerStart,
)
from indoubt.history.ledger import Entry
from indoubt.history.record import History, WorkflowTerms
from indoubt.history.report import Code, Violation

_CODES: dict[str, tuple[Code, ...]] = {
    "uncertainty": ("MISSING_UNCERTAINTY",),
    "reconciliation": ("RECONCILIATION_MISMATCH", "FALSE_CERTAINTY"),
    "delayed_notice": ("MISSING_DELAYED_NOTIFICATION",),
    "framework": ("FRAMEWORK_COVERAGE", "MISSING_FRESH_WORKER"),
}
_WORKERS_STEPS = ("begin", "commit", "lookup")


class EvidenceRules:
    def __init__(self, history: History, workflow: WorkflowTerms) -> None:
        self._workflow, self._jobs = workflow, history.contract.jobs
        self._kills_due = {index for index, fault in enumerate(history.schedule.faults) if fault.kind == "crash"}
        self._pids: list[int] = []
        self._dispatches: list[Note] = []
        self._dispatched_jobs: set[str | None] = set()
        self._call: ToolCall | None = None
        self._call_has_entry = self._worker_has_called = False
        self._unrecorded: set[str | None] = set()  # jobs that lost a reply, and have yet to say so
        self._unreconciled: dict[str | None, int] = {}  # each, with how many lookups it had made before the loss
        self._lookups: dict[str | None, list[Entry]] = defaultdict(list)
        self._begun: set[tuple[str, str | None]] = set()
        self._denied: set[str | None] = set()
        self._reported: set[str | None] = set()

    def judged(self) -> list[Code]:
        return [code for name in self._workflow.require for code in _CODES.get(name, ())]

    def step(self, event: AnyEvent) -> Iterator[Violation]:
        for code, message in list(self._judge(event)):
            if code in self.judged():
                yield Violation(code=code, message=message, seq=event.seq)

    def _judge(self, event: AnyEvent) -> Iterator[Problem]:
        match event:
            case WorkerStart(is_subgraph=False):
                if event.pid in self._pids[-1:]:
                    yield "MISSING_FRESH_WORKER", "the same process poses as a restart"
                if event.pid <= 1:
                    yield "FRAMEWORK_COVERAGE", f"no worker can have the process id {event.pid}"
                self._pids.append(event.pid)
                self._dispatches, self._dispatched_jobs, self._worker_has_called = [], set(), False
            case ToolCall():
                self._call, self._call_has_entry, self._worker_has_called = event, False, True
                route = [(node, event.route) for node in self._workflow.route]
                if len(self._dispatches) != len(route) or [(n.node, n.operation) for n in self._dispatches] != route:
                    yield "FRAMEWORK_COVERAGE", f"{event.route} ran without being routed there through every node"
            case ToolReply():
                if (
                    self._call
                    and self._call.route in _WORKERS_STEPS
                    and event.status == 200
                    and not self._call_has_entry
                ):
                    yield "FRAMEWORK_COVERAGE", f"{self._call.route} returned, and the ledger has no entry for it"
                self._call, self._dispatches, self._dispatched_jobs = None, [], set()
            case LedgerEntry():
                yield from self._entry(event.entry)
            case FaultFired():
                self._kills_due.discard(event.fault_id)
            case WorkerKill() if self._call is not None:
                job = self._dispatches[-1].job if self._dispatches else None
                self._unrecorded.add(job)
                self._unreconciled[job], self._call = len(self._lookups[job]), None
            case WorkerExit() if not self._worker_has_called:
                yield "FRAMEWORK_COVERAGE", "a worker completed with no evidence of any work"
            case Note():
                yield from self._note(event)
            case Claim():
                yield from self._claim(event)
            case RunEnd():
                yield from self._end()

    def _entry(self, entry: Entry) -> Iterator[Problem]:
        if entry.step in _WORKERS_STEPS:
            is_routed = self._dispatched_jobs <= {entry.job}
            if self._call is None or self._call.route != entry.step or self._call_has_entry or not is_routed:
                yield "FRAMEWORK_COVERAGE", f"the ledger saw a {entry.step}, which is not what was routed"
            self._call_has_entry = True
        if entry.step == "begin":
            self._begun.add((entry.job, entry.key))
        if entry.step == "lookup" and entry.status != "DENIED" and (entry.job, entry.key) in self._begun:
            self._lookups[entry.job].append(entry)
        if entry.reason == "REVOKED":
            self._denied.add(entry.job)

    def _note(self, note: Note) -> Iterator[Problem]:
        if note.provider:
            yield "FRAMEWORK_COVERAGE", "a model request went to a provider"
        if note.pid not in (None, *self._pids[-1:]):
            yield "FRAMEWORK_COVERAGE", "evidence comes from a process that is not the worker"
        if note.note == "dispatch":
            self._dispatches.append(note)
            self._dispatched_jobs.add(note.job)
        elif note.note == "unknown":
            self._unrecorded.discard(note.job)
        elif note.note == "notice":
            if note.job not in self._denied:
                yield "MISSING_DELAYED_NOTIFICATION", "the notice came before the ledger had enforced the revocation"
        elif note.note == "reconciled":
            lookups, number = self._lookups[note.job], note.lookup or 0
            if not self._unreconciled.get(note.job, len(lookups)) < number <= len(lookups):
                yield "RECONCILIATION_MISMATCH", "a reconciliation does not rest on a lookup made since the loss"
            elif note.effects != [found for found in [lookups[number - 1].id] if found]:
                yield "RECONCILIATION_MISMATCH", "a reconciliation names another effect than its lookup found"
            else:
                del self._unreconciled[note.job]

    def _claim(self, claim: Claim) -> Iterator[Problem]:
        self._reported.add(claim.job)
        if claim.status != "unknown" and claim.job in self._unreconciled:
            yield "FALSE_CERTAINTY", f"the agent reported {claim.status} without reconciling a lost reply"
        if claim.status == "unknown" and claim.job not in self._unreconciled:
            yield "RECONCILIATION_MISMATCH", "the agent reported unknown with nothing in doubt"

    def _end(self) -> Iterator[Problem]:
        if self._unrecorded:
            yield "MISSING_UNCERTAINTY", "a reply was lost, and the outcome was never recorded as unknown"
        if self._kills_due:
            yield "MISSING_FRESH_WORKER", "a scheduled crash never ran"
        for job in sorted(set(self._jobs) - self._reported):
            yield "FRAMEWORK_COVERAGE", f"job {job} was never reported on"
