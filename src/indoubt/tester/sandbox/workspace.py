"""The folders of a lane that a run may write to. Each run starts with them as the first one did."""

import os
import shutil
import stat
from pathlib import Path

from indoubt.tester.contract.model import Contract
from indoubt.tester.runner.savepoint import Files, read_files, write_files

_EMPTIED = ("home", "tmp", "bells")


class Workspace:
    def __init__(self, folder: Path, template: "Workspace | None") -> None:
        self._folder = folder
        for name in _EMPTIED:
            if template:
                shutil.copytree(template._folder / name, folder / name, symlinks=True)
            else:
                (folder / name).mkdir()
        self.keep_present_files()

    def keep_present_files(self) -> None:
        """Libraries made them as they loaded, and a fork will not make them again."""
        self._kept = {str(path) for name in _EMPTIED for path in (self._folder / name).rglob("*")}

    def empty(self) -> None:
        for name in _EMPTIED:
            _empty_folder(str(self._folder / name), self._kept)

    def save(self) -> Files | None:
        was_project_written = any(self._folder.glob("layers/*/upper/*"))
        return None if was_project_written else read_files(self._folder, ("home", "tmp"))

    def fill(self, contract: Contract, saved: Files | None) -> None:
        if saved is not None:
            write_files(self._folder, saved)
            return
        for pattern in contract.agent.files:
            for source in contract.folder.glob(pattern):
                for file in source.rglob("*") if source.is_dir() else [source]:
                    if file.is_file():
                        target = self._folder / "home" / file.relative_to(contract.folder)
                        target.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(file, target)
                        target.chmod(file.stat().st_mode | stat.S_IWUSR)


def _empty_folder(folder: str, kept: set[str]) -> None:
    # An agent may have made its folders read-only.
    os.chmod(folder, stat.S_IRWXU)
    for entry in list(os.scandir(folder)):
        is_folder = entry.is_dir(follow_symlinks=False)
        if is_folder:
            _empty_folder(entry.path, kept)
        if entry.path not in kept:
            (os.rmdir if is_folder else os.unlink)(entry.path)
