"""A file of receipts, with the older ones that logrotate or retention has moved aside.

What those held is folded into a base for each job, from which its chain and its summary go on. So they can be deleted.
"""

import gzip
import hashlib
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from msgspec import Struct

from indoubt.store.base import StoreError
from indoubt.store.documents import Space
from indoubt.watch.receipts import MAX_RECEIPT_BYTES
from indoubt.watch.seals import Head

FILES_PER_KEEP = 4  # so that at most a quarter more is kept than was asked for

_MOST_FILES_KNOWN = 1000
_OUR_SUFFIX = "-%Y%m%d%H%M%S"


class Rotation(Struct, omit_defaults=True):
    """One document, so that the bases and what they cover change together."""

    bases: dict[str, Head] = {}
    folded_bytes: dict[str, int] = {}  # by a file's first line, which lasts through a rename, a copy or gzip
    seen: list[str] = []  # the marks of the rotated files as they were when they were folded

    def note_folded(self, identity: str, size: int) -> None:
        self.folded_bytes = dict([*self.folded_bytes.items(), (identity, size)][-_MOST_FILES_KNOWN:])


ROTATIONS = Space("rotation", Rotation)


def list_rotated(path: Path) -> dict[str, Path]:
    """By a mark that changes if the file does, the oldest first."""
    pattern, found = re.compile(rf"{re.escape(path.name)}[.-]\d[\d_-]*(\.gz)?"), []
    with suppress(OSError):
        for each in path.parent.iterdir():
            if pattern.fullmatch(each.name):
                found.append(((status := each.stat()).st_mtime_ns, status.st_size, each))
    return {f"{modified} {size}": each for modified, size, each in sorted(found)}


@contextmanager
def open_receipts(path: Path) -> Iterator[BinaryIO | None]:
    """None if there is no such file."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except FileNotFoundError:
        yield None
    except (OSError, EOFError, zlib.error) as error:
        raise StoreError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def skip_folded(file: BinaryIO, rotation: Rotation) -> str:
    """Move past what has been folded already. Returns the file's identity."""
    identity = hashlib.sha256(file.readline(MAX_RECEIPT_BYTES)).hexdigest()[:16]
    file.seek(rotation.folded_bytes.get(identity, 0))
    return identity


def move_aside(path: Path) -> None:
    """By a rename, which loses no line that a script is appending. The next writer makes a new file."""
    target, status = path.with_name(path.name + time.strftime(_OUR_SUFFIX, time.gmtime())), path.stat()
    if not target.exists():
        path.rename(target)
        path.touch()
        path.chmod(status.st_mode)


def is_ours(path: Path) -> bool:
    """Files that logrotate has moved aside are its own to delete."""
    return bool(re.search(r"-\d{14}$", path.name))
