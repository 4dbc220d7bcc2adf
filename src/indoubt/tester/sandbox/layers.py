"""Folders that a run may change. Each can list what has changed in it, and put that back.

Names are relative to the layer, and start with a slash. No link is ever followed, since one may lead to a real file.
"""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress

from indoubt.tester.sandbox.paths import with_parents
from indoubt.tester.sandbox.project_copy import CopyPlan

MAX_RESTORED_BYTES = 16 * 2**20

Change = tuple[str, os.stat_result | None]  # None for what was deleted


class CannotResetError(Exception):
    """A new sandbox is quicker than putting this one's files back."""


class Layer:
    """A folder that starts empty."""

    def __init__(self, seen: str, path: str, scanned: str | None = None) -> None:
        """The sandbox has it at `seen`, and we at `path`. Its changes show in `scanned`."""
        self.seen, self.path, self._scanned = seen, path, scanned or path
        self._untouched: dict[str, tuple[int, ...]] = {}

    def find_changes(self, *, unlocks: bool = False) -> list[Change]:
        """A folder comes before what it holds."""
        changes: list[Change] = []
        folders = [""]
        for folder in folders:
            with os.scandir(self._scanned + folder) as listing:
                entries = {entry.name: entry.stat(follow_symlinks=False) for entry in listing}
            deleted = self._deleted_from(folder, entries)
            changes += [(f"{folder}/{leaf}", None) for leaf in deleted]
            for leaf in entries.keys() - deleted:
                name, status = f"{folder}/{leaf}", entries[leaf]
                is_untouched = self._is_untouched(name, status)
                if not is_untouched:
                    changes.append((name, status))
                if stat.S_ISDIR(status.st_mode) and (not is_untouched or self._may_hold_changes(name)):
                    folders.append(name)
                    if unlocks and ~status.st_mode & stat.S_IRWXU:  # an agent may have made its folders read-only
                        os.chmod(self.path + name, status.st_mode | stat.S_IRWXU)
        return changes

    def reset(self) -> None:
        os.chmod(self.path, 0o755)
        changes = self.find_changes(unlocks=True)
        for name, status in reversed(changes):
            if status is not None and not stat.S_ISDIR(status.st_mode):
                os.unlink(self.path + name)
            elif status is not None and not self._was_folder(name):
                os.rmdir(self.path + name)
        for name, _ in changes:
            self._restore(name)

    def _deleted_from(self, folder: str, entries: dict[str, os.stat_result]) -> set[str]:
        return set()

    def _may_hold_changes(self, folder: str) -> bool:
        return True

    def _is_untouched(self, name: str, status: os.stat_result) -> bool:
        return self._untouched.get(name) == _signature(status)

    def _was_folder(self, name: str) -> bool:
        return name in self._untouched and stat.S_ISDIR(self._untouched[name][0])

    def _restore(self, name: str) -> None:
        pass

    def _remember(self, name: str) -> None:
        self._untouched[name] = _signature(os.lstat(self._scanned + name))


class OverlayLayer(Layer):
    """A real folder, seen through the kernel's overlay."""

    def _deleted_from(self, folder: str, entries: dict[str, os.stat_result]) -> set[str]:
        if folder and self._was_folder(folder) and _is_replacement(self._scanned + folder):
            raise CannotResetError
        return {leaf for leaf, status in entries.items() if stat.S_ISCHR(status.st_mode) and not status.st_rdev}

    def _is_untouched(self, name: str, status: os.stat_result) -> bool:
        if name not in self._untouched and stat.S_ISDIR(status.st_mode):
            # The kernel copies a folder as soon as anything in it changes.
            with suppress(OSError):
                if stat.S_ISDIR((original := os.lstat(self.seen + name)).st_mode):
                    self._untouched[name] = _signature(original)
        return super()._is_untouched(name, status)

    def _restore(self, name: str) -> None:
        if not os.path.lexists(self.seen + name):
            return
        original = os.lstat(self.seen + name)
        is_plain = stat.S_ISREG(original.st_mode) or stat.S_ISLNK(original.st_mode)
        if not is_plain or original.st_size > MAX_RESTORED_BYTES:
            raise CannotResetError
        shutil.copy2(self.seen + name, self.path + name, follow_symlinks=False)
        self._remember(name)


class CopyLayer(Layer):
    """The machine's root, with the project copied and the rest linked."""

    def __init__(self, seen: str, path: str, plan: CopyPlan, *, is_told_of_writes: bool) -> None:
        super().__init__(seen, path)
        self._plan = plan
        self._above_writes: set[str] = set()
        self._written_folders = set() if is_told_of_writes else {""}  # in which anything may have changed
        self._restore_all("", plan.children[""])

    def note_write(self, name: str) -> None:
        if name in self._plan.children:
            self._written_folders.add(name)
        while name := name.rpartition("/")[0]:
            if name in self._plan.children:
                self._above_writes.add(name)

    def _may_hold_changes(self, folder: str) -> bool:
        return folder in self._above_writes or not self._written_folders.isdisjoint(with_parents(folder))

    def _deleted_from(self, folder: str, entries: dict[str, os.stat_result]) -> set[str]:
        return {leaf for leaf in self._plan.children.get(folder, ()) if leaf not in entries}

    def _restore(self, name: str) -> None:
        kind, target = self._plan.kinds.get(name), self.path + name
        if kind is None or (kind != "folder" and os.path.lexists(target)):
            return
        with suppress(FileNotFoundError):  # the user has removed it since the check began
            if kind == "link":
                os.symlink(name, target)
            elif kind == "copy":
                shutil.copy2(name, target, follow_symlinks=False)
            else:
                if not os.path.isdir(target):
                    os.mkdir(target)
                    self._restore_all(name, self._plan.children[name])
                os.chmod(target, os.stat(name).st_mode | stat.S_IRWXU)
            self._remember(name)

    def _restore_all(self, folder: str, leaves: Iterable[str]) -> None:
        for leaf in leaves:
            self._restore(f"{folder}/{leaf}")


def _signature(status: os.stat_result) -> tuple[int, ...]:
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode | stat.S_IRWXU,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_replacement(folder: str) -> bool:
    """Whether it was made, or moved, in the place of a real folder, whose files it then hides."""
    return any(name.endswith(("overlay.opaque", "overlay.redirect")) for name in os.listxattr(folder))
