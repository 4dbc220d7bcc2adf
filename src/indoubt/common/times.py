"""Moments as people write them: Unix seconds, ISO 8601, or what `date` prints."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, tzinfo
lazy from email.utils import parsedate_to_datetime

LATEST_TIME = 32_503_680_000.0  # the year 3000. Any present time in milliseconds is beyond it

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_UTC_BY_NAME = re.compile(r" ?(UTC|GMT)$")


def parse_time(value: object, zone: tzinfo | None = None) -> float:
    """A time without a zone is in `zone`, and is refused if there is none."""
    text = value.isoformat() if isinstance(value, date) else str(value).strip()
    if _NUMBER.fullmatch(text):
        seconds = float(text)
        if seconds >= LATEST_TIME:
            raise ValueError(f"{text:.40} looks like milliseconds; write Unix seconds")
    else:
        moment = _parse_date(text)
        if moment.tzinfo is None and zone is None:
            raise ValueError(f"{text!r} needs a time zone, as in {moment.isoformat()}Z")
        seconds = moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    if not 0 <= seconds < LATEST_TIME:
        raise ValueError(f"{text!r:.60} is not between the years 1970 and 3000")
    return seconds


def _parse_date(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(_UTC_BY_NAME.sub("Z", text.upper()))
    # Other abbreviations are ambiguous: CST is in Chicago and in Shanghai.
    if re.search(r"\b(UTC|GMT)\b| [+-]\d{4}\b", text):
        with suppress(ValueError, OverflowError):
            return parsedate_to_datetime(text)
    raise ValueError(f"{text!r:.60} is not a time; write Unix seconds, or ISO 8601 such as 2027-01-02T03:04:05Z")


def format_time(time: float | None) -> str:
    return "-" if time is None else datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
