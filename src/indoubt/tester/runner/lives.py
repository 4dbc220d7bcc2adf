"""Recorded lives of workers. Most workers would only repeat one, since many faults look the same from inside.

A life is what a worker did, step by step, with what it heard after each step. It is filed under how the worker started
and under each beginning of what it heard. A worker's number is part of its start, so a run never has one life twice,
and a random key is as new in its second worker as it would really be.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from indoubt.history.events import Claim, FileLock, FileWrite, Note, WorkerExit
from indoubt.tester.engine import commands
from indoubt.tester.faults import CallType
from indoubt.tester.net.http_server import Request, Response
from indoubt.tester.sandbox.workspace import SavedFile

MAX_BYTES = 64 * 2**20
KILLED, AWAITS_REST = b"killed", b"awaits rest"

_STEP_BYTES = 1200
_SAME_AGE_SECONDS = 5
_TIMES = re.compile(rb"\b(?:[12]\d{9}\b|20\d\d-\d\d-\d\dT\d\d:\d\d:\d\dZ)")


class Sent(Struct, frozen=True):
    endpoint: str
    request: Request


class UsedFile(Struct, frozen=True):
    type: CallType
    event: FileWrite | FileLock


class StoppedWaiting(Struct, frozen=True):
    """For the reply at this position among those that are withheld."""

    position: int
    is_cut_off: bool  # it would have gone on waiting


class CameToRest(Struct, frozen=True):
    pass


class WaitedForEver(Struct, frozen=True):
    pass


class Ended(Struct, frozen=True):
    exit: WorkerExit


Action = Sent | UsedFile | StoppedWaiting | CameToRest | WaitedForEver | Ended


class Files(NamedTuple):
    """The job's own, as they differ from the project's."""

    saved: list[SavedFile]
    digest: bytes
    unix_time: float  # on the worker's clock

    @classmethod
    def of(cls, saved: list[SavedFile], unix_time: float) -> Files:
        digest = hashlib.blake2b(digest_size=16)
        for file in sorted(saved):
            digest.update(b"%r %d %d " % (file.path, file.mode, len(file.content)))
            digest.update(file.content)
        return cls(saved, digest.digest(), unix_time)


@dataclass(slots=True)
class Step:
    """Its times are seconds since the worker started."""

    action: Action
    time: float
    skipped: float  # of that time
    said: Sequence[tuple[float, Claim | Note]]  # since the step before
    files: Files | None  # as they were before it, if that is known. After the last step, they are as it left them
    heard: bytes = b""  # a digest of the worker's start, and of all that it had heard once this step was answered

    def repeats(self, other: Step) -> bool:
        has_same_files = (self.files and self.files.digest) == (other.files and other.files.digest)
        is_same = self.action == other.action and has_same_files
        return is_same and [said for _, said in self.said] == [said for _, said in other.said]


@dataclass
class Life:
    start: bytes  # a digest of all that the worker could find when it started
    pid: int
    steps: list[Step] = field(default_factory=list)


class Hearing:
    """What reaches the current worker, whether it is real or is being played."""

    def __init__(self, unix_time: Callable[[], float]) -> None:
        self._unix_time = unix_time
        self.unread: list[bytes] = []

    def note_reply(self, step: int, response: Response | None) -> None:
        """None is a cut connection."""
        if response is None:
            self.unread.append(b"%d cut" % step)
        else:
            head = step, response.status, response.headers, response.is_cut
            self.unread.append(_TIMES.sub(self._as_age, b"%r%s" % (head, response.body)))

    def note_command(self, command: commands.Command) -> None:
        """For what reaches it by other ways than a connection."""
        if isinstance(command, commands.KillWorker):
            self.unread.append(KILLED)
        elif isinstance(command, commands.Deliver | commands.Render) and command.call.type.is_local:
            self.unread.append(getattr(command, "sees", "answer").encode())

    def read_into(self, digest: bytes) -> bytes:
        heard, self.unread = self.unread, []
        return hashlib.blake2b(b"\0".join([digest, *heard]), digest_size=16).digest()

    def _as_age(self, found: re.Match[bytes]) -> bytes:
        """A stand-in dates what it makes, which would make each run's replies differ from every other's."""
        try:
            moment = int(found[0]) if found[0].isdigit() else datetime.fromisoformat(found[0].decode()).timestamp()
        except ValueError:
            return found[0]
        age = self._unix_time() - moment
        return b"age %d" % (age // _SAME_AGE_SECONDS) if 0 <= age < 86_400 else found[0]


class Lives:
    """Those of one check. Past its limit it takes no more, and the workers that it lacks run for real."""

    def __init__(self, *, epoch: float | None, is_sequential: bool) -> None:
        # On the monotonic clock. With one, every run starts at that moment, and a life is played only at its own time.
        self.epoch = epoch
        self.is_sequential = is_sequential  # its files cannot change while one of its calls is held
        self._by_heard: dict[bytes, Life] = {}
        self._room_bytes = MAX_BYTES

    @property
    def is_full(self) -> bool:
        return self._room_bytes <= 0

    def find(self, heard: bytes) -> Life | None:
        return self._by_heard.get(heard)

    def add(self, life: Life) -> None:
        contents = set()
        for position, step in enumerate(life.steps):
            known = self._by_heard.get(step.heard)
            if known is not None and known.steps[position].repeats(step):
                step.action = known.steps[position].action  # one copy of a request is enough
            elif isinstance(step.action, Sent):
                self._room_bytes -= len(step.action.request.body) + _STEP_BYTES
            self._room_bytes -= _STEP_BYTES // 4
            contents |= {file.content for file in step.files.saved} if step.files else set()
        self._room_bytes -= sum(map(len, contents))
        for heard in (life.start, *(step.heard for step in life.steps)):
            self._by_heard.setdefault(heard, life)
