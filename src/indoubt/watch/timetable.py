"""A job's dues across all versions of its schedule. A version rules from its start until the next one's."""

import math
from bisect import bisect_right

from indoubt.watch.cron import count_dues, due_after
from indoubt.watch.plans import Plan, Terms, Version

MAX_EARLY_SECONDS = 120.0


class Timetable:
    __slots__ = ("_ends", "_terms", "first_due", "has_dues", "latest", "settled")

    def __init__(self, versions: tuple[Version, ...]) -> None:
        """The first version also covers the time before it was recorded."""
        kept: list[Version] = []
        for version in versions:
            while kept and kept[-1].start > version.start:  # recorded by a clock that was ahead
                kept.pop()
            kept.append(version)
        self._terms = [version.terms for version in kept] or [Terms()]
        self._ends = [*(version.start for version in kept[1:]), math.inf]
        self.has_dues = any(terms.has_dues for terms in self._terms)
        self.latest = self._terms[-1]
        self.settled = max([0, self.latest.since or 0, *self._ends[:-1]])  # from then on, only `latest` matters
        origins = (version.start if version.is_new and version is kept[0] else version.terms.since for version in kept)
        origin = next((origin for origin in origins if origin is not None), None)
        first_due = math.inf if origin is None else self.after(origin)
        self.first_due = first_due if first_due < math.inf else None

    def terms_at(self, time: float) -> Terms:
        return self._terms[min(bisect_right(self._ends, time), len(self._terms) - 1)]

    def after(self, time: float) -> float:
        """Infinity if nothing is ever due again. A period is counted from `time`."""
        start = time
        for index in range(min(bisect_right(self._ends, time), len(self._terms) - 1), len(self._terms)):
            terms, due = self._terms[index], math.inf
            start = max(start, terms.since or 0)
            if terms.paused or start == math.inf:
                pass
            elif terms.every is not None:
                due = (time if time + terms.every > start else start) + terms.every
            elif terms.cron is not None:
                due = due_after(terms.cron, terms.timezone, start)
            if due < (start := self._ends[index]):
                return due
        return math.inf

    def count(self, first: float, until: float) -> tuple[int, float]:
        """How many dues there are from `first`, which is one, to `until`; and the last of them."""
        total, last, due = 0, first, first
        while due <= until:
            index = bisect_right(self._ends, due)
            terms, end = self._terms[index], min(until, math.nextafter(self._ends[index], 0))
            count, last = 1, due
            if terms.every is not None:
                count = int((end - due) // terms.every) + 1
                last = due + (count - 1) * terms.every
            elif terms.cron is not None:
                count, last = count_dues(terms.cron, terms.timezone, due, end)
            total, due = total + count, self.after(last)
        return total, last

    def last_pause(self, time: float) -> float:
        """When the newest pause up to `time` began; 0 if there was none."""
        starts = zip(self._ends, self._terms[1:], strict=False)
        return max((start for start, terms in starts if terms.paused and start <= time), default=0)

    def is_early_for(self, due: float, time: float) -> bool:
        return due - time <= MAX_EARLY_SECONDS and due - time <= (self.after(due) - due) / 2


def timetables_of(plans: dict[str, Plan]) -> dict[str, Timetable]:
    """Of the jobs that have ever had dues."""
    timetables = {job: Timetable(plan.versions) for job, plan in plans.items() if plan.versions}
    return {job: timetable for job, timetable in timetables.items() if timetable.has_dues}
