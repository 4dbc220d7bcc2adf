"""Python programs: they get the probe, and most can be forked from a server that has loaded their libraries."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from indoubt.tester.runtimes.generic import Runtime

PYTHON_NAME = re.compile(r"python(3(\.\d+)?t?)?")

_LAUNCHERS = ("uvicorn", "hypercorn", "gunicorn", "fastapi", "flask", "celery", "rq", "dramatiq", "mcp", "fastmcp")
_WRAPPERS = ("poetry", "pdm", "pipenv", "hatch", "conda", "dotenv")  # they start another interpreter
_OPTIONS_WITH_VALUE = ("-W", "-X")
_SAFE_OPTIONS = re.compile(r"-[bBdOPqsu]+|-[WX].+")
_TOO_OLD = re.compile(r"python(2(\.\d+)?|3\.[0-8]m?)")
_RUN_ENTRY = "import _indoubt_probe.python.entry as entry; entry.main()"


@dataclass
class PythonRuntime(Runtime):
    """An interpreter with its options, and what it is told to run."""

    interpreter: list[str]
    folder: Path
    entry: dict[str, Any] | None = None  # None if only the interpreter itself can start it

    def __post_init__(self) -> None:
        self.may_be_wrapper = self._started_package() in _WRAPPERS
        self.has_probe, self.can_fork = True, self.entry is not None and not self.may_be_wrapper

    @property
    def init_interpreter(self) -> list[str]:
        return self.interpreter

    @property
    def entry_package(self) -> str | None:
        package = self._started_package()
        return None if package in _LAUNCHERS or self.may_be_wrapper else package

    @property
    def script(self) -> Path | None:
        return self.folder / self.entry["target"] if self.entry and self.entry["kind"] == "script" else None

    def library_versions(self) -> dict[str, str]:
        installed = sorted(Path(self.interpreter[0]).parent.parent.glob("lib/python*/site-packages/*.dist-info"))
        return {name: version for name, _, version in (path.stem.rpartition("-") for path in installed)}

    def has_interpreter_of(self, other: Runtime) -> bool:
        return isinstance(other, PythonRuntime) and other._identity == self._identity

    def fork_entry(self, server: Runtime, in_view: Callable[[str], str]) -> dict[str, Any] | None:
        return self._entry_in(in_view) if self.can_fork and self.has_interpreter_of(server) else None

    def hooked_command(self, in_view: Callable[[str], str]) -> list[str] | None:
        entry = self._entry_in(in_view)
        return None if entry is None else [*self.interpreter, "-c", _RUN_ENTRY, json.dumps(entry)]

    @cached_property
    def _identity(self) -> tuple[str, str]:
        """python and python3 in one folder are the same, and one binary in two virtual environments is not."""
        return os.path.dirname(self.interpreter[0]), os.path.realpath(self.interpreter[0])

    def _entry_in(self, in_view: Callable[[str], str]) -> dict[str, Any] | None:
        if self.entry is None:
            return None
        arguments = list(map(in_view, self.entry["arguments"]))
        return self.entry | {"target": in_view(self.entry["target"]), "arguments": arguments}

    def _started_package(self) -> str | None:
        if self.entry is not None and self.entry["kind"] == "-m":
            return str(self.entry["target"]).partition(".")[0]
        if self.script is None or self.script.suffix == ".py":
            return None
        launcher = re.search(r"^from (\w+)\S* import (\w+).*sys\.exit\(\2", head_of(str(self.script)), re.M | re.S)
        return launcher and launcher[1]


def python_runtime(command: list[str], folder: Path) -> Runtime:
    at = 1
    while at < len(command) and (command[at] in _OPTIONS_WITH_VALUE or _SAFE_OPTIONS.fullmatch(command[at])):
        at += 2 if command[at] in _OPTIONS_WITH_VALUE else 1
    interpreter, rest = command[:at], command[at:]
    if _TOO_OLD.fullmatch(os.path.basename(os.path.realpath(command[0]))):
        return Runtime()
    if len(rest) >= 2 and rest[0] in ("-m", "-c"):
        return PythonRuntime(interpreter, folder, {"kind": rest[0], "target": rest[1], "arguments": rest[2:]})
    if rest and os.path.isfile(folder / rest[0]) and not rest[0].endswith((".pyz", ".zip", ".pyc")):
        return PythonRuntime(interpreter, folder, {"kind": "script", "target": rest[0], "arguments": rest[1:]})
    # Options such as -I and -S keep the probe out.
    return Runtime() if rest and rest[0].startswith("-") else PythonRuntime(interpreter, folder)


def head_of(path: str) -> str:
    with open(path, "rb") as file:
        return file.read(1024).decode(errors="replace")
