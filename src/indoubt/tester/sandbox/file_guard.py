"""Lets a run change only what is private to it, and names every other attempt."""

import errno
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from indoubt.tester.sandbox.attempts import Attempt, FileRead, MovedFolder, PrivateWrite, RefusedWrite
from indoubt.tester.sandbox.paths import is_within
from indoubt.tester.sandbox.spec import SandboxSpec
from indoubt.tester.sandbox.supervisor import Trap
from indoubt.tester.sandbox.syscalls import WRITING_FLAGS
from indoubt.tester.sandbox.workspace import Workspace

Needs = Literal["anything", "nothing_there", "something_there", "link_source", "look"]

_CURRENT_FOLDER, _DO_NOT_FOLLOW, _FOLLOW = -100, 0x100, 0x400
_MAX_LINKS = 40
_FLAGS_KEPT = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_TRUNC
# Devices that keep nothing, and a process's own settings.
_HARMLESS = re.compile(r"/dev/(null|zero|full|u?random|tty|ptmx|pts/\w+|nvidia[\w/-]*)|/proc/\d+/.*")
# Semaphores and shared memory with random names. Libraries can make them nowhere else.
_SHARED_MEMORY = re.compile(r"/dev/shm/(sem\.|psm_|pym-|torch_)[^/]*")
# Caches that programs do without.
_NEVER_MISSED = re.compile(r"/__pycache__(/|$)|^/tmp/hsperfdata_")


class _Target(NamedTuple):
    """Where among a call's arguments one path is."""

    folder: int | None
    path: int | None
    needs: Needs
    follows: bool = False
    flags: int | None = None  # the argument that can say otherwise


def _calls(names: str, *targets: _Target) -> dict[str, tuple[_Target, ...]]:
    return dict.fromkeys(names.split(), targets)


_TARGETS = {
    **_calls("creat", _Target(None, 0, "anything", True)),
    **_calls("mkdir mknod", _Target(None, 0, "nothing_there")),
    **_calls("mkdirat mknodat", _Target(0, 1, "nothing_there")),
    **_calls("unlink rmdir lchown lsetxattr lremovexattr", _Target(None, 0, "something_there")),
    **_calls("unlinkat", _Target(0, 1, "something_there")),
    **_calls("rename", _Target(None, 0, "something_there"), _Target(None, 1, "anything")),
    **_calls("renameat renameat2", _Target(0, 1, "something_there"), _Target(2, 3, "anything")),
    **_calls("link", _Target(None, 1, "nothing_there"), _Target(None, 0, "link_source")),
    **_calls("linkat", _Target(2, 3, "nothing_there"), _Target(0, 1, "link_source", False, 4)),
    **_calls("symlink", _Target(None, 1, "nothing_there")),
    **_calls("symlinkat", _Target(1, 2, "nothing_there")),
    **_calls("truncate chmod chown utime utimes setxattr removexattr", _Target(None, 0, "something_there", True)),
    **_calls("fchmod fchown fsetxattr fremovexattr", _Target(0, None, "something_there")),
    **_calls("fchmodat futimesat", _Target(0, 1, "something_there", True)),
    **_calls("fchmodat2 utimensat", _Target(0, 1, "something_there", True, 3)),
    **_calls("fchownat", _Target(0, 1, "something_there", True, 4)),
    **_calls("stat lstat access", _Target(None, 0, "look")),
    **_calls("newfstatat statx faccessat faccessat2", _Target(0, 1, "look")),
}


