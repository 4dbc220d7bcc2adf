"""One shard's part of a check as a file, and the whole check from all of them."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from indoubt.common.inputs import InputError, read_text, refuse_newer, version_of
from indoubt.history.record import MAX_HISTORY_BYTES
from indoubt.history.report import Report
from indoubt.history.schedule import Origin
from indoubt.tester.explorer.tally import Tally, next_step

SHARD_VERSION = 2
MAX_SHARDS = 1000

_NAME = re.compile(r"shard-\d+-of-\d+\.json")


class Shard(Struct, kw_only=True):
    version: int = SHARD_VERSION
    number: int
    of: int
    title: str
    origin: Origin  # relative to the folder that the check was started in
    options: dict[str, Any]
    report: Report

    def write(self, folder: Path) -> None:
        report = msgspec.structs.replace(self.report, agent_output="")
        data = msgspec.json.encode(msgspec.structs.replace(self, report=report))
        (folder / f"shard-{self.number}-of-{self.of}.json").write_bytes(data)

    @property
    def subject(self) -> dict[str, object]:
        provenance = self.report.history.provenance if self.report.history else None
        return {
            "number of shards": self.of,
            "options": {name: value for name, value in self.options.items() if name != "shard"},
            "contract": provenance and provenance.contract,
            "source files": provenance and provenance.sources,
            "libraries": provenance and provenance.versions,
        }


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,4})\s*/\s*(\d{1,4})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        raise InputError(f"--shard: expected I/N, such as 1/4, with I from 1 to N and N up to {MAX_SHARDS}")
    return int(found[1]), int(found[2])


def read_shards(places: list[Path]) -> list[Shard]:
    """All the shards of one check, in order. A merge with one missing could pass what that one failed."""
    shards: dict[int, tuple[Path, Shard]] = {}
    for place in places:
        inside = sorted(path for path in place.rglob("shard-*.json") if _NAME.fullmatch(path.name))
        for path in inside if place.is_dir() else [place]:
            shard = _read_shard(path)
            first_path, first = next(iter(shards.values()), (path, shard))
            if differing := [name for name, value in first.subject.items() if shard.subject[name] != value]:
                raise InputError(f"{path} and {first_path} are not of one check: their {differing[0]} differ")
            other = shards.setdefault(shard.number, (path, shard))[0]
            if not other.samefile(path):
                raise InputError(f"{path} and {other} are both shard {shard.number}")
    if not shards:
        raise InputError(f"no shard-I-of-N.json is in {', '.join(map(str, places))}; `check --shard I/N` writes one")
    total = next(iter(shards.values()))[1].of
    if missing := [str(number) for number in range(1, total + 1) if number not in shards]:
        raise InputError(f"of {total} shards, these are missing: {', '.join(missing)}")
    return [shard for _, (_, shard) in sorted(shards.items())]


def _read_shard(path: Path) -> Shard:
    text = read_text(path, MAX_HISTORY_BYTES)
    try:
        refuse_newer(version_of(text), SHARD_VERSION, f"{path}: version")
        shard = msgspec.json.decode(text, type=Shard)
        for run in shard.report.graded_runs:
            run.history  # noqa: B018 - unpacking it is the check
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        raise InputError(f"{path}: not a whole shard: {error}") from None
    return shard


def merge_reports(parts: list[Report]) -> Report:
    tally = Tally()
    for part in parts:
        tally.absorb(part)
    report, first = tally.report(), parts[0]
    report.history, report.guard, report.workers = first.history, first.guard, first.workers
    report.notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    report.covered = list(dict.fromkeys(family for part in parts for family in part.covered))
    report.gaps = list(dict.fromkeys(gap for part in parts for gap in part.gaps))
    report.depth, report.left_out = max(part.depth for part in parts), sum(part.left_out for part in parts)
    report.derived_runs = sum(part.derived_runs for part in parts)
    report.skipped = dict(sum((Counter(part.skipped) for part in parts), Counter()))
    report.seconds = max(part.seconds for part in parts)
    report.cpu_seconds = round(sum(part.cpu_seconds for part in parts), 3)
    report.next_step = next_step(report)
    return report
