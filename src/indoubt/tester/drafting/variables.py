"""The start of a draft: a stand-in or a dummy value for each variable that the agent's source names."""

import io
import re
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from indoubt.common.inputs import read_text
from indoubt.tester.boundaries.http.boundary import HttpBoundary, name_for_variable
from indoubt.tester.boundaries.registry import BOUNDARIES, BY_TABLE

MAX_SOURCES = 300

Tables = dict[str, Any]  # a contract as its file has it

_SOURCE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".go"}
_DEPENDENCIES = {"node_modules", ".venv", ".git"}
_QUOTED_NAME = re.compile(rb"""(?:["'$]|\$\{|env\.)([A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+)\b""")
_NOT_A_SERVICE = re.compile(r"OPENAI|ANTHROPIC|LANGSMITH|LANGCHAIN|DATABASE|(^|_)DB_|POSTGRES|REDIS|MONGO|AMQP|BROKER")
_SECRETS = ("_KEY", "_TOKEN", "_SECRET")
_LOGINS = ("_USER", "_USERNAME", "_PASSWORD", "_PASS")


def tables_for_variables(folder: Path, chosen: Sequence[str]) -> Tables:
    """`chosen` are those that the user says hold a service's URL."""
    names = sorted(name for name in _names_in_sources(folder) if not _NOT_A_SERVICE.search(name))
    in_dotenv = _read_dotenv(folder)
    dummies = [name for name in names if name.endswith(_SECRETS) or (name.endswith(_LOGINS) and name not in in_dotenv)]
    tables: Tables = {"agent": {"env": dict.fromkeys((name for name in dummies if name not in chosen), "stand-in")}}
    for variable in chosen:
        add_entry(tables, HttpBoundary.TABLE, name_for_variable(variable), {"env": variable})
    free = [name for name in names if name not in chosen]
    for boundary in reversed(BOUNDARIES):
        for name, keys in boundary.entries_for_variables(free, in_dotenv).items():
            add_entry(tables, boundary.TABLE, name, keys)
            free = [each for each in free if each not in keys.values()]
    return tables


def add_entry(tables: Tables, table: str, name: str, keys: dict[str, Any]) -> None:
    """Under a name that no other service has, unless it is there already."""
    if keys in tables.setdefault(table, {}).values():
        return
    named = (entries for other, entries in tables.items() if other in BY_TABLE and BY_TABLE[other].NAMES_SERVICES)
    taken = {"model", "python"}.union(*named)
    numbered = (f"{name}{number}" for number in count(2))
    tables[table][next(each for each in numbered if each not in taken) if name in taken else name] = keys


def _names_in_sources(folder: Path) -> set[str]:
    paths = (path for pattern in ("*", "*/*", "src/*/*") for path in sorted(folder.glob(pattern)))
    own = (path for path in paths if path.relative_to(folder).parts[0] not in _DEPENDENCIES)
    sources = (path for path in own if path.suffix in _SOURCE_SUFFIXES and path.is_file())
    return {name.decode() for path in islice(sources, MAX_SOURCES) for name in _QUOTED_NAME.findall(path.read_bytes())}


def _read_dotenv(folder: Path) -> dict[str, str]:
    path = folder / ".env"
    values = dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False) if path.is_file() else {}
    return {name: value or "" for name, value in values.items()}
