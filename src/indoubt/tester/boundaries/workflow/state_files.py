"""Checkpoints and scratch memory that are files, for a program in any language."""

import re
from pathlib import Path

from indoubt.tester.contract.model import Workflow
from indoubt.tester.sandbox.workspace import Workspace, remove

_VERSION = re.compile(rb'("?(?:version|schema_version|v)"?\s*[:=]\s*"?)\d+')


class StateFiles:
    """The last two versions of the files. One that the run has never changed is part of the project, and no state."""

    def __init__(self, workflow: Workflow, workspace: Workspace) -> None:
        self._workflow, self._workspace = workflow, workspace
        self._at_start = self._previous = self._newest = self._read()

    def has_changed(self) -> bool:
        if not self._workflow.state_files or (files := self._read()) == self._newest:
            return False
        self._previous, self._newest = self._newest, files
        return True

    def damage(self, kind: str) -> bool:
        """Whether that changed anything."""
        if kind == "memory_loss":
            paths = self._workspace.find(self._workflow.memory)
            for path in paths:
                remove(str(path))
            return bool(paths)
        before = self._newest = self._read()
        for path, content in before.items():
            if content != self._at_start.get(path) and (damaged := self._damaged(kind, path, content)) != content:
                path.unlink()
                if damaged is not None:
                    path.write_bytes(damaged)
        self._newest = self._read()
        return self._newest != before

    def _damaged(self, kind: str, path: Path, content: bytes) -> bytes | None:
        if kind == "checkpoint_stale":
            return self._previous.get(path)
        if kind == "checkpoint_corrupt":
            return content[: len(content) // 2]
        return _VERSION.sub(rb"\g<1>9999", content) if kind == "checkpoint_newer" else None

    def _read(self) -> dict[Path, bytes]:
        files = {}
        for path in self._workspace.find(self._workflow.state_files):
            try:
                files[path] = path.read_bytes()
            except OSError:  # a folder, or a file that is being replaced
                continue
        return files
