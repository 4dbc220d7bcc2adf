"""When a line of Debian cron is due. Dues are worked out a day at a time, since cronsim costs 30 µs to start."""

import functools
import math
import re
from array import array
from bisect import bisect_right
from datetime import datetime
from zoneinfo import ZoneInfo
lazy from zoneinfo import available_timezones

lazy from cronsim import CronSim, CronSimError

MAX_COUNTED_DUES = 100_000

_DAY = 86400
_LONGEST_CLOCK_CHANGE = 3 * 3600
_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def check_cron(text: str) -> str:
    """The expression in its plainest spelling."""
    fields = _MACROS.get(text.strip().lower(), text).split()
    if len(fields) == 6:
        raise ValueError(
            f"{text!r} has six fields, and schedulers disagree on whether the extra one is seconds or years. "
            'Write the five of Debian cron, or use every = "30s"'
        )
    if len(fields) != 5:
        raise ValueError(f"{text!r} needs five fields: minute, hour, day of the month, month and day of the week")
    fields[4] = re.sub("(?<!sun)(?<!0)-sun", "-7", fields[4], flags=re.IGNORECASE)  # or sat-sun would run backwards
    try:
        next(CronSim(" ".join(fields), datetime(2000, 1, 1)))
    except CronSimError as error:
        raise ValueError(f"{text!r}: {str(error).lower()}") from None
    except StopIteration:
        raise ValueError(f"{text!r} is never due") from None
    return " ".join(fields)


@functools.cache
def check_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except LookupError, ValueError, OSError:
        if known := {zone.lower(): zone for zone in available_timezones()}.get(name.strip().lower()):
            return known
        raise ValueError(f"{name!r} is not a time zone; write one such as Europe/Berlin") from None


def due_after(cron: str, zone: str, time: float) -> float:
    dues = _dues_of_day(cron, zone, time // _DAY)
    return dues[bisect_right(dues, time)]


def count_dues(cron: str, zone: str, first: float, until: float) -> tuple[int, float]:
    """How many dues there are from `first`, which is one, to `until`; and the last of them."""
    count, last = 1, first
    while (following := due_after(cron, zone, last)) <= until:
        if count >= MAX_COUNTED_DUES:
            recent = (due_after(cron, zone, until - _DAY * 2**doublings) for doublings in range(20))
            return count, count_dues(cron, zone, next(due for due in recent if due <= until), until)[1]
        dues = _dues_of_day(cron, zone, following // _DAY)
        end = bisect_right(dues, until)
        count, last = count + end - bisect_right(dues, following) + 1, dues[end - 1]
    return count, last


@functools.lru_cache(maxsize=2048)
def _dues_of_day(cron: str, zone: str, day: float) -> array[float]:
    """Those of one UTC day, and the first after it."""
    dues, start = array("d"), day * _DAY
    # Started inside a repeated hour, cronsim can go back in time; and two skipped minutes share one due.
    for moment in CronSim(cron, datetime.fromtimestamp(start - _LONGEST_CLOCK_CHANGE, ZoneInfo(zone))):
        if (due := moment.timestamp()) >= start and (not dues or due > dues[-1]):
            dues.append(due)
            if due >= start + _DAY:
                return dues
    dues.append(math.inf)
    return dues
