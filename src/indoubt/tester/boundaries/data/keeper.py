"""The process that starts a database server, confined, and ends it even if the tester is killed.

The server runs whatever SQL or Lua the agent sends. So it can open no connection, and write only to its own folder.
Each line on stdin is an order, and each on stdout its answer.
"""

import json
import os
import sys
from contextlib import suppress

from indoubt.tester.probe import namespaces, restrictions
from indoubt.tester.sandbox.syscalls import build_offline_filter

NOBODY = 65534  # PostgreSQL does not run as root


def main(folder: str) -> None:
    with suppress(OSError):  # there is then Landlock alone
        namespaces.isolate_server(folder)
    if os.getuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    restrictions.forbid_writes_outside([folder])
    with suppress(OSError):  # then there is no guard at all, and the user has passed --unguarded
        restrictions.install_fixed_filter(build_offline_filter())
    os.chdir(folder)
    running: tuple[int, int] | None = None  # the server, and the signal that ends it at once
    try:
        for line in sys.stdin:
            order = json.loads(line)
            if "start" in order:
                running = _start(order["start"], order["input"]), order["stopped_by"]
                print(running[0], flush=True)
            elif running is not None:
                ending, running = running[0], None
                print(_end(ending, order["signal"]), flush=True)
    finally:
        if running is not None:
            _end(*running)


def _start(command: list[str], source: str) -> int:
    files = [
        (os.POSIX_SPAWN_OPEN, 0, source, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    return os.posix_spawn(command[0], command, {"PATH": os.defpath, "TZ": "UTC"}, file_actions=files)


def _end(pid: int, signal: int) -> int:
    os.kill(pid, signal)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    main(sys.argv[1])
