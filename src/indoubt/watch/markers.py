"""One empty file for each job, whose name holds its state and next due, so that `ls` is a status page."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import get_args
from urllib.parse import quote

from indoubt.common.times import format_time
from indoubt.watch.rules import Judgement, State

_MARKER = re.compile(rf"([\w%~-]+)\.({'|'.join(get_args(State))})\.(due-\d{{8}}T\d{{6}}Z|no-due)")
_LONGEST_STEM = 150


def keep_markers(folder: Path, jobs: Iterable[Judgement]) -> None:
    """Other files, and the markers of jobs that this audit did not cover, are left alone."""
    folder.mkdir(parents=True, exist_ok=True)
    wanted = {_stem(job.job): job for job in jobs}
    names = {f"{stem}.{job.state}.{_due(job.next_due)}" for stem, job in wanted.items()}
    for name in names:
        (folder / name).touch()  # its time then says when the last audit was
    for path in folder.iterdir():
        if (marker := _MARKER.fullmatch(path.name)) and marker[1] in wanted and path.name not in names:
            path.unlink(missing_ok=True)


def _stem(job: str) -> str:
    stem = quote(job, safe="").replace(".", "%2E")
    if len(stem) <= _LONGEST_STEM:
        return stem
    return f"{stem[: _LONGEST_STEM - 13]}~{hashlib.sha256(job.encode()).hexdigest()[:12]}"


def _due(time: float | None) -> str:
    return "no-due" if time is None else "due-" + re.sub("[-:]", "", format_time(time))
