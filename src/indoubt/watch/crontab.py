"""Jobs from a crontab."""

import re
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from indoubt.common.inputs import InputError
from indoubt.watch.cron import check_cron, check_zone

_SETTING = re.compile(r"\s*([A-Za-z_]\w*)\s*=\s*(.*?)\s*")
_WATCHED = re.compile(r"\bindoubt\s+watch\s+run\s+(?:--[\w-]+[=\s]\s*\S+\s+)*['\"]?([^\s'\"-][^\s'\"]*)")
_NEVER = re.compile(r"(30|31) (2|feb)|31 (4|6|9|11)", re.IGNORECASE)  # a common way to switch a job off
_UNESCAPED_PERCENT = re.compile(r"(?<!\\)%")
# Words that say nothing of which job this is.
_HELPERS = re.compile(
    r"(python[\d.]*|(ba|z|da)?sh|node|php|perl|ruby|env|nice|ionice|nohup|sudo|flock|timeout|chronic)"
)
_PRELUDES = ("cd", "test", "[", ".", "source", "sleep", "export", "command")


class Line(NamedTuple):
    text: str
    job: str | None = None
    cron: str = ""
    zone: str = ""
    command: str = ""
    remark: str | None = None


def read_crontab(text: str, name: str, zone: str, *, has_users: bool) -> Iterator[Line]:
    taken: set[str] = set()
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if (setting := _SETTING.fullmatch(line)) and setting[1] == "CRON_TZ":
                zone = check_zone(setting[2].strip("'\""))
                yield Line(line, remark=f"line {number}: Debian's cron ignores CRON_TZ; there, correct the time zones")
                continue
            if setting or not line.strip() or line.lstrip().lower().startswith(("#", "@reboot")):
                yield Line(line)
                continue
            width = 1 if line.lstrip().startswith("@") else 5
            fields = line.split(None, width + has_users)
            if len(fields) <= width + has_users:
                raise ValueError("expected a schedule and then a command")
            if width == 5 and fields[4] == "*" and _NEVER.fullmatch(" ".join(fields[2:4])):
                yield Line(line, remark=f"line {number} is never due, and is left out")
                continue
            command = fields[-1]
            sixth_field = re.findall(r"^[\d*?][\d*?/,-]*(?=\s|$)", fields[width])
            cron = check_cron(" ".join(fields[:width] + sixth_field))
        except ValueError as error:
            raise InputError(f"{name}, line {number}: {error}") from None
        if watched := _WATCHED.search(command):
            if (job := watched[1]) in taken:
                raise InputError(f"{name}, line {number}: an earlier line also runs {job}; give each its own name")
        else:
            job = stem = _name(_UNESCAPED_PERCENT.split(command)[0])
            while job in taken:
                job = f"{stem}-{int(job[len(stem) + 1 :] or 1) + 1}"
        taken.add(job)
        remark = f"line {number} is watched already; give it this --config, or its receipts will not be found"
        yield Line(line, job, cron, zone, command, remark if watched else None)


def watched(line: Line, program: list[str], config: str) -> str:
    """The line, with its command run by `indoubt watch run`."""
    if line.job is None or _WATCHED.search(line.command):
        return line.text
    command, *fed = _UNESCAPED_PERCENT.split(line.command, maxsplit=1)  # cron feeds the rest to the command
    # Cron sets SHELL, to /bin/sh unless the crontab says otherwise.
    start = shlex.join([*program, "watch", "run", line.job, "--config", config, "--"]).replace("%", r"\%")
    wrapped = f'{start} "$SHELL" -c {shlex.quote(command.rstrip())}'
    return line.text.removesuffix(line.command) + "%".join([wrapped, *fed])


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
