"""What one of `init`'s runs shows that the next should have."""

import copy
import os
import re
from dataclasses import dataclass
from pathlib import Path

from indoubt.history.events import HttpRequest, Unserved, WorkerExit
from indoubt.tester.boundaries.learning import ObservedWrite
from indoubt.tester.boundaries.model.boundary import MODEL
from indoubt.tester.boundaries.model.dialects import dialect_of
from indoubt.tester.boundaries.registry import DATABASES
from indoubt.tester.contract.model import Contract
from indoubt.tester.drafting.data_tables import find_migrator, find_schema
from indoubt.tester.drafting.dummies import variables_asked_for
from indoubt.tester.drafting.model_author import ModelAuthor
from indoubt.tester.drafting.variables import Project, Tables, add_database, add_entry
from indoubt.tester.explorer.saved_state import is_no_op
from indoubt.tester.net.dns import is_local
from indoubt.tester.net.endpoints import LOCALHOST
from indoubt.tester.runner.blocked_hosts import entry_for_attempt, is_telemetry, server_on_port
from indoubt.tester.runner.plan import RunOutcome
from indoubt.tester.sandbox.attempts import BlockedAddress, Listening, UnansweredPort

MAX_NAMES = 10

_QUOTED_WORD = re.compile(r"""["']#?([a-z][\w-]{1,40})["']""")
_ONLY_READS = re.compile(r"(?i)[/:.]((access_?)?token|oauth2?|search|query|auth\.test|login|authenticate)(\.json)?$")
_MCP_OPENINGS = ("initialize", "server/discover", "tools/list", "tools/call")
_TOOL_ERROR = re.compile(
    r"""(?i:^\W*(error|exception|traceback|an error occurred|failed)\b)|\w(Error|Exception)\b|["']error["']: ?["'{]"""
)


@dataclass(frozen=True)
class Discovery:
    """A run, and the contract that it had."""

    tables: Tables
    contract: Contract
    outcome: RunOutcome
    author: ModelAuthor

    @property
    def has_failed(self) -> bool:
        exits = [event for event in self.outcome.events if isinstance(event, WorkerExit)]
        return not exits or exits[-1].code != 0

    @property
    def has_fallen_short(self) -> bool:
        return self.has_failed or bool(self.tool_errors) or is_no_op(self.outcome.events)

    @property
    def tool_errors(self) -> dict[str, str]:
        """Those that a framework caught, and told the model of."""
        results = self.outcome.observations.last_results.items()
        return {name: text for name, (text, is_flagged) in results if is_flagged or _TOOL_ERROR.search(text, 0, 120)}


def with_what_it_reached(found: Discovery, project: Project) -> Tables:
    tables = copy.deepcopy(found.tables)
    _add_addresses(tables, found)
    _add_stdio_servers(tables, found)
    for write in found.outcome.observations.writes:
        if isinstance(write.event, HttpRequest) and write.event.service in tables.get("services", {}):
            _sort_out(tables, write, has_profile=write.event.service in found.outcome.observations.profiles)
    _mend_databases(tables, found)
    if tables == found.tables and found.has_fallen_short:
        _add_variables(tables, found, project)
    if tables == found.tables and found.has_fallen_short:
        _add_something_to_find(tables, found, project)
    return tables


def _add_addresses(tables: Tables, found: Discovery) -> None:
    attempts = found.outcome.observations.attempts
    for attempt in attempts:
        entry = entry_for_attempt(attempt)
        if entry is not None and entry[0] in DATABASES:
            if not (tables.get(entry[0]) and ("socket" in entry[2] or tables != found.tables)):
                add_entry(tables, *entry)  # a driver tries each of a name's addresses, and several sockets
            continue
        if not isinstance(attempt, BlockedAddress | UnansweredPort) or attempt.port is None:
            continue
        host, port = attempt.host if isinstance(attempt, BlockedAddress) else LOCALHOST, attempt.port
        may_be_http = (host == LOCALHOST or is_local(host)) and not server_on_port(port)
        if is_telemetry(host):
            ignored = tables.setdefault("network", {}).setdefault("ignore", [])
            ignored[:] = sorted({*ignored, host})
        elif entry is not None:
            add_entry(tables, *entry)
        elif may_be_http and found.has_fallen_short and Listening(port) not in attempts:
            add_entry(tables, "services", "local", {"host": f"{LOCALHOST}:{port}"})


def _mend_databases(tables: Tables, found: Discovery) -> None:
    seen, folder = found.outcome.observations, found.contract.folder
    for name in seen.wants_tls:
        tables[found.contract.owners[name]][name]["tls"] = True
    for name in sorted(seen.lacks_tables) if found.has_fallen_short and "data" not in tables else ():
        if migrator := find_migrator(folder):
            tables["data"] = {"seed": migrator}
        elif schema := find_schema(folder):
            tables["postgres"][name].setdefault("schema", schema)


def _add_stdio_servers(tables: Tables, found: Discovery) -> None:
    for command in found.outcome.observations.undeclared_servers:
        # The agent's own interpreter is written as the agent's command has it.
        is_same = os.path.basename(command[0]).startswith("python") and "python" in tables["agent"]["command"][0]
        words = [tables["agent"]["command"][0], *command[1:]] if is_same else command
        add_entry(tables, "mcp", Path(words[-1]).stem, {"command": words})


def _sort_out(tables: Tables, write: ObservedWrite, *, has_profile: bool) -> None:
    """Some of what looks like a service's write is a model's call, an MCP session or a read."""
    name, route, fields = write.event.service, write.event.route, write.fields
    service = tables["services"][name]
    names_a_model = "model" in fields or "/model" in write.path or "/deployments/" in write.path
    if names_a_model and (dialect_of(write.path) or re.search(r"(?i)/embed(dings)?$|embedcontents?$", write.path)):
        del tables["services"][name]
        key = "host" if "host" in service else "env"
        tables[MODEL][key] = [*tables[MODEL].get(key, ()), service[key]]
    elif "jsonrpc" in fields and fields.get("method") in _MCP_OPENINGS:
        del tables["services"][name]
        tables.setdefault("mcp", {})[name] = {key: service[key] for key in ("host", "env") if key in service}
    elif not has_profile and _ONLY_READS.search(route):
        service["reads"] = list(dict.fromkeys([*service.get("reads", ()), route]))


def _add_variables(tables: Tables, found: Discovery, project: Project) -> None:
    taken = {variable for each in tables.get("services", {}).values() if (variable := each.get("env"))}
    for error in (found.outcome.output, *found.tool_errors.values()):
        for name in variables_asked_for(error):
            if project.may_set(name) and name not in taken and not add_database(tables, name, project):
                tables["agent"]["env"].setdefault(name, project.value_for(name))


def _add_something_to_find(tables: Tables, found: Discovery, project: Project) -> None:
    """An agent that works through a list, or looks for a name in one, gets no further if the list is empty."""
    lists = found.outcome.observations.empty_lists
    if not lists or any(isinstance(event, Unserved) for event in found.outcome.events):
        return
    service, kind, has_names = lists[0 if is_no_op(found.outcome.events) else -1]
    lines = (line for line in project.source.splitlines() if kind in line.lower())
    words = (word for line in lines for word in _QUOTED_WORD.findall(line) if kind not in word)
    names = [word for word in dict.fromkeys(words) if has_names and word not in ("id", "name")][:MAX_NAMES]
    tables["services"][service].setdefault("existing", {})[kind] = [{"name": name} for name in names] or [{}]
