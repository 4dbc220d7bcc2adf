"""A check's database servers. Each serves one run at a time, and is put back as it was for the next."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from indoubt.tester.boundaries.data import keeper
from indoubt.tester.errors import CannotStartError
from indoubt.tester.sandbox.scratch import Scratch

PATIENCE_SECONDS = 120.0  # for a server to start, or to answer

_LOOK_SECONDS = 0.0005


class ServerProcess:
    """A folder, and one confined program at a time in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pid: int | None = None
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", keeper.__name__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the tester alone
        )

    def run(self, command: list[str], source: str = os.devnull) -> None:
        self.start(command, source=source)
        if self.stop(0):
            raise self.failure(command[0])

    def start(self, command: list[str], *, source: str = os.devnull, stopped_by: int = signal.SIGKILL) -> None:
        self._name = command[0]
        self.pid = self._ask({"start": command, "input": source, "stopped_by": stopped_by})

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_ready():
            if not self.is_running or time.monotonic() > deadline:
                raise self.failure(self._name)
            time.sleep(_LOOK_SECONDS)

    @property
    def is_running(self) -> bool:
        with suppress(OSError):
            return b") Z " not in Path(f"/proc/{self.pid}/stat").read_bytes()
        return False

    def stop(self, number: int) -> int:
        """Returns its exit code."""
        self.pid = None
        return self._ask({"signal": number})

    def failure(self, program: str) -> CannotStartError:
        last_words = ""
        with suppress(OSError):
            last_words = (self.folder / "log").read_text(errors="replace").strip()[-1000:]
        return CannotStartError(f"{program} failed. {last_words}")

    def close(self) -> None:
        self._keeper.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _ask(self, order: dict[str, Any]) -> int:
        assert self._keeper.stdin is not None
        assert self._keeper.stdout is not None
        with suppress(BrokenPipeError):
            self._keeper.stdin.write(json.dumps(order).encode() + b"\n")
        if not (answer := self._keeper.stdout.readline()):
            raise CannotStartError(f"{self._name} could not be started. It must be one that any user may run")
        return int(answer)


class Server(Protocol):
    process: ServerProcess
    is_spoiled: bool  # it cannot be put back as it was


class Servers:
    """They are made when first needed."""

    def __init__(self) -> None:
        self.seeds: dict[str, Any] = {}  # by service, what each of its servers starts with
        self.seed_bytes: dict[str, int] = {}
        self.seed_lock = threading.Lock()
        self.shapes: dict[object, Any] = {}  # what has been read of the schemas
        self._idle: dict[str, list[Any]] = defaultdict(list)
        self._scratch: Scratch | None = None
        self._lock = threading.Lock()

    @contextmanager
    def borrow[Kind: Server](self, service: str, make: Callable[[], Kind]) -> Iterator[Kind]:
        try:
            server: Kind = self._idle[service].pop()
        except IndexError:
            server = make()
        try:
            yield server
        except BaseException:
            server.is_spoiled = True
            raise
        finally:
            if server.is_spoiled:
                server.process.close()
            else:
                self._idle[service].append(server)

    def new_folder(self) -> Path:
        with self._lock:
            if self._scratch is None:
                self._scratch = Scratch()
                self._scratch.path.chmod(0o711)
        folder = tempfile.mkdtemp(prefix="", dir=self._scratch.path)
        hand_over(folder)
        return Path(folder)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().process.close()
        if self._scratch is not None:
            self._scratch.close()


def hand_over(path: str | Path | int) -> None:
    """To the user that the servers run as."""
    if os.getuid() == 0:
        os.chown(path, keeper.NOBODY, keeper.NOBODY)
