"""Schedules: which faults strike which events. They count events, never seconds."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from indoubt.history.events import (
    BranchJoin,
    DatabaseCall,
    Event,
    EventName,
    FaultKind,
    FileLock,
    FileWrite,
    Outbound,
    Phase,
)

SCHEDULE_VERSION = 2
MAX_FAULTS = 1_000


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
    path: str | None = None
    job: str | None = None  # the one that `revoke` revokes
    span: Annotated[int, Meta(ge=1)] | None = None  # how many calls an `outage` lasts; for good without it

    def counts(self, event: Event) -> bool:
        """Whether `ordinal` counts this event."""
        if event.name != self.event:
            return False
        if isinstance(event, FileWrite | FileLock):
            return self.path in (None, event.path)
        if isinstance(event, DatabaseCall):
            return self.route in (None, event.route)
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
    key_header: str | bool | None = None


class ScheduleFile(Struct, kw_only=True):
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
    stored = ScheduleFile(seed=schedule.seed, faults=schedule.faults, origin=msgspec.to_builtins(origin))
    path.write_bytes(msgspec.json.format(msgspec.json.encode(stored)) + b"\n")
