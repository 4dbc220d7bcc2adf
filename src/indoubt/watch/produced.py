"""Whether a run has left the files that it is there to make. An empty backup with exit 0 is no success."""

import glob
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path


class ExpectedFiles:
    """Make it before the run. A file is fresh if it has changed since, whatever any clock says."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._before = {os.path.abspath(os.path.expanduser(each)): set[object]() for each in patterns}
        for pattern, marks in self._before.items():
            marks.update(_mark(*found) for found in _find_files(pattern))

    def find_problem(self) -> str | None:
        for pattern, marks in self._before.items():
            found = list(_find_files(pattern))
            fresh = {path: status for path, status in found if _mark(path, status) not in marks}
            if not fresh:
                return f"{pattern} was not written by this run" if found else f"{pattern} does not exist"
            if not any(status.st_size for status in fresh.values()):
                return f"{min(fresh)} is empty"
        return None


def _find_files(pattern: str) -> Iterator[tuple[str, os.stat_result]]:
    """A folder stands for the files in it."""
    for match in map(Path, [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)):
        for path in match.rglob("*") if os.path.isdir(match) else [match]:
            with suppress(OSError):
                if stat.S_ISREG((status := path.stat()).st_mode):
                    yield str(path), status


def _mark(path: str, status: os.stat_result) -> object:
    return path, status.st_ino, status.st_size, status.st_mtime_ns
