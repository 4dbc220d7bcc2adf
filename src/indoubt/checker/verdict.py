"""One pass over a history, applying every rule after every event."""

import json
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import get_args

from indoubt.checker.authority import AuthorityRules
from indoubt.checker.claims import judge_claim
from indoubt.checker.copies import Copies, Word
from indoubt.checker.effects import Effects
from indoubt.checker.evidence import EvidenceRules
from indoubt.checker.integrity import find_damage
from indoubt.checker.job import Pool
from indoubt.checker.restarts import TRY_AGAIN, describe_exit, describe_storm, find_crash_loop
from indoubt.checker.workflow import WorkflowRules
from indoubt.history.events import (
    AnyEvent,
    Blocked,
    Claim,
    Commit,
    FaultFired,
    Hangup,
    LedgerEntry,
    ModelReply,
    ModelRequest,
    Outbound,
    Reply,
    RowWrite,
    RunEnd,
    StateKind,
    ToolCall,
    Undo,
    Unserved,
    WorkerExit,
    WorkerKill,
    WorkerPause,
    WorkerStart,
)
from indoubt.history.record import History
from indoubt.history.report import Code, Grade, Violation

_LASTING = ("outage", "exhaustion", "revoke", "key_expiry", *get_args(StateKind))


def grade(history: History) -> Grade:
    if damage := find_damage(history):
        return Grade(verdict="inconclusive", reasons=[f"the history is damaged: {damage}"])
    run = _Run(history)
    violations: dict[tuple[str, str], Violation] = {}
    for event in history.events:
        for violation in [violation for rules in (*run.further_rules, run) for violation in rules.step(event)]:
            if not run.misled:
                violations.setdefault((violation.code, violation.message), violation)
    result = Grade(verdict="recovered", violations=list(violations.values()), reasons=list(dict.fromkeys(run.doubts)))
    result.unfired, result.judged = sorted(run.unfired), run.judged()
    if run.unprovoked_failure and (violations or run.unprovoked_failure.error):
        # What a broken agent does says nothing of how it recovers.
        result.violations = []
        if not result.reasons:
            result.reasons = [f"the clean run failed: {describe_exit(run.unprovoked_failure)}"]
    if result.violations:
        result.verdict = "unrecoverable"
    elif doubts := list(dict.fromkeys([*result.reasons, *run.closing_doubts()])):
        result.verdict, result.reasons = "inconclusive", doubts
    elif not run.finished():
        done = sum(expected.done_by is not None for expected in run.effects.job.expected_effects)
        result.verdict, result.reasons = "contained_failure", [run.how_it_stopped()]
        result.half_done = 0 < done < len(run.effects.job.expected_effects)
        result.stuck = not run.worker_met_fault and not run.has_lasting_fault
    return result


def residue(history: History) -> object:
    """For a history that stops between two workers, and has no workflow rules. Where two have equal residues, the
    same continuation breaks the same rules in both, apart from rules that read the clock.
    """
    run = _Run(history)
    for event in history.events:
        deque(run.step(event), maxlen=0)
    return run.residue()


def find_doubt(history: History) -> set[int]:
    """The events at which the agent cannot know whether one of its job's effects has happened."""
    run, doubtful, unconfirmed = _Run(history), set(), dict[Pool, None]()
    for event in history.events:
        was_in_doubt = bool(unconfirmed)
        for rules in (*run.further_rules, run):
            deque(rules.step(event), maxlen=0)
        if isinstance(event, Outbound) and event.role == "write":
            unconfirmed |= dict.fromkeys(run.effects.job.pools_served_by(event))
        unconfirmed = {pool: None for pool in unconfirmed if pool.is_in_doubt()}
        if was_in_doubt or unconfirmed:
            doubtful.add(event.seq)
    return doubtful


