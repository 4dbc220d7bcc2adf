"""What a user can choose about a check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from indoubt.history.events import AnyEvent, FaultKind
from indoubt.history.report import Violation
from indoubt.history.schedule import Schedule

Pruning = Literal["sound", "likely", "none"]


class Watcher(Protocol):
    """Is shown each run as it happens. The runs then take turns."""

    def begin_run(self, schedule: Schedule, events: Sequence[AnyEvent]) -> None:
        """A run that goes on from a savepoint has events already."""

    def show_event(self, event: AnyEvent) -> None: ...

    def show_output(self, process: str, lines: bytes) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Options:
    depth: int = 2
    max_runs: int | None = None  # by default, all of depth 1 and a budget for what is deeper
    faults: tuple[FaultKind, ...] = ()  # explore only these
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
    watcher: Watcher | None = None
    on_finding: Callable[[Violation], None] | None = None  # for the first of each kind, as it is found
