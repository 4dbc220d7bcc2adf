"""Schedules: which faults strike which events. They count events, never seconds."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from indoubt.common.inputs import InputError, convert_table, read_text, refuse_newer
from indoubt.history.events import BranchJoin, Event, FaultKind, Outbound, Phase, StateKind

SCHEDULE_VERSION = 1
MAX_FAULTS = 1_000
ERROR_STATUSES: dict[Phase, tuple[int, ...]] = {"before": (503, 429), "after": (500, 504)}


EventName = Literal[
    "http.request",
    "tool.call",
    "model.request",
    "worker.start",
    "worker.resume",
    "worker.exit",
    "checkpoint.write",
    "branch.join",
]


class Fault(Struct, kw_only=True, omit_defaults=True):
    event: EventName
    ordinal: Annotated[int, Meta(ge=1, examples=["1"])]
    kind: FaultKind
    phase: Phase | None = None
    status: Annotated[int, Meta(ge=400, le=599)] | None = None
    effect: str | None = None
    route: str | None = None
    tool: str | None = None
    identity: dict[str, Any] | None = None
    branch: str | None = None
    job: str | None = None  # the one that `revoke` revokes
    span: Annotated[int, Meta(ge=1)] | None = None  # how many calls an `outage` lasts; for good without it

    def counts(self, event: Event) -> bool:
        """Whether `ordinal` counts this event."""
        if event.name != self.event:
            return False
        if not isinstance(event, Outbound):
            return self.branch is None or (isinstance(event, BranchJoin) and event.branch == self.branch)
        return (
            (self.effect is None or (event.role == "write" and event.effects == [self.effect]))
            and (self.route or self.tool or event.route) == event.route
            and all(event.identity.get(name) == as_text(value) for name, value in (self.identity or {}).items())
        )


Fingerprint = tuple[bytes, ...]


class Schedule(Struct):
    seed: str = "default"
    faults: list[Fault] = []

    def fingerprint(self) -> Fingerprint:
        return tuple(sorted(msgspec.json.encode(fault, order="sorted") for fault in self.faults))


class Origin(Struct, omit_defaults=True):
    """Where `replay` finds the agent. Paths are relative to the schedule's file."""

    contract: str | None = None
    program: str | None = None  # what the command's first word resolved to, so that no venv need be active
    folder: str | None = None  # this and the rest describe a check without a contract
    command: list[str] = []
    services: list[str] = []


class _ScheduleFile(Struct, kw_only=True):
    version: int = SCHEDULE_VERSION
    seed: str | int = "default"
    faults: Annotated[list[Any], Meta(max_length=MAX_FAULTS, examples=["[]"])]
    origin: dict[str, Any] = {}


def as_text(value: object) -> str:
    """One spelling per value, so that 40 in JSON, 40.0 in TOML and "40" in a form are the same."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, default=str)


def write_schedule(path: Path, schedule: Schedule, origin: Origin) -> None:
    stored = _ScheduleFile(seed=schedule.seed, faults=schedule.faults, origin=msgspec.to_builtins(origin))
    path.write_bytes(msgspec.json.format(msgspec.json.encode(stored)) + b"\n")


def read_schedule(path: Path) -> tuple[Schedule, Origin]:
    text = read_text(path)
    try:
        stored = convert_table(_ScheduleFile, json.loads(text), "")
        refuse_newer(stored.version, SCHEDULE_VERSION)
        faults = [_read_fault(table, f"faults[{index}]") for index, table in enumerate(stored.faults)]
        return Schedule(str(stored.seed), faults), convert_table(Origin, stored.origin, "origin")
    except (InputError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


_WIRE_KINDS = ("crash", "reset", "timeout", "error")
_MISLEADING_KINDS = ("invalid_output", "refusal", "in_flight", "stale_read")
_KINDS = {
    "http.request": (*_WIRE_KINDS, *_MISLEADING_KINDS, "late_commit", "outage", "exhaustion", "pause", "revoke"),
    "tool.call": (*_WIRE_KINDS, "late_commit", "server_crash", "denial", "invalid_output", "revoke"),
    "model.request": (*_WIRE_KINDS, "stream_cut", "outage", "revoke"),
    "worker.start": ("restart", "crash", "revoke"),
    "worker.resume": (*get_args(StateKind), "key_expiry", "revoke"),
    "worker.exit": ("crash",),
    "checkpoint.write": ("restart", "crash", "lost", "revoke"),
    "branch.join": ("partial_failure", "timeout", "crash", "revoke"),
}
_FILTERS = {
    "http.request": ("effect", "route", "identity"),
    "tool.call": ("effect", "tool", "identity"),
    "branch.join": ("branch",),
}


def _read_fault(table: object, place: str) -> Fault:
    fault = convert_table(Fault, table, place)
    for name in ("effect", "route", "tool", "identity", "branch"):
        if getattr(fault, name) is not None and name not in _FILTERS.get(fault.event, ()):
            raise InputError(f"{place}.{name}: {fault.event} cannot be chosen by {name}")
    if fault.kind not in _KINDS[fault.event]:
        raise InputError(f"{place}.kind: {fault.event} takes only {', '.join(_KINDS[fault.event])}")
    if fault.event == "model.request" and fault.phase == "after":
        raise InputError(f"{place}: a model call commits nothing, so it takes only the 'before' faults")
    if fault.event == "http.request" and fault.kind in _WIRE_KINDS and fault.phase is None:
        raise InputError(f"{place}.phase: missing; say whether the {fault.kind} is 'before' or 'after' the write")
    if fault.status is not None and fault.kind != "error":
        raise InputError(f"{place}.status: only an 'error' has a status")
    return fault
