"""Checkpoints and scratch memory that are files, for a program in any language."""

import re
import shutil
from pathlib import Path

from indoubt.history.events import CheckpointSaved, CheckpointWrite
from indoubt.tester.contract.model import Workflow
from indoubt.tester.engine.journal import Journal


class StateFiles:
    def __init__(self, workflow: Workflow, home: Path, journal: Journal) -> None:
        self._workflow, self._home, self._journal = workflow, home, journal
        self._versions: list[dict[Path, bytes]] = [self._read()]

    def look(self) -> CheckpointWrite | None:
        """A change is seen at the worker's next event, so it has been saved by then."""
        if not self._workflow.state_files or (files := self._read()) == self._versions[-1]:
            return None
        self._versions = [self._versions[-1], files]
        numbers = [event.number for event in self._journal.events if isinstance(event, CheckpointWrite)]
        write = self._journal.record(CheckpointWrite(len(numbers) + 1, parent=max(numbers, default=None)))
        self._journal.record(CheckpointSaved(write.seq), "checkpoints")
        return write

    def damage(self, kind: str) -> None:
        if kind == "memory_loss":
            for path in [path for pattern in self._workflow.memory for path in self._home.glob(pattern)]:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
            return
        for path, content in self._versions[-1].items():
            damaged = {
                "checkpoint_stale": self._versions[0].get(path),
                "checkpoint_corrupt": content[: len(content) // 2],
                "checkpoint_newer": re.sub(
                    rb'("?(?:version|schema_version|v)"?\s*[:=]\s*"?)\d+', rb"\g<1>9999", content
                ),
            }.get(kind)
            path.unlink() if damaged is None else path.write_bytes(damaged)
        self._versions[-1] = self._read()

    def _read(self) -> dict[Path, bytes]:
        files = {}
        for path in (path for pattern in self._workflow.state_files for path in self._home.glob(pattern)):
            try:
                files[path] = path.read_bytes()
            except OSError:  # a folder, or a file that is being replaced
                continue
        return files
