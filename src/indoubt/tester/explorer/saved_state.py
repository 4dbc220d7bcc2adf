"""Finds the files in the project's folder that keep the job from acting, by running it without them."""

import glob
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from indoubt.history.events import AnyEvent, LedgerEntry, Outbound, RunEnd, Unserved, WorkerExit
from indoubt.tester.executors.pool import Pool
from indoubt.tester.runner.plan import Plan, RunOutcome
from indoubt.tester.runner.setup import Setup
from indoubt.tester.sandbox.attempts import FileRead

MAX_CANDIDATES = 12

_CODE_SUFFIXES = {".py", ".pyc", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".go", ".so", ".pth"}
_NEVER_STATE = {
    *(".env", ".git", ".venv", "node_modules", "__pycache__", ".indoubt", ".python-version", ".npmrc"),
    *("package.json", "package-lock.json", "tsconfig.json", "pyproject.toml", "uv.lock", "indoubt.toml", "Makefile"),
}


def is_no_op(events: list[AnyEvent]) -> bool:
    return _has_ended_by_itself(events) and not _writes(events)


def find_saved_state(setup: Setup, plan: Plan) -> list[str]:
    """Patterns for `hide`. Empty if the job does no more without any file."""
    with closing(Pool(replace(setup, options=replace(setup.options, watcher=None)), traces_reads=True)) as pool:

        def run_without(patterns: list[str]) -> RunOutcome:
            return pool.run(replace(plan, forks=False, hidden=tuple(patterns)))

        def does_more(outcome: RunOutcome) -> bool:
            return bool(_writes(outcome.events) - _writes(with_all.events))

        with_all = run_without([])
        candidates, spare = _candidates(pool, with_all), []
        for pattern in candidates:
            if does_more(outcome := run_without([pattern])):
                return [pattern]
            if _has_ended_by_itself(outcome.events):  # otherwise the agent needs the file
                spare.append(pattern)
        # Several may each be enough to stop the job, and it may read one only once another is gone.
        hidden: list[str] = []
        for pattern in spare:
            hidden.append(pattern)
            if does_more(outcome := run_without(hidden)):
                for kept in hidden[:-1]:
                    if does_more(run_without(fewer := [each for each in hidden if each != kept])):
                        hidden = fewer
                return sorted(hidden)
            spare += [each for each in _candidates(pool, outcome) if each not in {*candidates, *spare}]
            del spare[MAX_CANDIDATES:]
    return []


def _has_ended_by_itself(events: list[AnyEvent]) -> bool:
    if not isinstance(end := events[-1], RunEnd) or end.reason != "exit":
        return False
    return not any(isinstance(each, Unserved) or (isinstance(each, WorkerExit) and each.error) for each in events)


def _writes(events: list[AnyEvent]) -> Counter[str]:
    writes = Counter(each.effects[0] for each in events if isinstance(each, Outbound) and each.role == "write")
    entries = (each.entry for each in events if isinstance(each, LedgerEntry))
    return writes + Counter(entry.key or "" for entry in entries if entry.step == "commit")


def _candidates(pool: Pool, outcome: RunOutcome) -> list[str]:
    """What the agent looked at in its folder, the latest first."""
    project = pool.setup.contract.folder
    patterns: dict[str, None] = {}
    for read in reversed(outcome.observations.attempts):
        if not isinstance(read, FileRead) or not (path := Path(read.path)).is_relative_to(project):
            continue
        name = path.relative_to(project)
        if not name.parts or _NEVER_STATE.intersection(name.parts) or (project / name.parts[0] / "pyvenv.cfg").exists():
            continue
        if path.is_file() and path.suffix not in _CODE_SUFFIXES and not _is_in_command(pool.setup, path):
            patterns[glob.escape(str(name))] = None
        elif read.is_listing and path.is_dir() and _holds_only_data(path):
            patterns[f"{glob.escape(str(name))}/*"] = None
    return list(patterns)[:MAX_CANDIDATES]


def _holds_only_data(folder: Path) -> bool:
    suffixes = {entry.suffix for entry in folder.iterdir()}
    return bool(suffixes) and suffixes.isdisjoint(_CODE_SUFFIXES)


def _is_in_command(setup: Setup, path: Path) -> bool:
    return str(path) == setup.program.found or path == setup.program.runtime.script
