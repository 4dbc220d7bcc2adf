"""From a job's record to its state. No I/O happens here. The rules are in order, and the first that applies wins."""

import math
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from indoubt.common.durations import format_duration
from indoubt.common.times import format_time
from indoubt.watch.plans import DEFAULT_PERIOD_SECONDS, DEFAULT_PERIODS_GRACE_SECONDS
from indoubt.watch.receipt_store import JobRecord
from indoubt.watch.receipts import Content, Evidence
from indoubt.watch.summary import MAX_FAILURES, Miss, period_of
from indoubt.watch.timetable import Timetable
from indoubt.watch.zones import suspect_zones

SKEW_TOLERANCE_SECONDS = 120.0
MAX_FAILURE_AGE_SECONDS = 35 * 86400  # where no audit can note that it has told of one

State = Literal[
    "TAMPERED",
    "NO_RECEIPT",
    "CLOCK_SKEW",
    "UNKNOWN_EXPECTATION",
    "UNKNOWN_GENERATION",
    "STALE",
    "FAILED",
    "UNMET_PROMISE",
    "EXPIRED",
    "DUE_UNOBSERVED_AFTER_GRACE",
    "OK",
    "NOT_DUE",
]
Standing = Literal["observed", "current", "superseded", "unknown"]
HEALTHY = ("OK", "NOT_DUE")


class Judgement(Struct, kw_only=True, gc=False):
    job: str
    state: State
    detail: str
    next_due: float | None
    late: float
    slack: float | None
    missed_dues: int
    last_receipt: float | None
    verdict: str | None
    generation: str | None
    safe_since: float | None
    clock: str | None
    running_since: float | None
    seal: Literal["unsealed", "sealed", "signed"]
    standing: Standing
    notes: list[str]
    untold_failure: float | None = None  # the newest that no audit or alert has told of


