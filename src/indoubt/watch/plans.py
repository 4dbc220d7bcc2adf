"""The scheduler's half: what is expected of a job, what was expected before, and what people have acknowledged."""

from collections.abc import Callable
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from msgspec import Meta, Struct
from msgspec.structs import replace

from indoubt.common.durations import format_duration, parse_duration
from indoubt.common.inputs import InputError, at
from indoubt.common.times import parse_time
from indoubt.watch.cron import check_cron, check_zone

DEFAULT_GRACE_SECONDS = 300.0
DEFAULT_MAX_RUNTIME_SECONDS = 3600.0
# For a job that nobody has given a schedule or a period.
DEFAULT_PERIOD_SECONDS, DEFAULT_PERIODS_GRACE_SECONDS = 86400.0, 3600.0

_LONGEST_SECONDS = 100 * 366 * 86400
Duration = Annotated[float | str | None, Meta(examples=['"5m"'])]


class Terms(Struct, frozen=True, omit_defaults=True, gc=False):
    cron: str | None = None
    every: float | None = None
    timezone: str = "UTC"
    grace: float = 0.0
    max_runtime: float = DEFAULT_MAX_RUNTIME_SECONDS
    valid_for: float | None = None
    since: float | None = None
    paused: bool = False
    on_demand: bool = False  # it may be silent for any time

    @property
    def has_dues(self) -> bool:
        return not self.paused and (self.cron is not None or self.every is not None)


class Version(Struct, frozen=True, omit_defaults=True, gc=False):
    terms: Terms
    start: float
    by: str | None = None
    is_new: bool = False  # the job is known not to have been due before `start`


class Acknowledgement(Struct, frozen=True, omit_defaults=True, gc=False):
    through: float
    by: str
    note: str | None = None
    damage: str | None = None  # the fingerprint of what was wrong with the seals


class Plan(Struct, frozen=True, omit_defaults=True, gc=False):
    """Both lists only grow."""

    versions: tuple[Version, ...] = ()
    acknowledgements: tuple[Acknowledgement, ...] = ()
    reported: float = 0.0  # the newest failure that an audit or an alert has told of

    def is_in_force(self, version: Version) -> bool:
        latest = self.versions[-1] if self.versions else None
        return latest is not None and latest.terms == version.terms and latest.start <= version.start

    def followed_by(self, version: Version) -> Plan:
        return replace(self, versions=(*self.versions, version))


class WrittenTerms(Struct, kw_only=True, forbid_unknown_fields=True):
    cron: Annotated[str | None, Meta(examples=['"30 2 * * *"'])] = None
    every: Duration = None
    timezone: str = "UTC"
    grace: Duration = None
    max_runtime: Duration = None
    valid_for: Duration = None
    since: float | str | None = None
    paused: bool = False
    on_demand: bool = False


def describe(terms: Terms) -> str:
    if not terms.has_dues:
        return "paused" if terms.paused else "on demand" if terms.on_demand else "no schedule"
    when = f"every {format_duration(terms.every)}" if terms.every else f"{terms.cron} in {terms.timezone}"
    return f"{when}, grace {format_duration(terms.grace)}, max_runtime {format_duration(terms.max_runtime)}"


def read_terms(written: WrittenTerms, place: str) -> Terms:
    if written.cron is not None and written.every is not None:
        raise InputError(f"{place}every: give either cron or every")
    is_scheduled = written.cron is not None or written.every is not None
    if is_scheduled and written.on_demand:
        raise InputError(f"{place}on_demand: a job with cron or every has a schedule; remove one or the other")
    fields: dict[str, Any] = {"paused": written.paused, "on_demand": written.on_demand}
    fields["grace"] = DEFAULT_GRACE_SECONDS if is_scheduled else 0.0
    readers: dict[str, Callable[[Any], object]] = {
        "cron": check_cron,
        "timezone": check_zone,
        "since": lambda value: parse_time(value, ZoneInfo(fields["timezone"])),
        "grace": lambda value: parse_duration(value, may_be_zero=True),
        **dict.fromkeys(("every", "max_runtime", "valid_for"), parse_duration),
    }
    for name, read in readers.items():
        if (value := getattr(written, name)) is not None:
            with at(place + name):
                fields[name] = read(value)
    if max(fields.get(name, 0) for name in ("every", "grace", "max_runtime", "valid_for")) > _LONGEST_SECONDS:
        raise InputError(f"{place.rstrip('.') or 'the schedule'}: a duration may be at most a hundred years")
    return Terms(**fields)
