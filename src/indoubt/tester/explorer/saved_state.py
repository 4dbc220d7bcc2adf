"""Finds the files in the project's folder that make the job a no-op, by running it without them."""

import glob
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
    """It ended by itself, with no exception, and tried no write."""
    if not isinstance(end := events[-1], RunEnd) or end.reason != "exit":
        return False
    has_failed = any(isinstance(each, Unserved) or (isinstance(each, WorkerExit) and each.error) for each in events)
    return not has_failed and not _acts(events)


def find_saved_state(setup: Setup, plan: Plan) -> list[str]:
    """Patterns for `hide`. Empty if the job does nothing without them either."""
    with closing(Pool(replace(setup, options=replace(setup.options, watcher=None)), traces_reads=True)) as pool:

        def run_without(patterns: list[str]) -> RunOutcome:
            return pool.run(replace(plan, forks=False, hidden=tuple(patterns)))

        untried, harmless = _candidates(pool, run_without([])), []
        for pattern in untried:
            events = run_without([pattern]).events
            if _acts(events):
                return [pattern]
            if is_no_op(events):  # otherwise the agent needs the file
                harmless.append(pattern)
        # Several may each be enough to stop the job, and it may read one only once another is gone.
        hidden: list[str] = []
        for pattern in harmless:
            hidden.append(pattern)
            outcome = run_without(hidden)
            if _acts(outcome.events):
                for kept in hidden[:-1]:
                    if _acts(run_without(fewer := [each for each in hidden if each != kept]).events):
                        hidden = fewer
                return sorted(hidden)
            harmless += [each for each in _candidates(pool, outcome) if each not in {*untried, *harmless}]
            del harmless[MAX_CANDIDATES:]
    return []


def _acts(events: list[AnyEvent]) -> bool:
    return any(
        (isinstance(each, Outbound) and each.role == "write")
        or (isinstance(each, LedgerEntry) and each.entry.step == "commit")
        for each in events
    )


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