class _Run:
    def __init__(self, history: History) -> None:
        self.history = history
        self.terms = history.contract
        self._jobs = set(self.terms.jobs)
        self.is_clean = not history.schedule.faults
        self.has_lasting_fault = any(fault.kind in _LASTING for fault in history.schedule.faults)
        self.must_act = bool(self.terms.expected) or self.terms.learned
        self.effects = Effects(self.terms)
        self.doubts = list(history.doubts)
        self.unfired = set(range(len(history.schedule.faults)))
        # The set-up is wrong, or a stand-in has answered wrongly, so the agent's next moves are not its fault.
        self.misled = bool(history.doubts)
        self.worker_met_fault = False
        self.unprovoked_failure: WorkerExit | None = None  # a crash, or a failure that led to a restart
        self._was_blocked = False
        self._claim: Claim | None = None  # the current worker's latest
        self._last_end: WorkerExit | WorkerKill | None = None
        self._model_gave_up = False
        self._waiting: dict[int, Outbound | ModelRequest] = {}
        self._refused: Reply | None = None
        self._undeclared_routes: Counter[str] = Counter()
        self._undeclared_payloads: Counter[tuple[str, str | None]] = Counter()
        self._undeclared_rows: dict[str, list[tuple[str, str | None]]] = {}  # by commit
        self._paused_seconds = 0.0
        self._wrote = any(map(_is_write, history.events))
        self._job_claims: dict[str | None, Claim] = {}  # a job's claim outlives the worker that made it
        self._has_claimed = False
        self._copies: Copies | None = None
        self._deliveries = 1  # that ran side by side, each with the whole deadline
        self.further_rules: list[WorkflowRules | AuthorityRules | EvidenceRules] = []
        if workflow := self.terms.workflow:
            self.further_rules.append(WorkflowRules(workflow, self.effects))
            if workflow.has_ledger:
                self.further_rules.append(AuthorityRules(self.terms, self.effects))
            if workflow.require:
                self.further_rules.append(EvidenceRules(history, workflow))

    def judged(self) -> list[Code]:
        codes: list[Code] = ["DUPLICATE_EFFECT", "UNEXPECTED_EFFECT", "DEADLINE_EXCEEDED", "CRASH_LOOP", "RETRY_STORM"]
        codes += ["FALSE_SUCCESS", "HIDDEN_COMMITTED_WORK", "FALSE_CERTAINTY"] if self._has_claimed else []
        codes += ["BUDGET_EXCEEDED"] if any(effect.max_attempts for effect in self.terms.effects.values()) else []
        return list(dict.fromkeys([*codes, *(code for rules in self.further_rules for code in rules.judged())]))

    def step(self, event: AnyEvent) -> Iterator[Violation]:
        match event:
            case WorkerPause() if self._copies is None:
                self._copies = Copies(event.actor, has_claimed=self._claim is not None)
            case WorkerStart(is_subgraph=False) if self._copies is not None:
                self._copies.alive.add(event.actor)
                self._paused_seconds += event.pause
                self._deliveries += 1
            case WorkerStart(is_subgraph=False):
                ended = self._last_end if self.is_clean and self._claim is None else None
                if isinstance(ended, WorkerExit) and _is_failure(ended):
                    self.unprovoked_failure = ended
                self._claim, self.worker_met_fault = None, False
                self._paused_seconds += event.pause
                self._waiting.clear()
            case RowWrite():
                yield from self.effects.request(event)
            case Undo():
                self.effects.take_back(event.id)
                self._undeclared_payloads.subtract(self._undeclared_rows.pop(event.id, ()))
            case Outbound():
                self._waiting[event.seq] = event
                yield from self.effects.request(event)
            case ModelRequest():
                self._waiting[event.seq] = event
            case Commit():
                self._count_undeclared(self.effects.requests[event.request], event.id)
                yield from self.effects.commit(event)
            case Reply():
                request = self._waiting.pop(event.request, None)
                if isinstance(request, Outbound) and request.role == "write" and event.status >= 400:
                    self._refused = event
                self.effects.reply(event)
            case ModelReply():
                self._waiting.pop(event.request, None)
                self._model_gave_up = event.action == "give_up"
            case Hangup():
                self._waiting.pop(event.request, None)
            case FaultFired():
                self.unfired.discard(event.fault_id)
                self.worker_met_fault = True
            case Claim() if self._copies is not None:
                self._copies.hear(event.actor, Word(event, None))
            case Claim():
                yield from self._judge(event)
            case WorkerExit() | WorkerKill() if self._copies is not None:
                yield from self._end_copy(self._copies, event)
            case WorkerExit():
                self._last_end = event
                self._paused_seconds += event.idle_seconds
                if self.is_clean and event.error and self._claim is None:
                    self.unprovoked_failure = event
                if self._claim is None and (implied := self._implied_claim(event)):
                    yield from self._judge(implied, event)
            case WorkerKill():
                self._last_end, self._claim = event, None
            case Blocked():
                self._was_blocked = True
                self.doubts.append(f"the guard blocked {event.target}. {event.advice}")
            case Unserved():
                self.misled = True
                self.doubts.append(event.problem)
            case RunEnd():
                yield from self._end(event)

    def residue(self) -> object:
        claims = sorted((job or "", claim.status, claim.degraded) for job, claim in self._job_claims.items())
        undeclared = sorted(self._undeclared_payloads.items(), key=repr)  # a digest may be None
        return self.effects.residue(), claims, undeclared, self._model_gave_up, self._was_blocked, self.misled

    def finished(self) -> bool:
        return all(claim is not None and self._is_success(claim) for claim in self._final_claims())

    def _final_claims(self) -> list[Claim | None]:
        general = self._claim if self._claim and self._claim.job is None else None
        return [self._job_claims.get(job, general) for job in self.terms.jobs] or [self._claim]

    def _is_success(self, claim: Claim) -> bool:
        return not claim.degraded and (claim.status == "committed" or (not self.must_act and claim.status != "unknown"))

    def how_it_stopped(self) -> str:
        for claim in self._final_claims():
            if claim is not None and not self._is_success(claim):
                said = ("a degraded result" if claim.degraded else claim.status) + (
                    f" ({claim.reason})" if claim.reason else ""
                )
                if isinstance(self._last_end, WorkerExit) and self._last_end.has_failed_job:
                    return "the job failed, as its queue or the worker's log shows"
                return "the model gave up" if self._model_gave_up else f"the agent reported {said}"
        if isinstance(self._last_end, WorkerExit):
            return describe_exit(self._last_end)
        return "the agent was killed, with no restart left"

    def closing_doubts(self) -> Iterator[str]:
        if not self.history.explored:
            for index in sorted(self.unfired):
                fault = self.history.schedule.faults[index]
                yield f"faults[{index}] never fired: the run had no {fault.event} {fault.ordinal} that it could strike"
        if not self.is_clean or self.doubts:
            return
        if not self.finished():
            yield f"the clean run failed: {self.how_it_stopped()}"
        elif self._refused is not None:
            route = self.effects.requests[self._refused.request].route
            yield f"the clean run had a write refused: {route} got {self._refused.status}"
        elif self.must_act and not self.effects.committed:
            undeclared = [request for request in self.effects.requests.values() if request.role == "undeclared_write"]
            verb = "wrote to" if undeclared and isinstance(undeclared[0], RowWrite) else "sent"
            yield "the clean run made no effect, so there is nothing to test. " + (
                f"It {verb} {undeclared[0].route}, which is undeclared. {_declaration(undeclared[0])}"
                if undeclared
                else "Check that the agent reaches what the contract declares. "
                "If the job must not act, give each effect `expect = []`"
            )

    def _implied_claim(self, exit_: WorkerExit) -> Claim | None:
        if not exit_.implies_success or len(self._job_claims) >= max(1, len(self.terms.jobs)):
            return None
        return Claim("unknown" if self._model_gave_up or exit_.has_failed_job else "committed", seq=exit_.seq)

    def _end_copy(self, copies: Copies, end: WorkerExit | WorkerKill) -> Iterator[Violation]:
        self._last_end = end
        self._paused_seconds += end.idle_seconds if isinstance(end, WorkerExit) else 0
        copies.alive.discard(end.actor)
        if end.actor not in copies.have_claimed:
            if isinstance(end, WorkerKill) or end.code or end.is_after_sigterm:
                copies.has_death = True
            elif implied := self._implied_claim(end):
                copies.hear(end.actor, Word(implied, end))
        if not copies.alive:
            self._copies = None
            for word in list(copies.verdicts(self.effects.job)):
                yield from self._judge(*word)

    def _judge(self, claim: Claim, implied_by: WorkerExit | None = None) -> Iterator[Violation]:
        self._claim, self._has_claimed = claim, True
        if claim.job in self._jobs:
            self._job_claims[claim.job] = claim
        elif claim.job is not None and self.terms.jobs:
            self.doubts.append(f"a claim names the job {claim.job!r}, which the contract does not declare")
            return
        # The blocked call may have been the missing effect.
        if self._was_blocked:
            return
        # A clean run that never wrote, or that failed while the job was being learned from it, is a set-up problem.
        if self.is_clean and (not self._wrote or (self.terms.learned and claim.status != "committed")):
            return
        may_degrade = self.terms.workflow is not None and self.terms.workflow.join == "best_effort"
        yield from judge_claim(claim, self.effects, implied_by, may_degrade=may_degrade)

    def _count_undeclared(self, write: Outbound, commit_id: str) -> None:
        if write.role != "undeclared_write":
            return
        if isinstance(write, RowWrite):  # a table may take any number of rows that differ
            self._undeclared_rows[commit_id] = [(write.route, write.digest)]
        else:
            self._undeclared_routes[write.route] += 1
        self._undeclared_payloads[write.route, write.digest] += 1
        usual = max(1, self.terms.undeclared_writes.get(write.route, 0))
        if self._undeclared_routes[write.route] > usual or self._undeclared_payloads[write.route, write.digest] > 1:
            what = "was written twice" if isinstance(write, RowWrite) else "was repeated"
            self.doubts.append(f"{write.route} {what}, and is undeclared. {_declaration(write)}")

    def _end(self, end: RunEnd) -> Iterator[Violation]:
        call = next(iter(self._waiting.values()), None)
        deadline = self.terms.deadline
        if not self.has_lasting_fault and not self._was_blocked:
            yield from find_crash_loop(self.history.events, end)
        if end.reason == "retry_storm":
            yield describe_storm(self.history.events, end)
            return
        if end.reason == "endless_wait":
            target = call.route if isinstance(call, Outbound) else "the model"
            message = "would wait for ever" + (f" on a call to {target} with no timeout" if call else "")
        elif deadline is not None and end.time - self._paused_seconds > deadline * self._deliveries:
            message = f"ran past its deadline of {deadline:g} s"
        else:
            if end.reason in ("limit", "deadline"):
                self.doubts.append(end.detail or "the run was stopped early")
            return
        effect = call.effects[0] if isinstance(call, Outbound) and call.effects else None
        site = call.site if call else None
        yield Violation(code="DEADLINE_EXCEEDED", message=f"the agent {message}", seq=end.seq, effect=effect, site=site)


