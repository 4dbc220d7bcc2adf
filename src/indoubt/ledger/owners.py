"""Whether the process behind an attempt is known to be dead, so that a restart need not sit out its lease.

A process id proves nothing: the clones of a virtual machine share their boot id and their ids. So a process holds a
lock on a file for as long as it lives, and notes each attempt in it. If the file is here with that attempt in it and
the lock is free, the attempt began on this machine, and its worker has died. Without the file, nothing is known.
"""

import itertools
import mmap
import os
import re
import threading
import time
from contextlib import suppress
lazy import fcntl

FILE_NAME = re.compile(r"\w[\w.-]*")

_IS_UNIX = hasattr(os, "geteuid")
_TOKEN_CHARS = 32
_SLOTS = 1024  # an attempt that so many have followed must sit out its lease
_STALE_SECONDS = 86_400


class _ThisProcess:
    def __init__(self) -> None:
        host = re.sub(r"[^\w-]", "", os.uname().nodename[:30], flags=re.ASCII) if _IS_UNIX else ""
        self.file_name = f"{os.urandom(8).hex()}.{host}"
        self.owner = f"{self.file_name}/{os.getpid()}"
        self.tokens: mmap.mmap | None = None
        self.slots = itertools.cycle(range(0, _SLOTS * _TOKEN_CHARS, _TOKEN_CHARS))
        self.has_tried = False
        self.lock = threading.Lock()


_me = _ThisProcess()


def own_name() -> str:
    return _me.owner


def own_file_name() -> str:
    return _me.file_name


def describe_owner(owner: str) -> str:
    name, _, pid = owner.rpartition("/")
    host = name.partition(".")[2]
    return f"process {pid} on {host}" if pid and host else "its worker"


def note_attempt(token: str) -> None:
    if _me.tokens is None:
        appear()
    if _me.tokens is not None:
        start = next(_me.slots)
        _me.tokens[start : start + _TOKEN_CHARS] = token.encode().ljust(_TOKEN_CHARS)


def is_dead(owner: str, token: str) -> bool:
    """False whenever it cannot be told, as on another machine or in another container."""
    name = owner.rpartition("/")[0]
    if not _IS_UNIX or name == _me.file_name or not FILE_NAME.fullmatch(name):
        return False
    with suppress(OSError), open(private_path(name), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return token.encode() in file.read()
    return False


def appear() -> None:
    with _me.lock, suppress(OSError):
        if _me.has_tried:
            return
        _me.has_tried = True
        os.makedirs(folder(), 0o700, exist_ok=True)
        if not _IS_UNIX:
            return
        with open(private_path(_me.file_name), "x+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(bytes(_SLOTS * _TOKEN_CHARS))  # on a full disk, a write to a hole in a mapping is fatal
            file.flush()
            _me.tokens = mmap.mmap(file.fileno(), 0)  # which keeps the file open, and so locked
        if os.urandom(1)[0] < 16:
            _sweep()


def disappear() -> None:
    """At an exit that leaves no attempt running."""
    with suppress(OSError):
        os.remove(private_path(_me.file_name))


def folder() -> str:
    user = os.geteuid() if _IS_UNIX else ""
    return os.path.join(os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp", f"indoubt-workers-{user}")


def private_path(name: str) -> str:
    if _IS_UNIX and os.lstat(folder()).st_uid != os.geteuid():
        raise PermissionError(f"{folder()} is another user's")
    return os.path.join(folder(), name)


def _sweep() -> None:
    """Remove what dead processes left more than a day ago. A name up to its `~` is the process's."""
    for entry in os.scandir(folder()):
        name = entry.name.partition("~")[0]
        with suppress(OSError):
            is_old = entry.stat().st_mtime < time.time() - _STALE_SECONDS
            if is_old and (not os.path.exists(private_path(name)) or is_dead(f"{name}/", "")):
                os.remove(entry.path)


def _become_child() -> None:
    global _me  # noqa: PLW0603
    if _me.tokens is not None:
        _me.tokens.close()  # or the parent would seem alive for as long as this child is
    _me = _ThisProcess()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_become_child)
