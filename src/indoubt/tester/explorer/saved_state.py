"""Finds the files in the project's folder that keep the job from acting, by running it without them."""

import glob
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from indoubt.history.events import AnyEvent, LedgerEntry, Outbound, RunEnd, Unserved, WorkerExit
from indoubt.tester.runner.plan import RunOutcome
from indoubt.tester.runner.setup import Setup
from indoubt.tester.sandbox.attempts import FileRead

MAX_CANDIDATES = 12
MAX_SUSPECTS = 3

RunWithout = Callable[[tuple[str, ...]], RunOutcome]  # cached, and in a sandbox that traces reads

_CODE_SUFFIXES = {".py", ".pyc", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".go", ".java", ".pl", ".so", ".pth"}
_NEVER_STATE = {
    *(".env", ".git", ".venv", "node_modules", "__pycache__", ".indoubt", ".python-version", ".npmrc", "pyvenv.cfg"),
    *("package.json", "package-lock.json", "tsconfig.json", "pyproject.toml", "uv.lock", "indoubt.toml", "Makefile"),
}
_OF_THE_SYSTEM = re.compile(r"^/(usr|etc|proc|sys|dev|run)/|/(s?bin|share|ssl|\.[^/]+)/|(?<!^/var)/lib\d*/")


def is_no_op(events: list[AnyEvent]) -> bool:
    return _has_ended_by_itself(events) and not _writes(events)


def find_saved_state(setup: Setup, run_without: RunWithout, seconds: float = math.inf) -> tuple[str, ...]:
    """Patterns for `hide`. Empty if the job does no more without any file."""
    with_all, deadline = run_without(()), time.monotonic() + seconds

    def does_more(patterns: tuple[str, ...]) -> bool:
        """All that it did before, and more. Without its settings, an agent may well do something else."""
        events = run_without(patterns).events
        return _writes(events) > _writes(with_all.events) and (
            is_no_op(with_all.events) or _has_ended_by_itself(events)
        )

    candidates = _candidates(setup, with_all)
    for pattern in candidates:
        if does_more((pattern,)):
            return (pattern,)
        if time.monotonic() > deadline:
            return ()
    # Several may each be enough to stop the job, and it may read one only once another is gone.
    spare = [pattern for pattern in candidates if _does_no_less(run_without((pattern,)), with_all)]
    hidden: tuple[str, ...] = ()
    for pattern in spare:
        hidden = tuple(sorted([*hidden, pattern]))
        if does_more(hidden):
            for kept in hidden:
                if does_more(fewer := tuple(each for each in hidden if each != kept)):
                    hidden = fewer
            return hidden
        if time.monotonic() > deadline:
            break
        spare += [each for each in _candidates(setup, run_without(hidden)) if each not in {*candidates, *spare}]
        del spare[MAX_CANDIDATES:]
    return ()


def describe_outside_reads(outcome: RunOutcome) -> str | None:
    """For a job that did nothing. No run can be started without these files, so they are only suspects."""
    reads = (each for each in reversed(outcome.observations.attempts) if isinstance(each, FileRead))
    paths = (read.path for read in reads if not read.is_in_view and not _OF_THE_SYSTEM.search(read.path))
    suspects = [path for path in dict.fromkeys(paths) if _may_be_state(Path(path))][:MAX_SUSPECTS]
    if not suspects:
        return None
    return (
        f"The agent did nothing, after looking at {' and '.join(suspects)}. If that is saved state from an earlier "
        "run, move it aside. `hide` reaches only what the agent finds by a relative path inside its folder."
    )


def _does_no_less(outcome: RunOutcome, with_all: RunOutcome) -> bool:
    return _has_ended_by_itself(outcome.events) and _writes(outcome.events) >= _writes(with_all.events)


def _has_ended_by_itself(events: list[AnyEvent]) -> bool:
    if not isinstance(end := events[-1], RunEnd) or end.reason != "exit":
        return False
    return not any(isinstance(each, Unserved) or (isinstance(each, WorkerExit) and each.error) for each in events)


def _writes(events: list[AnyEvent]) -> Counter[object]:
    writes: Counter[object] = Counter()
    for event in events:
        if isinstance(event, Outbound) and event.role == "write":
            writes[event.service, event.route] += 1
        elif isinstance(event, LedgerEntry) and event.entry.step == "commit":
            writes[event.entry.key] += 1
    return writes


def _candidates(setup: Setup, outcome: RunOutcome) -> list[str]:
    """What the agent looked at in its folder, the latest first."""
    project = setup.contract.folder
    patterns: dict[str, None] = {}
    for read in reversed(outcome.observations.attempts):
        if not isinstance(read, FileRead) or not read.is_in_view:
            continue
        name = (path := Path(read.path)).relative_to(project)
        if not name.parts or _NEVER_STATE.intersection(name.parts) or (project / name.parts[0] / "pyvenv.cfg").exists():
            continue
        if _may_be_state(path) and read.path != setup.program.found and path != setup.program.runtime.script:
            patterns[glob.escape(str(name))] = None
        elif read.is_listing and _holds_only_data(path):
            patterns[f"{glob.escape(str(name))}/*"] = None
    return list(patterns)[:MAX_CANDIDATES]


def _may_be_state(path: Path) -> bool:
    return path.suffix not in _CODE_SUFFIXES and _NEVER_STATE.isdisjoint(path.parts[-1:]) and os.path.isfile(path)


def _holds_only_data(folder: Path) -> bool:
    suffixes = {Path(name).suffix for name in glob.glob("*", root_dir=folder, include_hidden=True)}
    return bool(suffixes) and suffixes.isdisjoint(_CODE_SUFFIXES)