class _Case:
    def __init__(self, job_record: JobRecord, now: float, evidence_state: Callable[[Evidence], str] | None) -> None:
        self.job_record, self.now, self.evidence_state = job_record, now, evidence_state
        self.expectation = job_record.expectation
        self.summary, self.last = job_record.summary, job_record.summary.last
        self.timetable = Timetable(job_record.plan.versions)
        self.terms = self.timetable.terms_at(now)
        self.acknowledged = max((each.through for each in job_record.plan.acknowledgements), default=-1.0)
        # A job whose last run hung has still failed, whoever knows of it.
        runs = [
            run
            for run in self.summary.open_runs
            if run.started > self.acknowledged or run.started >= self.summary.moment
        ]
        self.running = [run for run in runs if now <= run.started + self.terms.max_runtime]
        self.hung = [run for run in runs if now > run.started + self.terms.max_runtime]
        self.scheduled_due = self.summary.due or (None if self.last else self.timetable.first_due)
        self.misses = self.summary.misses
        if self.scheduled_due is not None and self.scheduled_due < (pause := self.timetable.last_pause(now)):
            # A pause ends a silence, which is then an earlier miss.
            count, last = self.timetable.count(self.scheduled_due, pause)
            self.misses += (Miss(self.scheduled_due, last, count),)
            self.scheduled_due = self.timetable.after(pause)
        if self.scheduled_due == math.inf:
            self.scheduled_due = None
        self.has_default_period = self._lacks_any_due()
        self.next_due = self._find_next_due()
        told = max(self.acknowledged, job_record.plan.reported, now - MAX_FAILURE_AGE_SECONDS)
        self.untold_failures = sorted(moment for moment in self.summary.failures or () if told < moment)
        self.is_overdue = self.next_due is not None and now > self.next_due + self._grace(self.next_due)
        # A worker's generation is the one that it started with.
        started_as = self.summary.run and self.summary.run.generation
        self.generation = started_as or (self.last.generation if self.last else None)

    def _lacks_any_due(self) -> bool:
        """Then nothing would ever make its silence a fact."""
        terms, last = self.terms, self.last
        if last is None or terms.paused or terms.on_demand or terms.has_dues or self.scheduled_due is not None:
            return False
        return not (last.period or last.next_due or self.summary.period or last.valid_for or terms.valid_for)

    def _find_next_due(self) -> float | None:
        if self.terms.paused:
            return None
        if self.has_default_period:
            return self.summary.moment + DEFAULT_PERIOD_SECONDS
        if self.scheduled_due is not None or self.terms.has_dues or self.last is None:
            return self.scheduled_due
        period = self.last.period or self.summary.period
        return self.last.next_due or (period and self.last.at + period)

    def _grace(self, due: float) -> float:
        if self.has_default_period:
            return self.terms.grace or DEFAULT_PERIODS_GRACE_SECONDS
        return self.timetable.terms_at(due).grace if self.scheduled_due else self.terms.grace

    def overdue_count(self) -> int:
        if self.next_due is None or self.last is None:
            return self.timetable.count(self.next_due, self.now)[0] if self.next_due else 0
        if self.scheduled_due is not None:
            return self.timetable.count(self.scheduled_due, self.now)[0]
        period = DEFAULT_PERIOD_SECONDS if self.has_default_period else period_of(self.last) or self.summary.period
        return int((self.now - self.next_due) // period) + 1 if period else 1

    def earlier_misses(self) -> Iterator[Miss]:
        for miss in self.misses:
            if miss.last > self.acknowledged and self.now > miss.first + self.timetable.terms_at(miss.first).grace:
                seen = self.timetable.count(miss.first, self.acknowledged)[0]
                yield Miss(miss.first, miss.last, max(1, miss.count - seen))

    def tampered(self) -> str | None:
        damage = self.job_record.new_damage
        return None if damage is None else str(damage)

    def no_receipt(self) -> str | None:
        if self.last or self.running or self.hung or (self.next_due is not None and not self.is_overdue):
            return None
        if self.terms.on_demand:
            return None
        if self.next_due is not None:
            return f"has never reported; first due {format_time(self.next_due)}"
        return "has never reported" + "; if it is new, give it `since`" * self.terms.has_dues

    def clock_skew(self) -> str | None:
        if (last := self.last) is None:
            newest = max((run.started for run in self.running), default=0)
            ahead = newest - self.now
        else:
            ahead = max(last.at - min(self.now, self.summary.moment), self.summary.moment - self.now)
            ahead = max([ahead, *(run.started - self.now for run in self.running)])
        if ahead > SKEW_TOLERANCE_SECONDS:
            return f"its receipt is {format_duration(ahead)} in the future: its clock is fast, or this one is slow"
        if last is None or last.next_due is None or last.next_due <= self.now:
            return None
        allowed = self.terms.every or last.period or math.inf
        if self.terms.cron is not None and self.next_due is not None:
            following = self.timetable.after(self.next_due)
            allowed = max(self.next_due - self.summary.moment, following - self.next_due)
        if last.next_due - self.now > allowed + SKEW_TOLERANCE_SECONDS:
            slack = format_duration(last.next_due - self.now)
            return f"its receipt claims {slack} of slack, and its schedule allows {format_duration(allowed)}"
        return None

    def unknown_expectation(self) -> str | None:
        return self.expectation.problem if self.expectation else None

    def unknown_generation(self) -> str | None:
        if self.expectation is None or self.last is None or self.generation == self.expectation.generation:
            return None
        reported = "no generation" if self.generation is None else f"generation {self.generation}"
        return f"reports {reported}, and {self.expectation.generation} is expected"

    def stale(self) -> str | None:
        if not self.is_overdue or self.running or self.next_due is None:
            return None
        missed = self.overdue_count()
        late = format_duration(self.now - self.next_due)
        return f"{late} late: was due {format_time(self.next_due)}, {missed:,} due{'s' * (missed != 1)} missed"

    def failed(self) -> str | None:
        if self.hung:
            run, limit = self.hung[0], format_duration(self.terms.max_runtime)
            name = f"run {run.id}" if run.id else "a run"
            return f"{name} started {format_time(run.started)} and has not ended; max_runtime is {limit}"
        if self.last is None:
            return None
        if self.last.verdict == "FAIL":
            code = "" if self.last.exit_code is None else f", exit code {self.last.exit_code}"
            why = "".join(f": {line[:200]}" for line in (self.last.note or "").strip().splitlines()[-1:])
            return f"said FAIL at {format_time(self.last.at)}{code}{why}"
        if self.last.evidence and self.evidence_state:
            state = self.evidence_state(self.last.evidence)
            if state != "committed":
                return f"said {self.last.verdict}, but its evidence {self.last.evidence.key} is {state}"
        return None

    def unmet_promise(self) -> str | None:
        lacking = self.last and self.summary.promised and _lacking(self.summary.promised, self.last.content)
        return f"lacks what the receipt before promised: {', '.join(lacking)}" if lacking else None

    def expired(self) -> str | None:
        if self.last is None or not (limits := [each for each in (self.last.valid_for, self.terms.valid_for) if each]):
            return None
        age = self.now - min(self.last.at, self.summary.moment)
        if age <= min(limits):
            return None
        return f"its result is {format_duration(age)} old, and is valid for {format_duration(min(limits))}"

    def due_unobserved(self) -> str | None:
        if not (misses := list(self.earlier_misses())):
            return None
        count, last = sum(miss.count for miss in misses), format_time(misses[-1].last)
        return f"missed {'its due' if count == 1 else f'{count:,} dues, the last'} at {last}; not acknowledged"

    def failed_earlier(self) -> str | None:
        if not self.untold_failures or self.last is None or self.last.verdict == "FAIL":
            return None
        count, last = len(self.untold_failures), format_time(self.untold_failures[-1])
        times = "" if count == 1 else f"{count}{' or more' if count == MAX_FAILURES else ''} times, the last "
        return f"said FAIL {times}at {last}, and has run well since"

    def healthy(self) -> tuple[State, str]:
        if self.terms.paused:
            return "NOT_DUE", "paused"
        if self.running:
            return "OK", f"running since {format_time(self.running[-1].started)}"
        if self.next_due is None and self.last is None:
            return "NOT_DUE", "on demand, and has not run yet"
        if self.next_due is None:
            return "NOT_DUE", "nothing is due: its receipt is current until another supersedes it"
        if self.last is None:
            return "NOT_DUE", f"first due {format_time(self.next_due)}"
        slack = self.next_due - self.now
        when = f"in {format_duration(slack)}" if slack >= 0 else f"{format_duration(slack)} ago, within its grace"
        return "OK", f"{'no work; ' * (self.last.verdict == 'NO_WORK')}next due {when}"


_RULES: list[tuple[State, Callable[[_Case], str | None]]] = [
    ("TAMPERED", _Case.tampered),
    ("NO_RECEIPT", _Case.no_receipt),
    ("CLOCK_SKEW", _Case.clock_skew),
    ("UNKNOWN_EXPECTATION", _Case.unknown_expectation),
    ("UNKNOWN_GENERATION", _Case.unknown_generation),
    ("STALE", _Case.stale),
    ("FAILED", _Case.failed),
    ("UNMET_PROMISE", _Case.unmet_promise),
    ("EXPIRED", _Case.expired),
    ("FAILED", _Case.failed_earlier),
    ("DUE_UNOBSERVED_AFTER_GRACE", _Case.due_unobserved),
]
_RULES_WHEN_PAUSED = [_RULES[0], _RULES[-1]]
_DEFAULT_PERIOD = "it has no schedule, so it is taken to be daily; give it `every`, `cron` or `on_demand = true`"
_STANDINGS: dict[State, Standing] = {
    **dict.fromkeys(("TAMPERED", "NO_RECEIPT", "CLOCK_SKEW", "UNKNOWN_EXPECTATION"), "unknown"),
    **dict.fromkeys(("OK", "NOT_DUE", "DUE_UNOBSERVED_AFTER_GRACE"), "current"),
}


def judge(
    job: str, job_record: JobRecord, now: float, evidence_state: Callable[[Evidence], str] | None = None
) -> Judgement:
    case = _Case(job_record, now, evidence_state)
    last, summary = case.last, case.summary
    rules = _RULES_WHEN_PAUSED if case.terms.paused else _RULES
    applying = [(state, detail) for state, rule in rules if (detail := rule(case))]
    state, detail = applying[0] if applying else case.healthy()
    notes = [f"also {other}: {words}" for other, words in applying[1:]]
    if applying and (suspicion := suspect_zones(summary, case.terms, now)):
        notes.append(suspicion)
    if case.has_default_period:
        notes.append(_DEFAULT_PERIOD)
    if last is not None and last.safe_since is not None:
        notes.append(f"looked only as far as {format_time(last.safe_since)}")
    is_late = case.is_overdue and not case.running
    return Judgement(
        job=job,
        state=state,
        detail=detail,
        next_due=case.next_due,
        late=max(0.0, now - (case.next_due or now)),
        slack=None if case.next_due is None else case.next_due - now,
        missed_dues=case.overdue_count() if is_late else sum(miss.count for miss in case.earlier_misses()),
        last_receipt=last.at if last else None,
        verdict=last.verdict if last else None,
        generation=case.generation,
        safe_since=last.safe_since if last else None,
        clock=last.clock if last else None,
        running_since=min((run.started for run in case.hung + case.running), default=None),
        seal="signed" if summary.is_sealed and job_record.is_signed else "sealed" if summary.is_sealed else "unsealed",
        standing=_STANDINGS.get(state, "observed") if last else "unknown",
        notes=notes,
        untold_failure=max(case.untold_failures, default=None),
    )


def _lacking(promised: Content, content: Content | None) -> list[str]:
    """A promise is a name, a list of names, or names with their values."""
    held = [content] if isinstance(content, str) else content or []
    if not isinstance(promised, dict):
        return [name for name in ([promised] if isinstance(promised, str) else promised) if name not in held]
    values = held if isinstance(held, dict) else {}
    return [f"{name} = {value}" for name, value in promised.items() if name not in values or values[name] != value]
