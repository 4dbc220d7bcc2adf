"""Tells whether the files are as they were at an earlier point, at which a kill has been tried already."""

import os
import stat
from collections import Counter

from indoubt.tester.boundaries.files.operations import Operation
from indoubt.tester.sandbox.workspace import Workspace

_MAX_COMPARED_BYTES = 64 * 1024


class FileStates:
    """Those of one worker. A state is a hash of what differs from its start, kept up to date file by file."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._marks: dict[str, int] = {}
        self._commits: Counter[str] = Counter()
        self._changed: set[str] = set()
        self._state = 0
        self._seen: set[int] = set()

    def note_change(self, operation: Operation) -> None:
        """Call just before it is made."""
        paths = [path for path in (operation.path, operation.source) if path]
        for path in paths:
            if path not in self._marks:
                self._marks[path] = self._mark(path)
        if operation.kind == "commit":
            self._commits[operation.path] += 1
        self._changed.update(paths)

    def is_seen(self, *, follows_call: bool) -> bool:
        """A kill at the call before, or at the start, has left the files that there are now."""
        while self._changed:
            path = self._changed.pop()
            mark = self._mark(path)
            self._state ^= self._marks[path] ^ mark
            self._marks[path] = mark
        if follows_call:
            self._seen = {self._state}
        is_seen = self._state in self._seen
        self._seen.add(self._state)
        return is_seen

    def forget_seen(self) -> None:
        self._seen.clear()

    def _mark(self, path: str) -> int:
        if self._commits[path]:
            return hash((path, self._commits[path]))
        ours = self._workspace.our_path(path)
        try:
            status = os.lstat(ours)
            if not stat.S_ISREG(status.st_mode):
                return hash((path, status.st_mode))
            if status.st_size > _MAX_COMPARED_BYTES:
                return hash((path, status.st_ino, status.st_size, status.st_mtime_ns))
            with open(ours, "rb", buffering=0) as file:
                return hash((path, file.readall()))
        except OSError:
            return hash((path, None))
