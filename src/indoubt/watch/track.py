"""All that the rules need from a job's history, in a size that does not grow with it. No I/O happens here.

Invariants:
- A run closes at most one due, when it starts; or when it ends, if its start was not reported.
- A due that passes its grace unclosed is a miss, whatever comes later, unless it came during a run that
  reported its start and ended within its max_runtime.
- A track is changed in place, so one that a transaction shares must be copied first.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from msgspec import Struct

from indoubt.watch.cron import due_after
from indoubt.watch.receipts import Content, Receipt
from indoubt.watch.timetable import Timetable

MAX_OPEN_RUNS = 100
MAX_MISSES = 20
ARRIVALS_KEPT = 3


class Run(Struct, frozen=True, omit_defaults=True, gc=False):
    started: float
    id: str | None = None
    generation: str | None = None


class Miss(Struct, frozen=True, array_like=True, gc=False):
    first: float
    last: float
    count: int


@dataclass(slots=True)  # Python sets a slot five times faster than a Struct's field
class Track:
    last: Receipt | None = None  # the newest that ended a run
    moment: float = 0.0  # when it came
    run: Run | None = None  # its start, if that was reported
    promised: Content | None = None  # by the one before it
    period: float | None = None  # the last that any receipt gave: one run by hand must not end the watch
    open_runs: tuple[Run, ...] = ()
    due: float | None = None  # the schedule's next
    misses: tuple[Miss, ...] = ()
    arrivals: tuple[float, ...] = ()  # of the runs since the last that was on time
    is_sealed: bool = False
    is_disordered: bool = False

    def copy(self) -> "Track":
        return Track(*_fields_of(self))


_fields_of = attrgetter(*Track.__match_args__)


Tracks = defaultdict[str, Track]


def follow(
    receipts: Iterable[Receipt],
    tracks: Tracks,
    timetables: Mapping[str, Timetable],
    horizon: float = math.inf,
    witness: Callable[[Receipt], None] | None = None,
) -> None:
    """A receipt past `horizon` is from the future. `witness` sees each job's receipts from its first sealed one on.

    One flat loop, because a call for each receipt would cost as much as decoding it.
    """
    timetable = None
    for receipt in receipts:
        track, moment = tracks[receipt.job], receipt.at
        if receipt.seal is not None or track.is_sealed:
            if witness is not None:
                witness(receipt)
            track.is_sealed, moment = True, receipt.seal.received if receipt.seal else moment
        if timetables:
            timetable = timetables.get(receipt.job) if moment <= horizon else None
        if receipt.verdict in {"STARTED", "LOG"}:
            if receipt.verdict == "STARTED" and _start(track, receipt, moment) and timetable is not None:
                _close_due(track, timetable, moment)
            continue
        run = _end(track, receipt) if track.open_runs else None
        if (last := track.last) is not None:
            if receipt.period is None and receipt.next_due is None:
                track.period = period_of(last) or track.period
            if moment < track.moment and track.moment <= horizon and receipt.seal is None:
                track.is_disordered = True
                # Only a fact with no period is fresh by its position.
                if track.period or receipt.period or receipt.next_due or receipt.job in timetables:
                    continue
            track.promised = last.next_expects
        track.last, track.moment, track.run = receipt, moment, run
        if timetable is not None:
            # A start of long ago may be of another run, which died.
            if run is None or moment > run.started + timetable.latest.max_runtime:
                _close_due(track, timetable, moment)
            else:
                _excuse_dues(track, timetable, moment)


def period_of(receipt: Receipt) -> float | None:
    is_ahead = receipt.next_due is not None and receipt.next_due > receipt.at
    return receipt.period or ((receipt.next_due or 0) - receipt.at if is_ahead else None)


def _start(track: Track, receipt: Receipt, moment: float) -> bool:
    runs = track.open_runs
    if receipt.run is not None and any(run.id == receipt.run for run in runs):
        return False
    if moment < track.moment:
        track.is_disordered = True
    if len(runs) >= MAX_OPEN_RUNS:  # the oldest show a hang first, and the newest are still to end
        runs = runs[: MAX_OPEN_RUNS // 2] + runs[MAX_OPEN_RUNS // 2 + 1 :]
    track.open_runs = (*runs, Run(moment, receipt.run, receipt.generation))
    return True


def _end(track: Track, receipt: Receipt) -> Run | None:
    runs = track.open_runs
    for index in reversed(range(len(runs))):
        if runs[index].id == receipt.run:
            track.open_runs = runs[:index] + runs[index + 1 :]
            return runs[index]
    return None


def _close_due(track: Track, timetable: Timetable, moment: float) -> None:
    due, terms = track.due or timetable.first_due, timetable.latest
    # Nearly every run is on time, under a schedule that has not changed.
    if due is not None and timetable.settled <= due and timetable.settled <= moment <= due + terms.grace:
        if terms.every is not None:
            track.due = moment + terms.every
            return
        if terms.cron is not None and due <= moment < (following := due_after(terms.cron, terms.timezone, due)):
            track.due, track.arrivals = following, ()
            return
    closed: float | None = None
    if due is not None and moment >= due:
        count, latest = timetable.count(due, moment)
        terms = timetable.terms_at(latest)
        if terms.every is not None:  # a period has no fixed dues to skip: only a gap beyond the grace is a miss
            if (overdue_until := moment - timetable.terms_at(due).grace) > due:
                count, latest = timetable.count(due, overdue_until)
                _miss(track, Miss(due, latest, count))
        elif moment > latest + terms.grace:
            _miss(track, Miss(due, latest, count))
        else:
            closed = latest
            if count > 1:
                _miss(track, Miss(due, timetable.count(due, latest - 0.5)[1], count - 1))
    elif _close_skipped_due(track, timetable, moment):
        return
    following = timetable.after(moment)
    if timetable.terms_at(moment).every is None and following < math.inf:
        track.arrivals = () if closed is not None else (*track.arrivals[1 - ARRIVALS_KEPT :], moment)
        if closed is None and timetable.is_early_for(following, moment):
            following = timetable.after(following)
        following = max(following, track.due or 0)
    track.due = following if following < math.inf else None


def _excuse_dues(track: Track, timetable: Timetable, moment: float) -> None:
    """A run is healthy while it lasts, so dues that came during it are no misses."""
    if track.due is not None and track.due < (following := timetable.after(moment)) < math.inf:
        track.due = following


def _close_skipped_due(track: Track, timetable: Timetable, moment: float) -> bool:
    """With a grace longer than the period, a slow run can be taken for the next one, which then comes too."""
    miss = track.misses[-1] if track.misses else None
    if (
        miss is None
        or timetable.terms_at(moment).cron is None
        or moment > miss.last + timetable.terms_at(miss.last).grace
    ):
        return False
    rest = Miss(miss.first, timetable.count(miss.first, miss.last - 0.5)[1], miss.count - 1)
    track.misses = track.misses[:-1] + (rest,) * (rest.count > 0)
    return True


def _miss(track: Track, miss: Miss) -> None:
    misses = (*track.misses, miss)
    if len(misses) > MAX_MISSES:
        misses = (Miss(misses[0].first, misses[1].last, misses[0].count + misses[1].count), *misses[2:])
    track.misses = misses
