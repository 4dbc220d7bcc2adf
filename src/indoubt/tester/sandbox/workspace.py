"""All the files that a sandbox's runs may change: a home, a temporary folder, the project, and any outside layers."""

import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from indoubt.tester.errors import CannotStartError
from indoubt.tester.sandbox.layers import CannotResetError, CopyLayer, Layer, OverlayLayer
from indoubt.tester.sandbox.paths import is_within
from indoubt.tester.sandbox.spec import SandboxSpec

MAX_SAVED_BYTES = 4 * 2**20


class SavedFile(NamedTuple):
    """One change to the files with which a run starts."""

    path: str  # as the sandbox sees it
    mode: int = 0  # 0 for what was deleted
    modified_ns: int = 0
    content: bytes = b""


class Workspace:
    """Paths come in three kinds: real ones, those that the sandbox sees, and ours to what it sees."""

    def __init__(self, spec: SandboxSpec, folder: Path) -> None:
        self._spec, self._folder = spec, str(folder)
        self.own_folder = folder
        # With namespaces all sandboxes look alike, so a fork server and a savepoint serve in any.
        self.seen_folder = str(spec.scratch / "run") if spec.has_namespaces else str(folder)
        self.looks_like_others = spec.has_namespaces
        self.bytecode_folder = str(spec.scratch / "bytecode")
        self.home, self.temporary = f"{self.seen_folder}/home", f"{self.seen_folder}/tmp"
        self.writable = [self.seen_folder, self.bytecode_folder, *sorted(spec.overlays, reverse=True)]
        self.initial: list[SavedFile] = []  # libraries made them as they loaded, and a fork will not make them again
        self._copy_root = f"{self.seen_folder}/root" if spec.copies_project else ""
        self.workdir = self.in_view(spec.project)
        self._sandbox_root = ""
        self._has_been_used = False
        self._copy: CopyLayer | None = None
        for name in ("home", "tmp", "root"):
            (folder / name).mkdir()
        for number in range(len(spec.overlays)):
            (folder / f"upper-{number}").mkdir()
            (folder / f"work-{number}").mkdir()
        self._layers = [Layer(seen, self.our_path(seen)) for seen in (self.home, self.temporary)]
        if spec.copies_project:
            path = self.our_path(self._copy_root)
            self._copy = CopyLayer(self._copy_root, path, spec.copy_plan, is_told_of_writes=spec.has_filter)
            self._layers.append(self._copy)

    def attach(self, init_pid: int) -> None:
        """Call once the overlays are mounted."""
        self._sandbox_root = f"/proc/{init_pid}/root"
        for number, seen in enumerate(self._spec.overlays):
            self._layers.append(OverlayLayer(seen, self.our_path(seen), f"{self._folder}/upper-{number}"))

    def in_view(self, real: str) -> str:
        """Where the sandbox has its private view of a path of the project. Any other stays as it is."""
        return self._copy_root + real if is_within(real, self._spec.project) else real

    def as_linked(self, real: str) -> str:
        """A way to any real path by which a write to it can be made private."""
        return real if self._spec.has_namespaces else self._copy_root + real

    def real_path(self, seen: str) -> str:
        return seen.removeprefix(self._copy_root)

    def describe(self, seen: str) -> str:
        """For a report: relative to the project, if it is in it."""
        return self.real_path(seen).removeprefix(self._spec.project + os.sep)

    def our_path(self, seen: str) -> str:
        """To an overlay it leads through /proc, which SQLite and `realpath` would resolve to the real file."""
        if is_within(seen, self.seen_folder):
            return self._folder + seen[len(self.seen_folder) :]
        return self._sandbox_root + seen

    def stand_in_file(self, path: str) -> str:
        """Our path to the file that takes the ignored writes to this one."""
        return f"{self._folder}/tmp/.ignored-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"

    def note_write(self, seen: str) -> None:
        """Call for each change to the view, so that a large copy need not be searched whole."""
        if self._copy is not None and seen.startswith(self._copy_root):
            self._copy.note_write(self.real_path(seen))

    def find(self, patterns: Iterable[str]) -> list[Path]:
        """Matches in the run's view of the project, leaving out any that a link leads to."""
        view = Path(self.our_path(self.workdir))
        matches = (path for pattern in patterns for path in view.glob(pattern))
        found = [path for path in matches if not any(_is_link_within(view, each) for each in path.parents)]
        for path in found:  # the caller may change it
            self.note_write(f"{self.workdir}/{path.relative_to(view)}")
        return found

    def list_changes(self) -> list[tuple[str, os.stat_result]]:
        """Without what was deleted."""
        with suppress(OSError, CannotResetError):
            changes = ((layer.seen + name, status) for layer in self._layers for name, status in layer.find_changes())
            return [(path, status) for path, status in changes if status is not None]
        return []

    def changed_project_files(self) -> list[str]:
        """Those that the project had already, relative to it."""
        files = (path for path, status in self.list_changes() if stat.S_ISREG(status.st_mode))
        own = (self.real_path(path) for path in files if path.startswith(self.workdir + os.sep))
        return sorted(self.describe(path) for path in own if os.path.isfile(path) and os.path.getsize(path))

    def reset(
        self, saved: list[SavedFile] | None = None, hidden: Iterable[str] = (), seeded: Iterable[SavedFile] = ()
    ) -> None:
        """Raises CannotResetError, but never the first time. The seeded files' paths are relative to the project."""
        try:
            for layer in self._layers if self._has_been_used else ():
                layer.reset()
        except OSError as error:
            raise CannotResetError from error
        self._has_been_used = True
        try:
            self._apply(self.initial if saved is None else saved)
            for path in self.find(hidden if saved is None else ()):
                remove(str(path))
            self._apply([file._replace(path=self.workdir + file.path) for file in seeded if saved is None])
        except OSError as error:
            name = self.describe(str(error.filename).removeprefix(self._sandbox_root))
            raise CannotStartError(f"its files could not be set up: {name}: {error.strerror}") from None

    def save(self, room_bytes: int = MAX_SAVED_BYTES, keeps: Callable[[str], object] = bool) -> list[SavedFile] | None:
        """None if the changes cannot be made again exactly as they are."""
        saved = []
        try:
            for layer in self._layers:
                for name, status in layer.find_changes():
                    if not keeps(layer.seen + name):
                        continue
                    if status is None:
                        saved.append(SavedFile(layer.seen + name))
                    elif stat.S_ISDIR(status.st_mode):
                        saved.append(SavedFile(layer.seen + name, status.st_mode, status.st_mtime_ns))
                    elif stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and status.st_size <= room_bytes:
                        room_bytes -= status.st_size
                        content = Path(layer.path + name).read_bytes()
                        saved.append(SavedFile(layer.seen + name, status.st_mode, status.st_mtime_ns, content))
                    else:
                        return None
        except OSError, CannotResetError:
            return None
        return saved

    def save_project(self, room_bytes: int) -> list[SavedFile] | None:
        """As `reset` takes seeded files."""
        if (saved := self.save(room_bytes)) is None:
            return None
        own = (file for file in saved if file.path.startswith(self.workdir + os.sep))
        return [file._replace(path=file.path.removeprefix(self.workdir)) for file in own]

    def _apply(self, saved: list[SavedFile]) -> None:
        for file in saved:
            path = self.our_path(file.path)
            self.note_write(file.path)
            if not (stat.S_ISDIR(file.mode) and _is_folder(path)):
                remove(path)
                if stat.S_ISDIR(file.mode):
                    os.mkdir(path)
                elif file.mode:
                    Path(path).write_bytes(file.content)
        for file in reversed(saved):
            if file.mode:
                os.utime(self.our_path(file.path), ns=(file.modified_ns, file.modified_ns))
                os.chmod(self.our_path(file.path), stat.S_IMODE(file.mode))


def remove(path: str) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_link_within(view: Path, path: Path) -> bool:
    return path != view and path.is_relative_to(view) and path.is_symlink()
