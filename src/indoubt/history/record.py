"""A run's history, and its file: JSON Lines, a header and then one event a line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from indoubt.common.inputs import InputError, open_text, refuse_newer, version_of
from indoubt.history.events import AnyEvent, Identity
from indoubt.history.schedule import Schedule

HISTORY_FORMAT = "indoubt.history"
HISTORY_VERSION = 2
MAX_HISTORY_BYTES = 1024 * 1024 * 1024


class EffectTerms(Struct, kw_only=True, omit_defaults=True):
    identity: list[str] | None = None
    honours_keys: bool = False
    has_lookup: bool = False
    settle: float | None = None
    max_attempts: int | None = None
    instead_of: str | None = None
    undoes: str | None = None


class WorkflowTerms(Struct, kw_only=True, omit_defaults=True):
    retry: list[str] | None = None
    tool_attempts: int | None = None
    max_calls: int | None = None
    join: str | None = None
    has_ledger: bool = False
    require: list[str] = []
    route: list[str] = []


class Provenance(Struct, kw_only=True, omit_defaults=True):
    """What was tested, as it stood before the run."""

    run_id: str = ""
    contract: str | None = None  # this and the next are SHA-256 digests
    sources: dict[str, str] = {}
    versions: dict[str, str] = {}
    tool_schemas: dict[str, Any] = {}


class Expected(Struct, omit_defaults=True):
    effect: str
    fields: Identity
    job: str | None = None


class Terms(Struct, kw_only=True):
    """All of the contract that a verdict depends on. The rest could hold secrets, and is left out."""

    effects: dict[str, EffectTerms] = {}
    expected: list[Expected] = []
    learned: bool = False  # whether any of `expected` was taken from a clean run
    undeclared_writes: dict[str, int] = {}  # how often the clean run made each
    deadline: float | None = None
    jobs: list[str] = []
    workflow: WorkflowTerms | None = None


class History(Struct, kw_only=True):
    contract: Terms
    schedule: Schedule
    explored: bool = False  # the explorer chose the faults, so one that never fires is no mistake of the user's
    doubts: list[str] = []  # what comparing this run with others has shown, and no one run can
    provenance: Provenance | None = None
    events: list[AnyEvent] = []


class DamagedHistoryError(Exception):
    """The file is a history, but not a whole one."""


def write_history(path: Path, history: History, summary: dict[str, Any] | None = None) -> None:
    """The summary is for readers. Whoever judges the file again ignores it."""
    header = {"format": HISTORY_FORMAT, "version": HISTORY_VERSION, **msgspec.structs.asdict(history)}
    events = header.pop("events")
    path.write_bytes(
        msgspec.json.Encoder().encode_lines([header, *events, *([{"summary": summary}] if summary else [])])
    )


def read_history(path: Path) -> History:
    with open_text(path, MAX_HISTORY_BYTES) as file:
        return _read_lines(path, ((number, line) for number, line in enumerate(file, 1) if line.strip()))


def _read_lines(path: Path, lines: Iterator[tuple[int, str]]) -> History:
    number, header = next(lines, (1, ""))
    if header and HISTORY_FORMAT not in header:
        raise InputError(f"{path}: not a history; a check writes them as *.history.jsonl in its --out folder")
    try:
        refuse_newer(version_of(header), HISTORY_VERSION, f"{path}: version")
        history = msgspec.json.decode(header, type=History)
        decoder = msgspec.json.Decoder(AnyEvent)
        for number, line in lines:  # noqa: B007 - the handler below reports `number`
            if not line.startswith('{"summary":'):
                history.events.append(decoder.decode(line))
    except (msgspec.DecodeError, RecursionError) as error:
        raise DamagedHistoryError(f"{path}, line {number}: {error}") from None
    return history
