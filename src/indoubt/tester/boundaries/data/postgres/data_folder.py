"""A stopped server's files, as changes to a base. Putting them back takes time only for the pages that changed."""

import mmap
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from indoubt.tester.boundaries.data.servers import hand_over

PAGE_BYTES = 8192

_COMPARED_WHOLE_BYTES = 2**21
_POSITION_BYTES = 8  # each page begins with the position in the log of its last change


class FileChange(NamedTuple):
    name: str  # a folder's ends in a slash
    size: int | None  # None if it is gone
    pages: dict[int, bytes]  # by offset


class DataFolder:
    """A file that is as the base has it bears the time 0, so one look tells whether anything has written to it."""

    def __init__(self, base: Path, path: Path) -> None:
        self._base, self._path = str(base), str(path)
        # Nothing connects to the two templates, which are the first databases that initdb makes.
        numbers = sorted(int(name) for name in os.listdir(base / "base") if name.isdecimal())
        self._skipped = {f"base/{number}/" for number in numbers[:2]}
        self._names = {name for name, _ in _walk(self._base, set())}
        self._mapped: dict[str, mmap.mmap] = {}
        path.mkdir(0o700)
        hand_over(path)
        for name in sorted(self._names):
            self._copy_from_base(name)
        self._names = {name for name, _ in _walk(self._base, self._skipped)}

    def find_changes(self) -> list[FileChange]:
        touched = self._find_touched()
        return [
            FileChange(name, size, dict(self._differing_pages(name, size)) if size else {}) for name, size in touched
        ]

    def reset(self, changes: list[FileChange]) -> None:
        for name, size in reversed(self._find_touched()):
            if name not in self._names:
                (os.rmdir if name.endswith("/") else os.unlink)(f"{self._path}/{name}")
            elif size is None:
                self._copy_from_base(name)
            else:
                self._put_back(name, size)
        for change in changes:
            self._apply(change)

    def _find_touched(self) -> list[tuple[str, int | None]]:
        """With their sizes, in an order in which the changes could be made again."""
        found = dict(_walk(self._path, self._skipped))
        touched: list[tuple[str, int | None]] = [(name, None) for name in sorted(self._names - found.keys())[::-1]]
        for name, entry in found.items():
            if name.endswith("/") and name not in self._names:
                touched.append((name, 0))
            elif not name.endswith("/") and (status := entry.stat()).st_mtime_ns:
                touched.append((name, status.st_size))
        return touched

    def _differing_pages(self, name: str, size: int) -> Iterator[tuple[int, bytes]]:
        with open(f"{self._path}/{name}", "rb", buffering=0) as file:
            for offset in self._differing_offsets(name, file.fileno(), size):
                yield offset, os.pread(file.fileno(), PAGE_BYTES, offset)

    def _differing_offsets(self, name: str, descriptor: int, size: int) -> list[int]:
        base = self._original(name)
        shared = min(size, len(base)) // PAGE_BYTES * PAGE_BYTES
        offsets = range(0, shared, PAGE_BYTES)
        is_logged = name.rpartition("/")[2].replace(".", "").isdecimal() and f"{name}_init" not in self._names
        if shared > _COMPARED_WHOLE_BYTES and name.startswith("base/") and is_logged:
            with mmap.mmap(descriptor, shared, access=mmap.ACCESS_READ) as own:
                pairs = zip(offsets, _positions(own, shared), _positions(base, shared), strict=True)
                differing = [offset for offset, position, original in pairs if position != original]
        else:
            content = os.pread(descriptor, shared, 0)
            differing = [at for at in offsets if content[at : at + PAGE_BYTES] != base[at : at + PAGE_BYTES]]
        return [*differing, *range(shared, size, PAGE_BYTES)]

    def _put_back(self, name: str, size: int) -> None:
        base = self._original(name)
        with open(f"{self._path}/{name}", "r+b", buffering=0) as file:
            file.truncate(len(base))
            missing = range(size // PAGE_BYTES * PAGE_BYTES, len(base), PAGE_BYTES)
            for offset in {*self._differing_offsets(name, file.fileno(), min(size, len(base))), *missing}:
                os.pwrite(file.fileno(), base[offset : offset + PAGE_BYTES], offset)
            os.utime(file.fileno(), ns=(0, 0))

    def _apply(self, change: FileChange) -> None:
        path, is_folder = f"{self._path}/{change.name}", change.name.endswith("/")
        if change.size is None:
            (os.rmdir if is_folder else os.unlink)(path)
            return
        if is_folder:
            os.mkdir(path, 0o700)
        else:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
                file.truncate(change.size)
                for offset, page in change.pages.items():
                    os.pwrite(file.fileno(), page, offset)
                os.utime(file.fileno())
        hand_over(path)

    def _copy_from_base(self, name: str) -> None:
        path = f"{self._path}/{name}"
        if name.endswith("/"):
            os.mkdir(path, 0o700)
        else:
            shutil.copyfile(f"{self._base}/{name}", path)
            os.utime(path, ns=(0, 0))
        hand_over(path)

    def _original(self, name: str) -> bytes | mmap.mmap:
        if name not in self._names:
            return b""
        if name not in self._mapped:
            with open(f"{self._base}/{name}", "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size <= _COMPARED_WHOLE_BYTES:
                    return file.readall()
                self._mapped[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._mapped[name]


def _walk(root: str, skipped: set[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """A folder comes before what it holds."""
    folders = [""]
    for folder in folders:
        with os.scandir(f"{root}/{folder}") as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                name = f"{folder}{entry.name}/" if is_folder else folder + entry.name
                if name not in skipped:
                    yield name, entry
                    if is_folder:
                        folders.append(name)


def _positions(pages: bytes | mmap.mmap, size: int) -> list[int]:
    with memoryview(pages) as view:
        return view[:size].cast("Q")[:: PAGE_BYTES // _POSITION_BYTES].tolist()