class FileGuard:
    """Decides on each trapped call that names a file. It sees paths as the sandbox does."""

    def __init__(self, spec: SandboxSpec, root: int, workspace: Workspace, report: Callable[[Attempt], None]) -> None:
        self._spec, self._root, self._workspace, self._report = spec, root, workspace, report
        self._private = tuple(folder + os.sep for folder in workspace.writable)
        self._outside_layers = tuple(folder + os.sep for folder in spec.outside_layers)
        self._shared_memory: set[str] = set()
        self._own = tuple(folder for folder in self._private if folder not in self._outside_layers)

    def decide(self, trap: Trap) -> int:
        if trap.name in ("open", "openat"):
            return self._decide_open(trap)
        for target in _TARGETS[trap.name]:
            follows = target.follows
            if target.flags is not None and trap.integer(target.flags) & (_DO_NOT_FOLLOW | _FOLLOW):
                follows = not follows
            given = self._given_path(trap, target.folder, target.path)
            if target.needs == "look":
                self._report_read(trap.pid, given, is_listing=False)
                return 0
            path = self.resolve(trap.pid, given, follows=follows)
            if self._is_ignored(path):
                trap.result = 0
                return 0
            if error := self.check(given, path, target.needs):
                return error
            trap.paths.append(path)
            if trap.name.startswith("rename") and target.needs == "something_there":
                self._note_move(path)
        return 0

    def check(self, given: str, path: str, needs: Needs) -> int:
        """`path` is what `given` resolves to."""
        if not given.startswith("/") or _HARMLESS.fullmatch(path):  # the first is a pipe or a socket
            return 0
        if (path + os.sep).startswith(self._own):
            self._workspace.note_write(path)
            return 0
        status = self._status(path)
        if path in self._shared_memory or (status is None and _SHARED_MEMORY.fullmatch(path)):
            self._shared_memory.add(path)
            return 0
        if status is None and needs == "something_there" and path.endswith(" (deleted)"):  # open, and with no name
            return 0
        # What would have failed anyway fails in the same way, and is no attempt.
        if needs == "nothing_there" and status is not None:
            return errno.EEXIST
        if status is None and (needs in ("something_there", "link_source") or not self._has_parent(path)):
            return errno.ENOENT
        if needs == "link_source":  # a write to the new name would change the file
            return errno.EXDEV
        is_cache = _NEVER_MISSED.search(path) is not None
        if (path + os.sep).startswith(self._outside_layers):
            if not is_cache:
                self._report(PrivateWrite(path))
            return 0
        if not is_cache:
            self._report(RefusedWrite(path, given.startswith(self._workspace.seen_folder + os.sep)))
        return errno.EROFS

    def remove_shared_memory(self) -> None:
        """A killed worker leaves it behind."""
        while self._shared_memory:
            with suppress(OSError):
                os.unlink(self._shared_memory.pop())

    def absolute(self, pid: int, path: str) -> str:
        return path if path.startswith("/") else os.path.join(os.readlink(f"/proc/{pid}/cwd"), path)

    def resolve(self, pid: int, path: str, *, follows: bool) -> str:
        """As the kernel would for that process. `os.path.realpath` would follow links out of the sandbox."""
        # Mount points and our own folders are no links, and most paths start with one.
        known = next((folder for folder in self._private if path.startswith(folder)), "")
        resolved, parts, links = known.rstrip("/"), path[len(known) :].split("/")[::-1], 0
        while parts:
            part = parts.pop()
            if part == "..":
                resolved = resolved.rpartition("/")[0]
            elif resolved == "/proc" and part in ("self", "thread-self"):
                resolved = f"/proc/{pid}"
            elif part not in ("", "."):
                link = self._read_link(f"{resolved}/{part}") if (parts or follows) and links < _MAX_LINKS else None
                if link is None:
                    resolved = f"{resolved}/{part}"
                else:
                    links += 1
                    parts += link.split("/")[::-1]
                    resolved = "" if link.startswith("/") else resolved
        return resolved or "/"

    def _decide_open(self, trap: Trap) -> int:
        folder, path, flags = (0, 1, trap.integer(2)) if trap.name == "openat" else (None, 0, trap.integer(1))
        given = self._given_path(trap, folder, path)
        if self._spec.traces_reads:
            self._report_read(trap.pid, given, is_listing=bool(flags & os.O_DIRECTORY))
        if not flags & WRITING_FLAGS:
            return 0
        is_exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        needs: Needs = "anything" if flags & os.O_CREAT else "something_there"
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            given, needs = os.path.join(given, "an unnamed file"), "anything"
        resolved = self.resolve(trap.pid, given, follows=not (is_exclusive or flags & os.O_NOFOLLOW))
        if self._is_ignored(resolved):
            self._discard_open(trap, resolved, flags)
            return 0
        trap.paths.append(resolved)
        return self.check(given, resolved, "nothing_there" if is_exclusive else needs)

    def _note_move(self, path: str) -> None:
        is_overlaid = not self._spec.copies_project and path.startswith(self._spec.project + os.sep)
        if is_overlaid and os.path.isdir(path) and not os.path.islink(path):
            self._report(MovedFolder(path))

    def _report_read(self, pid: int, given: str, *, is_listing: bool) -> None:
        if "/site-packages/" in given or "/node_modules/" in given:  # most reads, and never saved state
            return
        path, workspace = self.resolve(pid, given, follows=False), self._workspace
        is_in_view = is_within(path, workspace.workdir)
        if is_in_view or not path.startswith(f"{self._spec.scratch}/") or path != workspace.real_path(path):
            self._report(FileRead(workspace.real_path(path), is_listing, is_in_view))

    def _is_ignored(self, path: str) -> bool:
        patterns = self._spec.ignored_writes
        return any(fnmatchcase(path, pattern) for pattern in patterns) and not path.startswith(self._own)

    def _discard_open(self, trap: Trap, path: str, flags: int) -> None:
        """The caller gets a file of the run's own, which it can write to and lock, and cannot find by that name."""
        own = os.open(self._workspace.stand_in_file(path), flags & _FLAGS_KEPT | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            trap.result = trap.give(own, flags & os.O_CLOEXEC)
        finally:
            os.close(own)

    def _given_path(self, trap: Trap, folder: int | None, position: int | None) -> str:
        path = "" if position is None else trap.read_path(trap.arguments[position])
        descriptor = _CURRENT_FOLDER if folder is None else trap.integer(folder)
        if descriptor == _CURRENT_FOLDER or path.startswith("/"):
            return self.absolute(trap.pid, path)
        base = os.readlink(f"/proc/{trap.pid}/fd/{descriptor}")
        return os.path.join(base, path) if path else base

    def _read_link(self, path: str) -> str | None:
        try:
            return os.readlink(path[1:], dir_fd=self._root)
        except OSError:
            return None

    def _status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(path[1:] or ".", dir_fd=self._root)
        except OSError:
            return None

    def _has_parent(self, path: str) -> bool:
        status = self._status(os.path.dirname(path))
        return status is not None and stat.S_ISDIR(status.st_mode)
