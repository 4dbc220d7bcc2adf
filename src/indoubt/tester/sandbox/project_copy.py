"""What goes into a run's copy of the project, where there is no overlay.

The copy stands at the project's own path under a folder of the sandbox, so `../shared` leads where it should. The
project's own files are all copied, because a program that lists them would skip a link. Its dependencies, and what lies
beside it, are only linked to: they can be read, and are copied once a run has tried to write to them.
"""

import os
import stat
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from indoubt.tester.errors import CannotStartError
from indoubt.tester.sandbox.paths import is_within, with_parents

MAX_COPIED_ENTRIES = 200_000
MAX_COPIED_BYTES = 2 * 2**30
MAX_NEIGHBOURS = 2_000  # in a folder above the project

Kind = Literal["folder", "copy", "link"]

_DEPENDENCIES = ("node_modules", ".git")
_MARKS_OF_DEPENDENCIES = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_LEFT_OUT = ("__pycache__", ".indoubt")


@dataclass
class CopyPlan:
    """By absolute path, with "" for the root."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    children: dict[str, list[str]] = field(default_factory=dict)
    size_bytes: int = 0

    def holds(self, path: str) -> bool:
        if path in self.kinds:
            return self.kinds[path] != "link"
        return path.rpartition("/")[0] in self.children


def plan_copy(project: str, must_copy: tuple[str, ...], left_out: set[str]) -> CopyPlan:
    project = project.rstrip("/")
    plan = CopyPlan()
    needed = {each for path in (project, *must_copy) for each in with_parents(path)}
    weights: Counter[str] = Counter()  # by each entry of the project, its share of the limits
    folders = [("", project == "")]
    for folder, is_source in folders:
        paths = _entries(folder, is_limited=not is_within(folder, project))
        paths |= {path for path in needed if path and path.rpartition("/")[0] == folder}
        plan.children[folder] = []
        for path in sorted(paths - left_out):
            name, status = os.path.basename(path), _status(path)
            if status is None or (name in _LEFT_OUT and path not in needed):
                continue
            kind: Kind = "link"
            if stat.S_ISDIR(status.st_mode):
                holds_source = path == project or (is_source and not _is_dependency(path))
                if holds_source or path in needed:
                    kind = "folder"
                    folders.append((path, holds_source))
            elif (is_source or path in needed) and _can_copy(path, status):
                kind = "copy"
            plan.kinds[path] = kind
            plan.children[folder].append(name)
            size = status.st_size if kind == "copy" else 0
            plan.size_bytes += size
            weights[path.removeprefix(project + "/").partition("/")[0]] += size + MAX_COPIED_BYTES // MAX_COPIED_ENTRIES
            if len(plan.kinds) > MAX_COPIED_ENTRIES or plan.size_bytes > MAX_COPIED_BYTES:
                raise CannotStartError(
                    f"each run needs a copy of {project or '/'}, which is over the limit of {MAX_COPIED_ENTRIES:,} "
                    f"files or {MAX_COPIED_BYTES // 2**30} GiB. To leave out what the agent does not need, add under "
                    f'[agent]:\n  hide = ["{weights.most_common(1)[0][0]}"]'
                )
    return plan


def _entries(folder: str, *, is_limited: bool) -> set[str]:
    try:
        names = os.listdir(folder or "/")
    except OSError:
        return set()
    return set() if is_limited and len(names) > MAX_NEIGHBOURS else {f"{folder}/{name}" for name in names}


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _can_copy(path: str, status: os.stat_result) -> bool:
    return stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK))


def _is_dependency(folder: str) -> bool:
    is_marked = any(os.path.exists(f"{folder}/{mark}") for mark in _MARKS_OF_DEPENDENCIES)
    return is_marked or os.path.basename(folder) in _DEPENDENCIES
