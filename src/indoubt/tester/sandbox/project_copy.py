"""What goes into a run's copy of the project, where there is no overlay.

The copy stands at the project's own path under a folder of the sandbox, so `../shared` leads where it should. What is
large, or is a dependency, or lies beside the project, is only linked to: it can be read, and a write to it is refused.
"""

import os
from dataclasses import dataclass, field
from typing import Literal

MAX_COPIED_ENTRIES = 5_000
MAX_COPIED_BYTES = 64 * 2**20
MAX_COPIED_FILE_BYTES = 2**20
MAX_NEIGHBOURS = 500  # in a folder above the project

Kind = Literal["folder", "copy", "link"]

_DEPENDENCIES = ("node_modules", ".git")
_LEFT_OUT = ("__pycache__", ".indoubt")


@dataclass
class CopyPlan:
    """By absolute path, with "" for the root."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    children: dict[str, list[str]] = field(default_factory=dict)

    def holds(self, path: str) -> bool:
        if path in self.kinds:
            return self.kinds[path] != "link"
        return path.rpartition("/")[0] in self.children


def plan_copy(project: str, must_copy: tuple[str, ...], left_out: str) -> CopyPlan:
    """Breadth first, so that what is past the limits is what lies deepest."""
    project = project.rstrip("/")
    plan, room_bytes = CopyPlan(), MAX_COPIED_BYTES
    needed = {path.rsplit("/", up)[0] for path in (project, *must_copy) for up in range(path.count("/") + 1)}
    wanted_folders = {path.rpartition("/")[0] for path in must_copy}
    device = os.stat(project or "/").st_dev
    folders = [("", project == "")]
    for folder, is_source in folders:
        entries = _entries(folder, is_limited=not (folder + "/").startswith(project + "/"))
        names = entries.keys() | {path for path in needed if path and path.rpartition("/")[0] == folder}
        plan.children[folder] = []
        for path in sorted(names - {left_out}):
            if os.path.basename(path) in _LEFT_OUT and path not in needed:
                continue
            try:
                status, is_folder = os.lstat(path), os.path.isdir(path) and not os.path.islink(path)
            except OSError:
                continue
            has_room = len(plan.kinds) < MAX_COPIED_ENTRIES and status.st_dev == device
            is_small = status.st_size <= min(MAX_COPIED_FILE_BYTES, room_bytes)
            kind: Kind = "link"
            if is_folder:
                holds_source = path == project or (is_source and has_room and not _is_dependency(path))
                if holds_source or path in needed:
                    kind = "folder"
                    folders.append((path, holds_source))
            elif path in needed or (is_small and ((is_source and has_room) or folder in wanted_folders)):
                kind = "copy" if os.path.islink(path) or (os.path.isfile(path) and os.access(path, os.R_OK)) else "link"
                room_bytes -= status.st_size
            plan.kinds[path] = kind
            plan.children[folder].append(os.path.basename(path))
    return plan


def _entries(folder: str, *, is_limited: bool) -> dict[str, None]:
    try:
        names = os.listdir(folder or "/")
    except OSError:
        return {}
    return {} if is_limited and len(names) > MAX_NEIGHBOURS else dict.fromkeys(f"{folder}/{name}" for name in names)


def _is_dependency(folder: str) -> bool:
    return os.path.basename(folder) in _DEPENDENCIES or os.path.exists(f"{folder}/pyvenv.cfg")
