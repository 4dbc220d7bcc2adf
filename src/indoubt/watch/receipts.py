"""What a job says about one of its runs, and how to take it from what a script wrote."""

import difflib
import functools
import unicodedata
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple

from indoubt.common.durations import parse_duration
from indoubt.common.inputs import InputError, convert_table
from indoubt.common.times import LATEST_TIME, parse_time

FORMAT_VERSION = 1
MAX_RECEIPT_BYTES = 64 * 1024
AUDIT_JOB = "indoubt-audit"

Verdict = Literal["OK", "NO_WORK", "FAIL", "STARTED", "LOG"]
Time = Annotated[float, Meta(ge=0, lt=LATEST_TIME)]
Span = Annotated[float, Meta(gt=0, lt=LATEST_TIME)]
Content = str | list[str] | dict[str, Any]


class Seal(Struct, omit_defaults=True, gc=False):
    version: int
    seq: int
    received: Time  # by the clock of the place that keeps the receipt, which a job cannot set
    previous: str
    hash: str = ""
    signature: str = ""


class Evidence(Struct, forbid_unknown_fields=True, gc=False):
    key: str
    job: str = "default"


class Receipt(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A seal covers these fields in this order, so a change here needs a new FORMAT_VERSION."""

    job: Annotated[str, Meta(min_length=1)]
    at: Time
    verdict: Verdict
    period: Span | None = None
    next_due: Time | None = None
    generation: str | None = None
    run: str | None = None
    valid_for: Span | None = None
    next_expects: Content | None = None
    content: Content | None = None
    safe_since: Time | None = None
    evidence: Evidence | None = None
    clock: str | None = None
    exit_code: int | None = None
    note: str | None = None
    seal: Seal | None = None


def job_name(written: str) -> str:
    """macOS spells an accent as two characters, and most editors as one."""
    return unicodedata.normalize("NFC", written)


def words_of(receipt: Receipt) -> tuple[Any, ...]:
    """What the job said: no seal, and no field of the script's own."""
    return astuple(receipt)[:_SAID_FIELDS]


def is_end(receipt: Receipt) -> bool:
    return receipt.verdict not in ("STARTED", "LOG")


def make_receipt(written: Mapping[str, Any]) -> Receipt:
    """Fields of the script's own are dropped. Raises ValueError, naming the field and the cause."""
    fields: dict[str, Any] = {}
    for key, value in written.items():
        if (name := field_named(key)) is None or value is None or (value == "" and name not in _DEADLINES):
            continue
        if name in fields:
            raise ValueError(f"{name}: it is given twice")
        try:
            fields[name] = _READERS[name](value) if name in _READERS else value
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    try:
        return msgspec.convert(fields, Receipt)
    except msgspec.ValidationError as error:
        try:
            convert_table(Receipt, fields, "")  # only for its better words
        except InputError as better:
            raise ValueError(str(better)) from None
        raise ValueError(str(error)) from None


@functools.lru_cache(maxsize=1024)
def field_named(key: str) -> str | None:
    """None for a field of the script's own. A misspelt deadline is refused: its job would never go stale."""
    bare = "".join(filter(str.isalnum, key[:100].lower()))
    if bare in _FIELDS_BY_BARE_NAME:
        return _FIELDS_BY_BARE_NAME[bare]
    vital = ("period", "nextdue", "validfor", "nextexpects")
    if close := [
        name for name in vital if bare in (f"{name}seconds", f"{name}secs", f"{name}ms")
    ] or difflib.get_close_matches(bare, vital, n=1, cutoff=0.8):
        raise ValueError(f"{key}: unknown field; did you mean {_FIELDS_BY_BARE_NAME[close[0]]!r}?")
    return None


def _read_verdict(value: object) -> str:
    verdict = str(value).strip().upper().replace("-", "_").replace(" ", "_")
    if verdict not in get_args(Verdict):
        raise ValueError(f"{value!r:.40} is not OK, NO_WORK or FAIL")
    return verdict


def _read_name(value: object) -> object:
    return str(value) if type(value) is int else value


_SAID_FIELDS = Receipt.__struct_fields__.index("seal")
_FIELDS_BY_BARE_NAME = {name.replace("_", ""): name for name in Receipt.__struct_fields__} | {"every": "period"}
_DEADLINES = ("period", "next_due")
_READERS: dict[str, Callable[[Any], object]] = {
    "verdict": _read_verdict,
    "evidence": lambda value: {"key": value} if isinstance(value, str) else value,
    **dict.fromkeys(("at", "next_due", "safe_since"), parse_time),
    **dict.fromkeys(("period", "valid_for"), parse_duration),
    **dict.fromkeys(("generation", "run"), _read_name),
    "job": lambda value: job_name(value) if isinstance(value, str) else _read_name(value),
}
