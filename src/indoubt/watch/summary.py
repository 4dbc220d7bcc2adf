"""All that the rules need from a job's history, in a size that does not grow with it. No I/O happens here.

Invariants:
- A run closes at most one due, when it starts; or when it ends, if its start was not reported.
- A due that passes its grace unclosed is a miss, whatever comes later, unless it came during a run that
  reported its start and ended within its max_runtime.
- A summary is changed in place, so one that a transaction shares must be copied first.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from msgspec import UNSET, Struct, UnsetType

from indoubt.watch.cron import due_after
from indoubt.watch.receipts import Content, Receipt
from indoubt.watch.timetable import Timetable

MAX_OPEN_RUNS = 100
MAX_MISSES = 20
MAX_FAILURES = 10
ARRIVALS_KEPT = 3


class OpenRun(Struct, frozen=True, omit_defaults=True, gc=False):
    started: float
    id: str | None = None
    generation: str | None = None


class Miss(Struct, frozen=True, array_like=True, gc=False):
    first: float
    last: float
    count: int


@dataclass(slots=True)  # Python sets a slot five times faster than a Struct's field
class JobSummary:
    last: Receipt | None = None  # the newest that ended a run
    moment: float = 0.0  # when it came
    run: OpenRun | None = None  # its start, if that was reported
    promised: Content | None = None  # by the one before it
    period: float | None = None  # the last that any receipt gave: one run by hand must not end the watch
    open_runs: tuple[OpenRun, ...] = ()
    due: float | None = None  # the schedule's next
    misses: tuple[Miss, ...] = ()
    arrivals: tuple[float, ...] = ()  # of the runs since the last that was on time
    is_sealed: bool = False
    is_disordered: bool = False
    # When the newest runs that said FAIL ended. Unset is left out of a head's hash, which so stays what it was.
    failures: tuple[float, ...] | UnsetType = UNSET

    def copy(self) -> JobSummary:
        return JobSummary(*_fields_of(self))


_fields_of = attrgetter(*JobSummary.__match_args__)


JobSummaries = defaultdict[str, JobSummary]


def follow(
    receipts: Iterable[Receipt],
    summaries: JobSummaries,
    timetables: Mapping[str, Timetable],
    horizon: float = math.inf,
    witness: Callable[[Receipt], None] | None = None,
) -> None:
    """A receipt past `horizon` is from the future. `witness` sees each job's receipts from its first sealed one on.

    One flat loop, because a call for each receipt would cost as much as decoding it.
    """
    timetable = None
    for receipt in receipts:
        summary, moment = summaries[receipt.job], receipt.at
        if receipt.seal is not None or summary.is_sealed:
            if witness is not None:
                witness(receipt)
            summary.is_sealed, moment = True, receipt.seal.received if receipt.seal else moment
        if timetables:
            timetable = timetables.get(receipt.job) if moment <= horizon else None
        if receipt.verdict in {"STARTED", "LOG", "FAIL"}:
            if receipt.verdict == "STARTED" and _start(summary, receipt, moment) and timetable is not None:
                _close_due(summary, timetable, moment)
            if receipt.verdict != "FAIL":
                continue
            summary.failures = (*(summary.failures or ())[1 - MAX_FAILURES :], moment)
        run = _end(summary, receipt) if summary.open_runs else None
        if (last := summary.last) is not None:
            if receipt.period is None and receipt.next_due is None:
                summary.period = period_of(last) or summary.period
            if moment < summary.moment and summary.moment <= horizon and receipt.seal is None:
                summary.is_disordered = True
                # Only a fact with no period is fresh by its position.
                if summary.period or receipt.period or receipt.next_due or receipt.job in timetables:
                    continue
            summary.promised = last.next_expects
        summary.last, summary.moment, summary.run = receipt, moment, run
        if timetable is not None:
            # A start of long ago may be of another run, which died.
            if run is None or moment > run.started + timetable.latest.max_runtime:
                _close_due(summary, timetable, moment)
            else:
                _excuse_dues(summary, timetable, moment)


def period_of(receipt: Receipt) -> float | None:
    is_ahead = receipt.next_due is not None and receipt.next_due > receipt.at
    return receipt.period or ((receipt.next_due or 0) - receipt.at if is_ahead else None)


def _start(summary: JobSummary, receipt: Receipt, moment: float) -> bool:
    runs = summary.open_runs
    if receipt.run is not None and any(run.id == receipt.run for run in runs):
        return False
    if moment < summary.moment:
        summary.is_disordered = True
    if len(runs) >= MAX_OPEN_RUNS:  # the oldest show a hang first, and the newest are still to end
        runs = runs[: MAX_OPEN_RUNS // 2] + runs[MAX_OPEN_RUNS // 2 + 1 :]
    summary.open_runs = (*runs, OpenRun(moment, receipt.run, receipt.generation))
    return True


def _end(summary: JobSummary, receipt: Receipt) -> OpenRun | None:
    runs = summary.open_runs
    for index in reversed(range(len(runs))):
        if runs[index].id == receipt.run:
            summary.open_runs = runs[:index] + runs[index + 1 :]
            return runs[index]
    return None


def _close_due(summary: JobSummary, timetable: Timetable, moment: float) -> None:
    due, terms = summary.due or timetable.first_due, timetable.latest
    # Nearly every run is on time, under a schedule that has not changed.
    if due is not None and timetable.settled <= due and timetable.settled <= moment <= due + terms.grace:
        if terms.every is not None:
            summary.due = moment + terms.every
            return
        if terms.cron is not None and due <= moment < (following := due_after(terms.cron, terms.timezone, due)):
            summary.due, summary.arrivals = following, ()
            return
    closed: float | None = None
    if due is not None and moment >= due:
        count, latest = timetable.count(due, moment)
        terms = timetable.terms_at(latest)
        if terms.every is not None:  # a period has no fixed dues to skip: only a gap beyond the grace is a miss
            if (overdue_until := moment - timetable.terms_at(due).grace) > due:
                count, latest = timetable.count(due, overdue_until)
                _miss(summary, Miss(due, latest, count))
        elif moment > latest + terms.grace:
            _miss(summary, Miss(due, latest, count))
        else:
            closed = latest
            if count > 1:
                _miss(summary, Miss(due, timetable.count(due, latest - 0.5)[1], count - 1))
    elif _close_skipped_due(summary, timetable, moment):
        return
    following = timetable.after(moment)
    if timetable.terms_at(moment).every is None and following < math.inf:
        summary.arrivals = () if closed is not None else (*summary.arrivals[1 - ARRIVALS_KEPT :], moment)
        if closed is None and timetable.is_early_for(following, moment):
            following = timetable.after(following)
        following = max(following, summary.due or 0)
    summary.due = following if following < math.inf else None


def _excuse_dues(summary: JobSummary, timetable: Timetable, moment: float) -> None:
    """A run is healthy while it lasts, so dues that came during it are no misses."""
    if summary.due is not None and summary.due < (following := timetable.after(moment)) < math.inf:
        summary.due = following


def _close_skipped_due(summary: JobSummary, timetable: Timetable, moment: float) -> bool:
    """With a grace longer than the period, a slow run can be taken for the next one, which then comes too."""
    miss = summary.misses[-1] if summary.misses else None
    if (
        miss is None
        or timetable.terms_at(moment).cron is None
        or moment > miss.last + timetable.terms_at(miss.last).grace
    ):
        return False
    rest = Miss(miss.first, timetable.count(miss.first, miss.last - 0.5)[1], miss.count - 1)
    summary.misses = summary.misses[:-1] + (rest,) * (rest.count > 0)
    return True


def _miss(summary: JobSummary, miss: Miss) -> None:
    misses = (*summary.misses, miss)
    if len(misses) > MAX_MISSES:
        misses = (Miss(misses[0].first, misses[1].last, misses[0].count + misses[1].count), *misses[2:])
    summary.misses = misses
