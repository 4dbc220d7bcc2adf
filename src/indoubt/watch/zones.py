"""Receipts that are always a fixed number of hours off mean that two machines disagree about the time zone."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from indoubt.common.durations import format_duration
from indoubt.watch.cron import due_after
from indoubt.watch.plans import Terms
from indoubt.watch.summary import JobSummary

_STEP_SECONDS = 1800  # a few zones are off by half hours
_NEAR_SECONDS = 600
_OFFSETS = sorted((steps * _STEP_SECONDS for steps in range(-28, 29)), key=abs)


def suspect_zones(summary: JobSummary, terms: Terms, now: float) -> str | None:
    zone = ZoneInfo(terms.timezone) if terms.timezone != "UTC" else None

    def show(time: float) -> str:
        local = f"{datetime.fromtimestamp(time, zone):%H:%M} {terms.timezone} = " if zone else ""
        return f"{local}{datetime.fromtimestamp(time, UTC):%H:%M} UTC"

    if (last := summary.last) is not None:
        seen = min(now, summary.moment)
        hours = round((last.at - seen) / 3600)
        if 0 < abs(hours) <= 14 and abs(last.at - seen - hours * 3600) < _NEAR_SECONDS:
            return f"the time zones may differ: its receipt says {show(last.at)}, and was there at {show(seen)}"
    if terms.cron is None or len(summary.arrivals) < 2:
        return None
    for offset in _OFFSETS:
        dues = [due_after(terms.cron, terms.timezone, time - offset - _NEAR_SECONDS) for time in summary.arrivals]
        if all(due <= time - offset + 120 for due, time in zip(dues, summary.arrivals, strict=True)):
            if offset == 0:
                return None
            how = f"{format_duration(offset)} {'late' if offset > 0 else 'early'}"
            both = f"due {show(dues[-1])}, ran {show(summary.arrivals[-1])}"
            return f"the time zones may differ: its last {len(dues)} runs were all {how} ({both})"
    return None