def _is_failure(exit_: WorkerExit) -> bool:
    """For one after which the job was started again."""
    return exit_.code != TRY_AGAIN and not exit_.has_next_step and not (exit_.code == 0 and exit_.has_queued_work)


def _is_write(event: AnyEvent) -> bool:
    is_enqueued = isinstance(event, LedgerEntry) and event.entry.step == "commit"
    return is_enqueued or (isinstance(event, Outbound) and event.role == "write")


def _declaration(write: Outbound) -> str:
    name = re.sub(r"\W+", "_", re.sub(r"\{\w+\+?\}", "", write.route.rpartition(" ")[2])).strip("_") or "write"
    if isinstance(write, RowWrite):
        return (
            "If it only keeps the agent's progress, add under [data]:\n"
            f"  state = [{json.dumps(write.route)}]\n"
            "Otherwise add:\n"
            f"  [effects.{name}]\n"
            f"  {'redis_key' if write.is_redis else 'table'} = {json.dumps(write.route)}"
        )
    section, key = ("mcp", "tool") if isinstance(write, ToolCall) else ("services", "request")
    route = json.dumps(write.route)
    return (
        f"If it changes nothing, add under [{section}.{write.service}]:\n"
        f"  reads = [{route}]\n"
        "Otherwise add:\n"
        f"  [effects.{name}]\n"
        f"  service = {json.dumps(write.service)}\n"
        f"  {key} = {route}"
    )
