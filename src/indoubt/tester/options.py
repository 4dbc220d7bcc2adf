"""What a user can choose about a check."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from indoubt.history.schedule import Schedule
from indoubt.tester.boundaries.model.drafts import Draft

Pruning = Literal["sound", "likely", "none"]


@dataclass(frozen=True, kw_only=True)
class Options:
    depth: int = 2
    max_runs: int = 2000
    random_runs: int = 0
    seed: str = "default"
    prune: Pruning = "sound"
    shard: tuple[int, int] | None = None  # this one, from 1, and how many there are
    jobs: int | None = None
    cluster: str | None = None
    progress_file: Path | None = None
    schedule: Schedule | None = None  # run this alone, instead of exploring
    regressions: tuple[Schedule, ...] = ()  # these run first
    is_replay: bool = False  # one run, with no shrinking and no receipt
    cold: bool = False
    unguarded: bool = False
    keep_payloads: bool = False
    program: str | None = None
    draft: Draft | None = None
