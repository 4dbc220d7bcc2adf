"""A slow reference: the files that a kill at each system call of a program would leave. It shares nothing with indoubt.

python every_call.py states COMMAND...   prints every state, with the program stopped by ptrace at each of its calls
python every_call.py report              tells the stand-in the state that this folder is in
"""

import ctypes
import hashlib
import json
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from urllib.request import urlopen

TRACE_ME, SYSCALL, SET_OPTIONS = 0, 24, 0x4200
FOLLOW_EVERYTHING = 0x1F | 0x100000  # mark system calls, follow forks, threads and execs, and die with us
ALL_CHILDREN = 0x40000000
ptrace = ctypes.CDLL(None).ptrace


def state_of(folder, read_database):
    files = {}
    for path in sorted(folder.rglob("*")):
        with suppress(FileNotFoundError):
            if path.suffix == ".db":
                files[path.name] = read_database(path)
            elif not path.name.endswith(("-journal", "-wal", "-shm")):
                files[str(path.relative_to(folder))] = path.read_text() if path.is_file() else None
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:12]


def rows_of(path):
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


def rows_of_copy(path):
    """As the next process would find it, after SQLite's own recovery."""
    with tempfile.TemporaryDirectory() as folder:
        for ending in ("", "-journal", "-wal"):
            with suppress(FileNotFoundError):
                shutil.copy(f"{path}{ending}", f"{folder}/copy{ending}")
        return rows_of(f"{folder}/copy")


def steady_state():
    """Another thread may be in the middle of a call, and a look that overlaps it shows a state that never was."""
    last = None
    while (state := state_of(Path("data"), rows_of_copy)) != last:
        last = state
    return state


def states_at_every_call(command):
    if (child := os.fork()) == 0:
        ptrace(TRACE_ME, 0, None, None)
        os.kill(os.getpid(), signal.SIGSTOP)
        os.execvp(command[0], command)
    os.waitpid(child, 0)
    ptrace(SET_OPTIONS, child, None, ctypes.c_void_p(FOLLOW_EVERYTHING))
    ptrace(SYSCALL, child, None, None)
    states = set()
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, ALL_CHILDREN)
            if os.WIFSTOPPED(status):
                states.add(steady_state())
                number = os.WSTOPSIG(status)
                is_ours = number in (signal.SIGTRAP, signal.SIGTRAP | 0x80, signal.SIGSTOP)
                ptrace(SYSCALL, pid, None, ctypes.c_void_p(0 if is_ours else number))
    return sorted(states)


if __name__ == "__main__":
    if sys.argv[1] == "states":
        print(*states_at_every_call(sys.argv[2:]))
    else:
        urlopen(f"{os.environ['SHOP_URL']}/refunds?order={state_of(Path('data'), rows_of)}", timeout=30)
