"""What an audit asks of the outside: the expected generation, the time, and a second host's attention."""

import os
import time
from pathlib import Path
from typing import NamedTuple
lazy import http.client
lazy import urllib.error
lazy import urllib.request

import msgspec
from msgspec import Struct

from indoubt.common.durations import format_duration
from indoubt.common.times import format_time, parse_time
from indoubt.watch.receipt_store import Expectation

MAX_SOURCE_BYTES = 64 * 1024
MAX_GENERATION_LENGTH = 200

_TIMEOUT_SECONDS = 10


class Source(Struct, frozen=True):
    location: str  # a path or a URL
    max_age: float | None = None


class Answer(NamedTuple):
    body: bytes
    date: str | None
    modified: str | None


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def host_of(url: str) -> str:
    """The rest of a URL may be a secret."""
    return url.partition("://")[2].partition("/")[0].partition("?")[0].rpartition("@")[2]


def read_expectation(source: Source, now: float) -> Expectation:
    name = host_of(source.location) if is_url(source.location) else source.location
    try:
        if is_url(source.location):
            answer = fetch(source.location)
            data, modified = answer.body, answer.modified and parse_time(answer.modified)
        else:
            with Path(source.location).open("rb") as file:
                data, modified = file.read(MAX_SOURCE_BYTES), os.fstat(file.fileno()).st_mtime
        generation, valid_until = _parse(data.decode("utf-8-sig").strip())
    except (OSError, ValueError, msgspec.DecodeError) as error:
        return Expectation(
            problem=f"the generation cannot be read from {name}: {getattr(error, 'strerror', 0) or error}"
        )
    if valid_until is not None and now > valid_until:
        return Expectation(problem=f"the generation in {name} was valid only until {format_time(valid_until)}")
    if source.max_age is not None and (not modified or now - modified > source.max_age):
        age = f"is {format_duration(now - modified)} old" if modified else "has no Last-Modified"
        return Expectation(problem=f"the generation in {name} {age}, and max_age is {format_duration(source.max_age)}")
    return Expectation(generation)


def _parse(text: str) -> tuple[str, float | None]:
    fields = msgspec.json.decode(text) if text.startswith("{") else {"generation": text}
    generation = "" if fields.get("generation") is None else str(fields["generation"])
    if not generation or len(generation) > MAX_GENERATION_LENGTH or "\n" in generation:
        raise ValueError('expected one short line, or {"generation": ..., "valid_until": ...}')
    return generation, None if fields.get("valid_until") is None else parse_time(fields["valid_until"])


def read_clock(url: str) -> float:
    """How far a server's clock is ahead of this one. Raises OSError or ValueError."""
    asked = time.time()
    if (date := fetch(url, any_status=True).date) is None:
        raise ValueError("its reply has no Date header")
    return parse_time(date) + 0.5 - (asked + time.time()) / 2  # the header drops the fraction of a second


def fetch(url: str, *, any_status: bool = False) -> Answer:
    try:
        request = urllib.request.Request(url, headers={"Cache-Control": "no-cache"})
        try:
            reply = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            if not any_status:
                raise
            reply = error
        with reply:
            return Answer(reply.read(MAX_SOURCE_BYTES), reply.headers["Date"], reply.headers["Last-Modified"])
    except http.client.HTTPException as error:
        raise OSError(type(error).__name__) from None  # its message may quote the URL
