"""A run between two workers. No process is alive then, so its files and its world are all there is to it.

A deeper schedule that starts with the same faults can go on from here, and need not run the same workers again.
"""

import hashlib
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from indoubt.history.events import AnyEvent
from indoubt.history.schedule import Schedule
from indoubt.tester.contract.model import Contract
from indoubt.tester.engine.injector import Injector
from indoubt.tester.engine.journal import Journal
from indoubt.tester.runner.world_state import Memory

MAX_SAVED_BYTES = 4 * 1024 * 1024

_EVENT_BYTES = 300

Files = list[tuple[str, os.stat_result, bytes | None]]  # folders have no content, and come before what they hold


@dataclass(frozen=True)
class Savepoint:
    workers: int
    events: list[AnyEvent]
    stand_ins: bytes
    files: Files
    clock: tuple[float, float, float]
    deadline: float | None
    state: str | None  # equal for two runs only if their next workers would meet the same

    @property
    def size(self) -> int:
        return (
            len(self.stand_ins)
            + _EVENT_BYTES * len(self.events)
            + sum(len(content or b"") for _, _, content in self.files)
        )


def digest_state(contract: Contract, memory: Memory, files: Files, workers: int, waited: float) -> str | None:
    """None where the very moment of each event matters."""
    if contract.agent.deadline or any(effect.settle or effect.key_lifetime for effect in contract.effects.values()):
        return None
    # An agent that has written nothing down cannot tell how long the one before it waited, or quote its replies.
    can_recall = any("/" in name for name, _, _ in files) or bool(memory.lessons.volatile_fields)
    state = (
        workers,
        round(waited) if can_recall else None,
        sorted((name, status.st_mode, hashlib.sha256(content or b"").digest()) for name, status, content in files),
        sorted((name, records) for name, desk in memory.desks.items() if (records := desk.records.residue())),
        [service.residue() for service in memory.services.values()],
        memory.model.residue(can_recall),
    )
    return hashlib.sha256(repr(state).encode()).hexdigest()


def latest_for(schedule: Schedule, savepoints: Sequence[Savepoint]) -> Savepoint | None:
    """The last one by which `schedule` would have fired just the faults that did fire."""
    fitting = (point for point in reversed(savepoints) if Injector(schedule, Journal(float)).catch_up(point.events))
    return next(fitting, None)


def read_files(root: Path, folders: Sequence[str]) -> Files | None:
    """None if they cannot be put back exactly as they are."""
    files: Files = []
    room = MAX_SAVED_BYTES
    names = list(folders)
    try:
        for name in names:
            status = os.lstat(root / name)
            room -= status.st_size
            if stat.S_ISDIR(status.st_mode):
                files.append((name, status, None))
                names += (f"{name}/{entry}" for entry in os.listdir(root / name))
            elif stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and room >= 0:
                files.append((name, status, (root / name).read_bytes()))
            else:
                return None
    except OSError:
        return None
    return files


def write_files(root: Path, files: Files) -> None:
    for name, _, content in files:
        if content is None:
            (root / name).mkdir(exist_ok=True)
        else:
            (root / name).write_bytes(content)
    for name, status, _ in reversed(files):
        os.utime(root / name, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.chmod(root / name, stat.S_IMODE(status.st_mode))
