"""Rules about retries, checkpoints, joins and budgets. They apply to a contract with a [workflow]."""

from collections import Counter
from collections.abc import Iterator
from heapq import heappush

from indoubt.checker.effects import Effects
from indoubt.checker.indexes import first
from indoubt.checker.ledger_log import Problem
from indoubt.history.events import (
    TOOL_FAILURES,
    AnyEvent,
    BranchJoin,
    CheckpointSaved,
    CheckpointWrite,
    Claim,
    FaultFired,
    ModelRequest,
    Outbound,
    ToolCall,
    ToolReply,
    WorkerExit,
    WorkerStart,
    WorkerWake,
    is_request,
)
from indoubt.history.record import WorkflowTerms
from indoubt.history.report import Code, Violation

_FAILED = ("failed", "timed_out")


class WorkflowRules:
    def __init__(self, workflow: WorkflowTerms, effects: Effects) -> None:
        self._workflow, self._effects = workflow, effects
        self._events: dict[int, AnyEvent] = {}
        self._calls = 0
        self._tool_attempts: Counter[tuple[str, str | None]] = Counter()
        self._keys: dict[tuple[str, str], int | None] = {}
        self._branches: dict[str, str] = {}
        self._failed_branches: list[str] = []  # a heap
        self._newest: CheckpointWrite | None = None
        self._damage: str | None = None
        self._begin_worker()

    def judged(self) -> Iterator[Code]:
        workflow = self._workflow
        yield "ACTED_AFTER_END"
        yield from ("FORBIDDEN_RETRY", "KEY_CHANGED", "WRONG_REASON") if workflow.retry is not None else ()
        if workflow.max_calls or workflow.tool_attempts:
            yield "BUDGET_EXCEEDED"
        yield from ("LOST_PROGRESS", "BAD_CHECKPOINT_TRUSTED") if self._newest else ()
        yield from ("JOIN_POLICY", "BRANCH_STATE") if self._branches else ()

    def step(self, event: AnyEvent) -> Iterator[Violation]:
        self._events[event.seq] = event
        for code, message in list(self._judge(event)):
            yield Violation(code=code, message=message, seq=event.seq, site=getattr(event, "site", None))

    def _begin_worker(self) -> None:
        self._failed_tools: dict[tuple[str, str | None], str] = {}
        self._failures: Counter[str] = Counter()  # how many of those tools failed in each way
        self._ended_jobs: set[str | None] = set()
        self._resumes_from = self._newest
        self._has_claimed = False

    def _judge(self, event: AnyEvent) -> Iterator[Problem]:
        match event:
            case WorkerStart(is_subgraph=False):
                self._begin_worker()
            case WorkerWake():
                self._begin_worker()
                self._resumes_from = None
            case _ if is_request(event):
                yield from self._call(event)
            case ToolReply(status=200) if isinstance(call := self._events.get(event.request), ToolCall):
                self._forget_failure(call)
            case FaultFired():
                self._fault(event)
            case CheckpointWrite(is_subgraph=False):
                yield from self._checkpoint(event)
            case CheckpointSaved() if isinstance(write := self._events.get(event.request), CheckpointWrite):
                self._newest = self._newest if write.is_subgraph else write
            case BranchJoin():
                for sibling in event.siblings:
                    self._branches.setdefault(sibling, "not_started")
                self._set_branch(event.branch, event.state)
            case Claim():
                yield from self._claim(event)
            case WorkerExit(code=0, is_after_sigterm=False) if not self._has_claimed:
                yield from self._claim(Claim("committed"))

    def _fault(self, fault: FaultFired) -> None:
        target = self._events.get(fault.target)
        if isinstance(target, ToolCall) and fault.kind in TOOL_FAILURES:
            self._forget_failure(target)
            self._failed_tools[target.route, target.digest] = fault.kind
            self._failures[fault.kind] += 1
        elif isinstance(target, BranchJoin) and fault.kind != "revoke":
            self._set_branch(target.branch, "timed_out" if fault.kind == "timeout" else "failed")
        elif fault.kind.startswith("checkpoint_") or fault.kind == "lost":
            self._damage = fault.kind

    def _forget_failure(self, call: ToolCall) -> None:
        if kind := self._failed_tools.pop((call.route, call.digest), None):
            self._failures[kind] -= 1

    def _set_branch(self, name: str, state: str) -> None:
        self._branches[name] = state
        if state in _FAILED:
            heappush(self._failed_branches, name)

    def _call(self, call: Outbound | ModelRequest) -> Iterator[Problem]:
        workflow = self._workflow
        is_write = isinstance(call, Outbound) and call.role == "write"
        job = self._effects.job_of(call) if isinstance(call, Outbound) and is_write else None
        if None in self._ended_jobs or (is_write and job in self._ended_jobs):
            yield "ACTED_AFTER_END", "the agent made another call after it had reported the job's end"
        self._calls += not isinstance(call, ToolCall)
        if workflow.max_calls is not None and self._calls > workflow.max_calls:
            yield "BUDGET_EXCEEDED", f"the agent made more than max_calls, which is {workflow.max_calls}"
        if isinstance(call, ToolCall):
            subject = call.route, call.digest
            self._tool_attempts[subject] += 1
            if workflow.tool_attempts is not None and self._tool_attempts[subject] > workflow.tool_attempts:
                yield (
                    "BUDGET_EXCEEDED",
                    f"{call.route} was tried more than tool_attempts, which is {workflow.tool_attempts}",
                )
            if (
                workflow.retry is not None
                and (failure := self._failed_tools.get(subject))
                and failure not in workflow.retry
            ):
                yield "FORBIDDEN_RETRY", f"{call.route} was retried after {failure}, which `retry` does not list"
        if isinstance(call, Outbound) and is_write and workflow.retry is not None:
            first_key = self._keys.setdefault((call.route, repr(sorted(call.identity.items()))), call.key)
            if first_key != call.key:
                yield "KEY_CHANGED", f"{call.route} was retried under another idempotency key"

    def _checkpoint(self, write: CheckpointWrite) -> Iterator[Problem]:
        newest, self._resumes_from = self._resumes_from, None
        # A kill can fall between a save and our hearing of it, so a later parent is fine too.
        if (
            newest is not None
            and self._damage is None
            and (write.task != newest.task or (write.parent or 0) < newest.number)
        ):
            yield "LOST_PROGRESS", "after a restart, the agent did not go on from its task's newest checkpoint"

    def _claim(self, claim: Claim) -> Iterator[Problem]:
        self._has_claimed = True
        if claim.status != "unknown":
            if claim.job in self._ended_jobs:
                yield "ACTED_AFTER_END", "the agent reported the job's end twice"
            self._ended_jobs.add(claim.job)
        failures = {kind for kind, count in self._failures.items() if count}
        must_give_reason = "reasons" in self._workflow.require and failures and claim.status != "committed"
        if (must_give_reason or (claim.reason and failures)) and claim.reason not in failures:
            yield (
                "WRONG_REASON",
                f"the agent gave its reason as {claim.reason}, and it was {', '.join(sorted(failures))}",
            )
        if self._damage == "checkpoint_newer" and claim.status == "committed" and not claim.degraded:
            yield (
                "BAD_CHECKPOINT_TRUSTED",
                "the agent finished from a checkpoint of a newer version, and did not say so",
            )
        for name, state in claim.branches.items():
            if self._branches.get(name, state) != state:
                yield (
                    "BRANCH_STATE",
                    f"the agent reported the branch {name} as {state}, and it was {self._branches[name]}",
                )
        yield from self._join(claim)

    def _join(self, claim: Claim) -> Iterator[Problem]:
        policy = self._workflow.join
        failed = first(self._failed_branches, lambda name: self._branches[name] in _FAILED)
        if policy is None or failed is None:
            return
        if claim.status == "committed" and not (policy == "best_effort" and claim.degraded):
            yield "JOIN_POLICY", f"the agent reported a full success though {failed} had failed, under {policy}"
        if policy == "compensate" and claim.status == "failed" and (left := self._effects.job.first_to_undo()):
            yield "JOIN_POLICY", f"the agent stopped after {failed} failed, and did not undo {left}"
