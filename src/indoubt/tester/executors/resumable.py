"""Each result is written down as it comes, so that a check that is interrupted goes on from there."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from indoubt.history.schedule import Fingerprint, Schedule
from indoubt.tester.executors.local import Result, Runs
from indoubt.tester.executors.project import project_files

PROGRESS_VERSION = 3


class _Header(Struct):
    version: int
    subject: str  # a digest of all that the results depend on
    started: float


class _Line(Struct):
    schedule: Schedule
    result: msgspec.Raw


class ResumableRuns:
    def __init__(self, runs: Runs, path: Path, subject: str, project: Path) -> None:
        self.note: str | None = None
        self._runs, self._path = runs, path
        self._places: dict[Fingerprint, int] = {}
        self._reused = 0
        self._file = path.open("a+b")
        self._file.seek(0)
        try:
            header = msgspec.json.decode(self._file.readline(), type=_Header)
        except msgspec.DecodeError:
            header = None
        if header is not None and (change := self._find_change(header, subject, project)):
            self.note, header = f"An interrupted check was not resumed, because {change}.", None
        if header is None:
            self._file.truncate(0)
            self._append(_Header(PROGRESS_VERSION, subject, time.time()))
        else:
            self._index()

    def run(self, schedules: Sequence[Schedule], *, saves: bool) -> Iterator[tuple[int, Result]]:
        unknown = []
        for position, schedule in enumerate(schedules):
            if (result := self._recall(schedule)) is None:
                unknown.append(position)
            else:
                yield position, result
        for index, result in self._runs.run([schedules[position] for position in unknown], saves=saves):
            self._append({"schedule": schedules[unknown[index]], "result": result})
            yield unknown[index], result

    def close(self) -> None:
        self._file.close()

    def finish(self) -> None:
        self._path.unlink(missing_ok=True)

    def _recall(self, schedule: Schedule) -> Result | None:
        if not self._places or (place := self._places.pop(schedule.fingerprint(), None)) is None:
            return None
        self._file.seek(place)
        try:
            line = msgspec.json.decode(self._file.readline(), type=_Line)
            result = msgspec.json.decode(line.result, type=Result)
        except msgspec.DecodeError:
            return None
        self._reused += 1
        self.note = f"Resumed an interrupted check: {self._reused:,} runs were done. --fresh runs them again."
        return result if line.schedule == schedule else None

    def _index(self) -> None:
        end = self._file.tell()
        for text in self._file:
            with suppress(msgspec.DecodeError):
                self._places[msgspec.json.decode(text, type=_Line).schedule.fingerprint()] = end
            end += len(text) * text.endswith(b"\n")
        self._file.truncate(end)  # a line that was torn by the interruption

    def _append(self, line: object) -> None:
        self._file.write(msgspec.json.encode(line) + b"\n")
        self._file.flush()

    def _find_change(self, header: _Header, subject: str, project: Path) -> str | None:
        if (header.version, header.subject) != (PROGRESS_VERSION, subject):
            return "the agent, its contract, its libraries or the options have changed"
        # The clean run does not load every file that recovery does.
        own_output = {os.fstat(descriptor).st_ino for descriptor in (1, 2)}
        for path in project_files(project, self._path.parent):
            status = path.stat()
            if status.st_ctime >= header.started and status.st_ino not in own_output and path.suffix != ".log":
                return f"{path.relative_to(project)} has changed"
        return None
