"""Durations as people write them: 30, "30s", "1m 30s", "2 hours"."""

import math
import re
from datetime import timedelta

Duration = float | str | timedelta

_SPELLINGS = {
    0.001: "ms millisecond milliseconds",
    1.0: "s sec secs second seconds",
    60.0: "m min mins minute minutes",
    3600.0: "h hr hrs hour hours",
    86400.0: "d day days",
    604800.0: "w week weeks",
}
_UNITS = {unit: seconds for seconds, units in _SPELLINGS.items() for unit in units.split()}
_TERM = re.compile(r"(\d{1,12}(?:\.\d{1,9})?)\s*([a-z]+)\s*")


def parse_duration(value: Duration, *, may_be_zero: bool = False) -> float:
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip().lower()
    terms = _TERM.findall(text)
    if terms and not _TERM.sub("", text) and all(unit in _UNITS for _, unit in terms):
        seconds = sum(float(amount) * _UNITS[unit] for amount, unit in terms)
    else:
        seconds = float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else math.nan
    if not (0 < seconds < math.inf or (may_be_zero and seconds == 0)):
        raise ValueError(f'{value!r} is not a duration above zero; write it like "30s", "5m" or "1h"')
    return seconds


def format_duration(seconds: float) -> str:
    """In its two largest units."""
    rest, parts = round(abs(seconds)), list[str]()
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s")):
        amount, rest = divmod(rest, size)
        if amount or parts:
            parts.append(f"{amount}{unit}" if amount else "")
    return " ".join(parts[:2]).strip() or "0s"
