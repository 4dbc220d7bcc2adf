"""The folder that holds all of a check's sandboxes."""

import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

# It waits for our end of its stdin to close, as it does even if we are killed. Workers may then still be dying.
_JANITOR = 'read _; rm -rf "$0" || { sleep 1; chmod -R u+rwx "$0"; rm -rf "$0"; }'


class Scratch:
    """It is removed when it is closed, or when this process dies."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="indoubt-", dir=_choose_parent())).resolve()
        for name in ("run", "bytecode"):
            (self.path / name).mkdir()
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, self.path],
            env={"PATH": os.defpath},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def close(self) -> None:
        self._janitor.communicate()


def _choose_parent() -> str:
    """In memory if there is room, where an agent's fsync costs nothing. A kill loses no more there than on disk."""
    with suppress(OSError):
        memory = os.statvfs("/dev/shm")
        if memory.f_bavail * memory.f_frsize > 2**30 and not memory.f_flag & os.ST_NOEXEC:
            return "/dev/shm"
    # A socket's path must be short.
    return tempfile.gettempdir() if len(tempfile.gettempdir()) < 40 else "/tmp"
