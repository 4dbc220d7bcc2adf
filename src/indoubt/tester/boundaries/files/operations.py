"""What a trapped system call would do to one of the run's own files."""

import fcntl
import os
import re
import stat
import struct
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from indoubt.history.events import FileChange
from indoubt.tester.sandbox.supervisor import Trap
from indoubt.tester.sandbox.syscalls import FILLING_CALLS, SYNCING_CALLS
from indoubt.tester.sandbox.workspace import Workspace

_LOCK = struct.Struct("hh4xqq")
_OUTPUT_ARGUMENT = {"splice": 2, "copy_file_range": 2}
_CREATING = ("mkdir", "mkdirat", "symlink", "symlinkat", "link", "linkat")
_REMOVING = ("unlink", "unlinkat", "rmdir")
# What interpreters, package managers and shells keep for themselves.
_TOOLS_OWN = re.compile(
    r"(^|/)(__pycache__|node_modules|site-packages|\.venv|\.npm|\.pnpm-store|\.yarn|\.mypy_cache)(/|$)"
    r"|(^|/)\.cache(/(uv|pip|pypoetry|yarn|pnpm|node|node-gyp|deno|go-build|fontconfig|matplotlib|huggingface)(/|$)|$)"
    r"|^\$TMPDIR/(uv-|tsx-|pymp-|sh-thd|hsperfdata_|node-compile-cache|v8-compile-cache|data-gym-cache|\.ignored-)"
)
_TEST_OF_TMPDIR = re.compile(r"\$TMPDIR/[a-z0-9_]{8}")  # by which Python finds out whether it can write there


class Operation(NamedTuple):
    """Its paths are as the sandbox sees them."""

    kind: FileChange | Literal["open", "sync", "lock", "unlock"]
    path: str
    source: str | None = None  # of a rename or a link
    lock_type: int = fcntl.F_WRLCK
    lock_bytes: range = range(0)  # empty for a lock on the whole file
    syncs_each_write: bool = False


class Operations:
    """Reads those of one run."""

    def __init__(self, workspace: Workspace, ignored: list[str]) -> None:
        self._workspace, self._ignored = workspace, ignored
        self._folders = tuple(f"{folder}/" for folder in workspace.writable if folder != workspace.bytecode_folder)
        self._names: dict[str, str | None] = {}

    def name_of(self, path: str) -> str | None:
        """The same in every sandbox. None for a file that holds nothing of the job's."""
        if path not in self._names:
            self._names[path] = self._find_name(path)
        return self._names[path]

    def status(self, path: str) -> os.stat_result | None:
        with suppress(OSError):
            return os.lstat(self._workspace.our_path(path))
        return None

    def read(self, trap: Trap) -> Operation | None:
        """None if it changes nothing that matters."""
        if trap.name in ("sync", "syncfs"):
            return Operation("sync", "")
        if trap.paths:
            return self._read_named(trap) if any(map(self.name_of, trap.paths)) else None
        if trap.name not in FILLING_CALLS | SYNCING_CALLS and trap.name not in ("flock", "fcntl"):
            return None
        path = os.readlink(f"/proc/{trap.pid}/fd/{trap.integer(_OUTPUT_ARGUMENT.get(trap.name, 0))}")
        if not path.startswith("/") or path.endswith(" (deleted)") or self.name_of(path) is None:
            return None
        if trap.name in SYNCING_CALLS:
            return Operation("sync", path)
        if trap.name == "flock":
            return Operation("unlock" if trap.integer(1) & fcntl.LOCK_UN else "lock", path)
        if trap.name == "fcntl":
            lock_type, _, start, length = _LOCK.unpack(trap.read(trap.arguments[2], _LOCK.size))
            kind: Literal["lock", "unlock"] = "unlock" if lock_type == fcntl.F_UNLCK else "lock"
            return Operation(kind, path, None, lock_type, range(start, start + length))
        status = self.status(path)
        if status is None or not stat.S_ISREG(status.st_mode):
            return None
        return Operation("truncate" if trap.name == "ftruncate" else "write", path)

    def _read_named(self, trap: Trap) -> Operation | None:
        path, status = trap.paths[0], self.status(trap.paths[0])
        if trap.name in ("open", "openat", "creat"):
            return self._read_open(trap, path, status)
        if trap.name in _CREATING:
            return None if status else Operation("create", path, trap.paths[1] if trap.paths[1:] else None)
        if status is None:
            return None
        if trap.name.startswith("rename"):
            return Operation("rename", trap.paths[1], path)
        if trap.name in _REMOVING:
            return Operation("remove", path)
        return Operation("truncate", path) if trap.name == "truncate" else None

    def _read_open(self, trap: Trap, path: str, status: os.stat_result | None) -> Operation | None:
        flags = os.O_CREAT | os.O_TRUNC if trap.name == "creat" else trap.integer(2 if trap.name == "openat" else 1)
        is_exclusive = flags & os.O_EXCL and flags & os.O_NOFOLLOW
        if is_exclusive and _TEST_OF_TMPDIR.fullmatch(self.name_of(path) or ""):
            self._names[path] = None
            return None
        syncs = bool(flags & os.O_DSYNC)
        if status is None:
            return Operation("create", path, syncs_each_write=syncs) if flags & os.O_CREAT else None
        if flags & os.O_TRUNC and status.st_size:
            return Operation("truncate", path, syncs_each_write=syncs)
        return Operation("open", path, syncs_each_write=True) if syncs else None

    def _find_name(self, path: str) -> str | None:
        workspace = self._workspace
        if not f"{path}/".startswith(self._folders):
            return None
        name = workspace.describe(path)
        for folder, label in ((workspace.home, "~"), (workspace.temporary, "$TMPDIR")):
            if path.startswith(f"{folder}/"):
                name = label + path.removeprefix(folder)
        spellings = (name, workspace.real_path(path))
        if _TOOLS_OWN.search(name) or any(
            fnmatchcase(each, pattern) for each in spellings for pattern in self._ignored
        ):
            return None
        return os.fsencode(name).decode(errors="backslashreplace")
