"""What one of the contract's commands really runs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from indoubt.tester.contract.model import Contract
from indoubt.tester.errors import CannotStartError
from indoubt.tester.runtimes.generic import Runtime
from indoubt.tester.runtimes.python import PYTHON_NAME, head_of, python_runtime


@dataclass(frozen=True)
class Program:
    """A command whose first word has been found."""

    command: list[str]
    runtime: Runtime
    found: str  # what the first word resolved to


def resolve_program(contract: Contract, words: list[str], recorded: str | None = None) -> Program:
    """`recorded` is what the agent's first word resolved to when a schedule was saved."""
    first, *rest = words
    if words is not contract.agent.command:
        recorded = None if not recorded or "/" in first else str(Path(recorded).with_name(first))
        rest = [
            # A helper may start in another folder. After -m or -c comes a module or code, whatever its name.
            word if before in ("-m", "-c") else _beside(word, contract.folder)
            for before, word in zip(words, rest, strict=False)
        ]
    path = recorded if recorded and os.access(recorded, os.X_OK) else _find(first, contract)
    command = [path, *rest]
    if not PYTHON_NAME.fullmatch(Path(path).name):
        launcher = _shebang(path, contract)
        if not launcher or not PYTHON_NAME.fullmatch(Path(launcher[0]).name):
            return Program(command, Runtime(), path)
        command = [*launcher, *command]
    command = [_behind_shim(command[0], contract.folder), *command[1:]]
    return Program(command, python_runtime(command, contract.folder), path)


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


def _shebang(path: str, contract: Contract) -> list[str]:
    line = head_of(path).partition("\n")[0]
    words = shlex.split(line[2:]) if re.match(r"#![^'\"\\]*$", line) else []
    if words and Path(words[0]).name == "env" and len(words) == 2 and PYTHON_NAME.fullmatch(words[1]):
        return [_find(words[1], contract)]
    return words if words and os.access(words[0], os.X_OK) else []


def _behind_shim(python: str, folder: Path) -> str:
    """pyenv and asdf pick a version by HOME and folder, and a run has its own of each."""
    if not head_of(python).startswith("#!"):
        return python
    question = [python, "-c", "import sys; print(sys.executable)"]
    answer = subprocess.run(question, cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if answer.returncode != 0:
        raise CannotStartError(f"{python} does not run: {answer.stderr.strip()}")
    return answer.stdout.strip()
