"""What of a worker's files has reached the disk, and so is left when the machine is lost.

A file's content is safe once the file is synced. Its name is safe once the file, or its folder, is synced.
"""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from indoubt.tester.boundaries.files.operations import Operation
from indoubt.tester.sandbox.workspace import Workspace


@dataclass
class _File:
    synced: bytes
    mode: int = 0o644
    is_always_synced: bool = False


class Unsynced:
    """What earlier workers wrote counts as safe."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._now: dict[str, _File | None] = {}
        self._on_disk: dict[str, _File | None] = {}

    def note(self, operation: Operation) -> None:
        """Call just before it is done."""
        path, source = operation.path, operation.source
        if operation.kind == "sync":
            self._sync(path)
            return
        for name in filter(None, (path, source)):
            if name not in self._now:
                self._now[name] = self._on_disk[name] = self._read(name)
        if source is not None:
            self._now[path] = self._now[source]
        elif operation.kind != "remove":
            file = self._now[path] = self._now[path] or _File(b"")
            file.is_always_synced |= operation.syncs_each_write
        if operation.kind in ("remove", "rename"):
            self._now[source or path] = None

    def lose(self) -> None:
        for path, file in self._now.items():
            if file is not None and file.is_always_synced:
                self._sync(path)
        for path, file in self._on_disk.items():
            ours, found = Path(self._workspace.our_path(path)), self._read(path)
            with suppress(OSError):  # its folder is gone too, or it is a folder
                if found is not None and (file is None or file.synced != found.synced):
                    ours.unlink()
                if file is not None and not os.path.lexists(ours):
                    ours.write_bytes(file.synced)
                    ours.chmod(file.mode)

    def _sync(self, synced: str) -> None:
        """An empty path is the whole disk."""
        for path, file in self._now.items():
            if synced in ("", path) and file is not None and (found := self._read(path)):
                file.synced, file.mode = found.synced, found.mode
            if synced in ("", path, os.path.dirname(path)):
                self._on_disk[path] = file

    def _read(self, path: str) -> _File | None:
        ours = Path(self._workspace.our_path(path))
        with suppress(OSError):
            if stat.S_ISREG(mode := ours.lstat().st_mode):
                return _File(ours.read_bytes(), stat.S_IMODE(mode))
        return None
