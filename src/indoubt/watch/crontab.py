"""Jobs from a crontab."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import PurePosixPath
from typing import NamedTuple

from indoubt.common.inputs import InputError
from indoubt.ledger.tables import check_name
from indoubt.watch.cron import check_cron, check_zone
from indoubt.watch.receipts import job_name

MAX_COMMAND_BYTES = 998

_SETTING = re.compile(r"\s*([A-Za-z_]\w*)\s*=\s*(.*?)\s*")
_WATCHED = re.compile(r"\bindoubt\s+watch\s+run\s+(?:--[\w-]+[=\s]\s*\S+\s+)*(?:'([^']+)'|\"([^\"]+)\"|([^\s'\"-]\S*))")
_NEVER = re.compile(r"(30|31) (2|feb)|31 (4|6|9|11)", re.IGNORECASE)  # a common way to switch a job off
# Words that say nothing of which job this is.
_HELPERS = re.compile(
    r"(python[\d.]*|(ba|z|da)?sh|node|php|perl|ruby|env|nice|ionice|nohup|sudo|flock|timeout|chronic)"
)
_PRELUDES = ("cd", "test", "[", ".", "source", "sleep", "export", "command")


class Line(NamedTuple):
    text: str
    number: int = 0
    job: str | None = None
    cron: str = ""
    zone: str = ""
    command: str = ""
    remark: str | None = None

    @property
    def is_watched(self) -> bool:
        return _WATCHED.search(self.command) is not None


def read_crontab(
    text: str, name: str, zone: str, known: Mapping[str, tuple[str, str]], *, has_users: bool
) -> list[Line]:
    """`known` has the cron and zone of each job that the config has already."""
    lines = list(_read_lines(text, name, zone, has_users))
    taken: set[str] = set()
    for line in (line for line in lines if line.job is not None and line.is_watched):
        if line.job in taken:
            raise InputError(
                f"{name}, line {line.number}: an earlier line also runs {line.job}; give each its own name"
            )
        taken.add(line.job or "")
    for place, line in enumerate(lines):
        if line.job is not None and not line.is_watched:
            names = (line.job if number == 1 else f"{line.job}-{number}" for number in count(1))
            own = line.cron, line.zone
            job = next(each for each in names if each not in taken and known.get(each, own) == own)
            taken.add(job)
            lines[place] = line._replace(job=job)
    return lines


def watched(line: Line, program: list[str], config: str) -> str:
    """The line, with its command run by `indoubt watch run`. Raises ValueError."""
    if line.job is None or line.is_watched:
        return line.text
    command = _before_input(line.command)
    start = shlex.join([*program, "watch", "run", line.job, "--config", config, "--"])
    if "\n" in start or "\\" in start:
        raise ValueError("cron would not keep the backslash or the line break in the path of indoubt or its config")
    # Cron sets SHELL, to /bin/sh unless the crontab says otherwise.
    wrapped = f'{start.replace("%", r"\%")} "$SHELL" -c {shlex.quote(command)}{line.command.removeprefix(command)}'
    if len(os.fsencode(wrapped)) > MAX_COMMAND_BYTES:
        raise ValueError(
            f"once watched, its command is over cron's limit of {MAX_COMMAND_BYTES} bytes; move it into a script"
        )
    return line.text.removesuffix(line.command) + wrapped


def _read_lines(text: str, name: str, zone: str, has_users: bool) -> Iterator[Line]:
    """Only a line feed ends a line, and only spaces and tabs part its fields."""
    for number, line in enumerate(re.split(r"\r?\n", text.removesuffix("\n").removesuffix("\r")), 1):
        try:
            if (setting := _SETTING.fullmatch(line)) and setting[1] == "CRON_TZ":
                zone = check_zone(setting[2].strip("'\""))
                yield Line(line, remark=f"line {number}: Debian's cron ignores CRON_TZ; there, correct the time zones")
                continue
            if setting or not line.strip() or line.lstrip().lower().startswith(("#", "@reboot")):
                yield Line(line)
                continue
            width = 1 if line.lstrip().startswith("@") else 5
            fields = re.split(r"[ \t]+", line.lstrip(" \t"), maxsplit=width + has_users)
            if len(fields) <= width + has_users or not fields[-1]:
                raise ValueError("expected a schedule and then a command")
            if width == 5 and fields[4] == "*" and _NEVER.fullmatch(" ".join(fields[2:4])):
                yield Line(line, remark=f"line {number} is never due, and is left out")
                continue
            command = fields[-1]
            sixth_field = re.findall(r"^[\d*?][\d*?/,-]*(?=\s|$)", fields[width])
            cron = check_cron(" ".join(fields[:width] + sixth_field))
            found = _WATCHED.search(command)
            job = (
                check_name("job", job_name(found[1] or found[2] or found[3]))
                if found
                else _name(_before_input(command))
            )
        except ValueError as error:
            raise InputError(f"{name}, line {number}: {error}") from None
        yield Line(line, number, job, cron, zone, command)


def _before_input(command: str) -> str:
    """Cron feeds the command all that follows its first % that no backslash escapes."""
    return str(re.findall(r"^(?:\\.?|[^\\%])*", command, re.DOTALL)[0])


def _name(command: str) -> str:
    for part in re.split(r"&&|\|\||[;|]", command):
        words = [word.strip("'\"(){}") for word in part.split()]
        if (first := next(filter(None, words), None)) is None or first in _PRELUDES:
            continue
        for word in words:
            stem = PurePosixPath(word).stem
            if re.fullmatch(r"[A-Za-z][\w.-]*", stem) and not (_HELPERS.fullmatch(stem) or word.endswith(".lock")):
                return stem.lower()
    return "job"
