"""The start of a draft: a stand-in or a dummy value for each variable that the agent's source names."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dotenv import dotenv_values

from indoubt.common.inputs import read_text
from indoubt.tester.boundaries.data.proxy import ProxyBoundary
from indoubt.tester.boundaries.http.boundary import HttpBoundary, name_for_variable
from indoubt.tester.boundaries.http.profile import profiles_for_host
from indoubt.tester.boundaries.registry import BOUNDARIES, BY_TABLE, DATABASES
from indoubt.tester.drafting.data_tables import server_for_url, server_for_variable, servers_in_source
from indoubt.tester.drafting.dummies import DUMMY, shaped_dummy
from indoubt.tester.runner.environment import PASSED_ON

MAX_SOURCES = 300

Tables = dict[str, Any]  # a contract as its file has it

_SOURCE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".go"}
_DEPENDENCIES = {"node_modules", ".venv", "venv", ".git", "tests", "test"}
_QUOTED_NAME = re.compile(r"""(?:["'$]|\$\{|env\.)([A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+)\b""")
_REQUIRED = re.compile(r"""environ\[["'](\w+)["']\](?!\s*=[^=])|env\.([A-Z_0-9]+)!(?!=)""")
_WITH_DEFAULT = re.compile(r"""([A-Z][A-Z0-9_]+)["']?\]?\s*(?:,|\|\||\?\?|\)\s*or)\s*["'`](https://[^"'`\s]+)""")
_LOADS_DOTENV = re.compile(r"dotenv|env[-_]file|loadEnvFile|decouple|(source|\.) +(\./)?\.env")
_NOT_A_SERVICE = re.compile(r"OPENAI|ANTHROPIC|LANGSMITH|LANGCHAIN|DATABASE|(^|_)DB_|POSTGRES|REDIS|MONGO|AMQP|BROKER")
_SET_BY_US = re.compile(
    r"(OPENAI|ANTHROPIC)_(API_KEY|BASE_URL|API_BASE)|LANG(SMITH|CHAIN)_.*|INDOUBT_.*|HOME|PWD|TMPDIR"
)
_SECRET = re.compile(r".*_(KEY|TOKEN|SECRET|SID|USER|USERNAME|PASSWORD|PASS|KEY_ID)")
_SETTING = re.compile(
    r".*(REGION|MODEL|CHANNEL|REPO|OWNER|PROJECT|LOCATION|DEPLOYMENT|VERSION|TABLE|BUCKET|VERTEXAI|MODE)"
)


@dataclass(frozen=True)
class Project:
    """What the files in the agent's folder say of its variables."""

    source: str
    dotenv: dict[str, str]  # empty if the agent does not load it by itself
    exported: dict[str, str]  # the .env file of an agent that relies on its shell for that
    samples: dict[str, str]

    @classmethod
    def read(cls, folder: Path, command: Sequence[str], *, loads_dotenv: bool = False) -> Project:
        source, values = "\n".join([" ".join(command), *_read_sources(folder)]), _read_dotenv(folder / ".env")
        samples = _read_dotenv(folder / ".env.sample") | _read_dotenv(folder / ".env.example")
        is_loaded = loads_dotenv or _LOADS_DOTENV.search(source) is not None
        return cls(source, values if is_loaded else {}, {} if is_loaded else values, samples)

    @property
    def secrets(self) -> list[str]:
        return [value for name, value in self.dotenv.items() if _SECRET.fullmatch(name) and len(value) >= 6]

    def value_for(self, name: str) -> str:
        """Never a secret of the user's, since the draft is a file that they will commit."""
        own = self.exported.get(name) or self.samples.get(name)
        return own if own and _SETTING.fullmatch(name) else shaped_dummy(name) or DUMMY

    def may_set(self, name: str) -> bool:
        """A variable that we set would hide the one in .env."""
        return not self.dotenv.get(name) and name not in PASSED_ON and not _SET_BY_US.fullmatch(name)


def tables_for_variables(project: Project, chosen: Sequence[str]) -> Tables:
    """`chosen` are those that the user says hold a service's URL."""
    named = set(_QUOTED_NAME.findall(project.source))
    required = {name for found in _REQUIRED.findall(project.source) for name in found if name}
    # A service that has a profile is better found by its host.
    by_host = {name for name, url in _WITH_DEFAULT.findall(project.source) if profiles_for_host(urlsplit(url).hostname)}
    free = sorted(name for name in (named | required) - by_host - set(chosen) if project.may_set(name))
    shaped = {name for name in free if (shaped_dummy(name) or "").startswith(("https://", "arn:"))}
    tables: Tables = {"agent": {}}
    for variable in chosen:
        add_entry(tables, HttpBoundary.TABLE, name_for_variable(variable), {"env": variable})
    free = [name for name in free if not add_database(tables, name, project)]
    for url in project.dotenv.values():
        # What its own .env says may override our variables, so that is the address to stand in for.
        if entry := server_for_url(url):
            _add_server(tables, entry[0], {key: value for key, value in entry[1].items() if key != "scheme"})
    for entry in servers_in_source(project.source):
        _add_server(tables, *entry)
    for boundary in reversed(BOUNDARIES):
        names = sorted({*free, *(named & project.dotenv.keys())} - shaped - set(chosen))
        offered = [name for name in names if not _NOT_A_SERVICE.search(name)]
        for name, keys in boundary.entries_for_variables(offered, project.dotenv).items():
            add_entry(tables, boundary.TABLE, name, keys)
            free = [each for each in free if each not in keys.values()]
    needed = (name for name in free if name in {*shaped, *required, *project.exported} or _SECRET.fullmatch(name))
    tables["agent"].setdefault("env", {}).update({name: project.value_for(name) for name in needed})
    return tables


def add_database(tables: Tables, variable: str, project: Project) -> bool:
    """False unless the variable seems to hold a database's URL."""
    sample = project.exported.get(variable) or project.samples.get(variable, "")
    if (entry := server_for_variable(variable, sample, project.source)) is None:
        return False
    table, keys = entry
    servers = tables.get(table, {}).values()
    if any(server.get("env") == variable for server in servers):
        return True
    if any("env" in server for server in servers):  # a second variable most likely leads to the same server
        kind = BY_TABLE[table]
        assert issubclass(kind, ProxyBoundary)
        tables["agent"].setdefault("env", {})[variable] = kind.usual_url(keys.get("scheme"))
    else:
        _add_server(tables, table, keys)
    return True


def _add_server(tables: Tables, table: str, keys: dict[str, Any]) -> None:
    add_entry(tables, table, DATABASES[table], keys)


def is_secret_name(name: str) -> bool:
    return _SECRET.fullmatch(name) is not None


def add_entry(tables: Tables, table: str, name: str, keys: dict[str, Any]) -> None:
    """Under a name that no other service has, unless it is there already."""
    if any(keys.items() <= entry.items() for entry in tables.setdefault(table, {}).values()):
        return
    named = (entries for other, entries in tables.items() if other in BY_TABLE and BY_TABLE[other].NAMES_SERVICES)
    taken = {"model", "python"}.union(*named)
    numbered = (f"{name}{number}" for number in count(2))
    tables[table][next(each for each in numbered if each not in taken) if name in taken else name] = keys


def _read_sources(folder: Path) -> list[str]:
    paths = (path for pattern in ("*", "*/*", "src/*/*", "src/*/*/*") for path in sorted(folder.glob(pattern)))
    own = (path for path in paths if path.relative_to(folder).parts[0] not in _DEPENDENCIES)
    sources = (
        path for path in own if (path.suffix in _SOURCE_SUFFIXES or path.name == "package.json") and path.is_file()
    )
    return [path.read_text(errors="replace") for path in islice(sources, MAX_SOURCES)]


def _read_dotenv(path: Path) -> dict[str, str]:
    values = dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False) if path.is_file() else {}
    return {name: value or "" for name, value in values.items()}
