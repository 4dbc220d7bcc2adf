"""What the contract's command really runs, and whether it is Python that can be forked."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from indoubt.tester.contract.model import Contract

_PYTHON = re.compile(r"python(3(\.\d+)?t?)?")
_LAUNCHERS = ("uvicorn", "hypercorn", "gunicorn", "fastapi", "flask", "celery", "rq", "dramatiq", "mcp", "fastmcp")
_OPTIONS_WITH_VALUE = ("-W", "-X")
_SAFE_OPTIONS = re.compile(r"-[bBdOPqsu]+|-[WX].+")


class CannotStartError(Exception):
    pass


@dataclass
class Program:
    command: list[str]
    is_python: bool = False  # and so held by the probe from its first line
    interpreter: list[str] = field(default_factory=list)  # with its options; empty unless a fork can stand for it
    entry: dict[str, Any] | None = None
    found: str = ""  # what the first word resolved to

    @property
    def entry_package(self) -> str | None:
        """The user's package, even if it is installed among the libraries."""
        package = self._started_package()
        return None if package in _LAUNCHERS else package

    def shares_interpreter(self, other: "Program") -> bool:
        """python and python3 in one folder are the same, and one binary in two virtual environments is not."""
        return bool(self.interpreter and other.interpreter) and all(
            view(self.interpreter[0]) == view(other.interpreter[0]) for view in (os.path.dirname, os.path.realpath)
        )

    def _started_package(self) -> str | None:
        if self.entry is None or self.entry["kind"] == "-c":
            return None
        if self.entry["kind"] == "-m":
            return str(self.entry["target"]).partition(".")[0]
        launcher = re.search(r"^from (\w+)\S* import (\w+).*sys\.exit\(\2", _head(self.entry["target"]), re.M | re.S)
        return launcher[1] if launcher and not self.entry["target"].endswith(".py") else None


def resolve_program(contract: Contract, words: list[str], recorded: str | None = None) -> Program:
    """`recorded` is what the agent's first word resolved to when a schedule was saved."""
    first, *rest = words
    if recorded and words is not contract.agent.command:
        recorded = None if "/" in first else str(Path(recorded).with_name(first))
    path = recorded if recorded and os.access(recorded, os.X_OK) else _find(first, contract)
    arguments = [
        # After -m or -c comes a module or code, even if a folder has the same name.
        word if before in ("-m", "-c") else _beside(word, contract.folder)
        for before, word in zip([first, *rest], rest, strict=False)
    ]
    command = [path, *arguments]
    if not _PYTHON.fullmatch(Path(path).name):
        launcher = _shebang(path, contract)
        if not launcher or not _PYTHON.fullmatch(Path(launcher[0]).name):
            return Program(command, found=path)
        command = [*launcher, *command]
    return replace(_python_program([_behind_shim(command[0], contract.folder), *command[1:]]), found=path)


def _find(name: str, contract: Contract) -> str:
    search = contract.agent.env.get("PATH", os.environ.get("PATH", os.defpath))
    # Last comes our own folder, for an environment that holds both indoubt and the agent and is not active.
    places = [str(contract.folder)] if "/" in name else [search, str(contract.folder), os.path.dirname(sys.executable)]
    for place in places:
        if found := shutil.which(os.path.join(place, name) if "/" in name else name, path=place):
            return os.path.abspath(found)
    if (contract.folder / name).is_file():
        raise CannotStartError(f"{name} is not executable; name its interpreter first, or run chmod +x on it")
    if " " in name:
        raise CannotStartError(f"{name!r} was not found. Give each word of the command its own string")
    raise CannotStartError(f"{name!r} was not found on PATH or in {contract.folder}")


def _beside(word: str, folder: Path) -> str:
    # A bare word that names a folder is more likely a subcommand or an output folder.
    is_beside = os.path.isfile(folder / word) or ("/" in word and os.path.isdir(folder / word))
    return os.path.abspath(folder / word) if is_beside else word


def _head(path: str) -> str:
    with open(path, "rb") as file:
        return file.read(1024).decode(errors="replace")


def _shebang(path: str, contract: Contract) -> list[str]:
    line = _head(path).partition("\n")[0]
    words = shlex.split(line[2:]) if re.match(r"#![^'\"\\]*$", line) else []
    if words and Path(words[0]).name == "env" and len(words) == 2 and _PYTHON.fullmatch(words[1]):
        return [_find(words[1], contract)]
    return words if words and os.access(words[0], os.X_OK) else []


def _behind_shim(python: str, folder: Path) -> str:
    """pyenv and asdf pick a version by HOME and folder, and a run has its own of each."""
    if not _head(python).startswith("#!"):
        return python
    question = [python, "-c", "import sys; print(sys.executable)"]
    answer = subprocess.run(question, cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if answer.returncode != 0:
        raise CannotStartError(f"{python} does not run: {answer.stderr.strip()}")
    return answer.stdout.strip()


def _python_program(command: list[str]) -> Program:
    at = 1
    while at < len(command) and (command[at] in _OPTIONS_WITH_VALUE or _SAFE_OPTIONS.fullmatch(command[at])):
        at += 2 if command[at] in _OPTIONS_WITH_VALUE else 1
    interpreter, rest = command[:at], command[at:]
    if len(rest) >= 2 and rest[0] in ("-m", "-c"):
        return Program(command, True, interpreter, {"kind": rest[0], "target": rest[1], "arguments": rest[2:]})
    if rest and os.path.isfile(rest[0]) and not rest[0].endswith((".pyz", ".zip", ".pyc")):
        return Program(command, True, interpreter, {"kind": "script", "target": rest[0], "arguments": rest[1:]})
    # Options such as -I and -S keep the probe out.
    return Program(command, is_python=not (rest and rest[0].startswith("-")))
