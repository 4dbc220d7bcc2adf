"""Whether the process behind an attempt is known to be dead, so that a restart need not sit out its lease."""

import functools
import os
from pathlib import Path


@functools.cache
def own_name() -> str:
    return f"{_process_table()}/{os.getpid()}"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=own_name.cache_clear)


def is_dead(owner: str) -> bool:
    """False whenever it cannot be told: on another machine, in another container, or off Linux."""
    table, _, pid = owner.rpartition("/")
    if not table or table != own_name().rpartition("/")[0]:
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except (OSError, ValueError):
        pass
    return False


def _process_table() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot[:13]}.{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""
