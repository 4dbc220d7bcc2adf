"""`init`'s one guarded run, in which every host, likely URL variable and MCP server gets a stand-in."""

import re
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from indoubt.history.schedule import Schedule
from indoubt.tester.contract.model import Contract
from indoubt.tester.executors.pool import open_pool
from indoubt.tester.inputs.contract_file import build_contract
from indoubt.tester.options import Options
from indoubt.tester.runner.runner import Outcome, Plan

MAX_SOURCES = 300

_SOURCE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".go"}
_QUOTED_NAME = re.compile(rb"""(?:["'$]|\$\{|env\.)([A-Z][A-Z0-9_]*_(?:URL|URI|ENDPOINT|BASE|KEY|TOKEN|SECRET))\b""")
_NOT_A_SERVICE = re.compile(r"OPENAI|ANTHROPIC|LANGSMITH|LANGCHAIN|DATABASE|(^|_)DB_|POSTGRES|REDIS|MONGO|AMQP|BROKER")


def watch_one_run(
    command: Sequence[str], folder: Path, variables: Sequence[str], trigger: dict[str, Any] | None, options: Options
) -> tuple[Contract, Outcome]:
    """The contract comes back with whatever the run turned up."""
    names = sorted(name for name in _names_in_sources(folder) if not _NOT_A_SERVICE.search(name))
    secrets = [name for name in names if name.endswith(("_KEY", "_TOKEN", "_SECRET"))]
    urls = dict.fromkeys([*variables, *(name for name in names if name not in secrets)])
    services = {re.sub(r"(_api|_base|_url|_uri|_endpoint)+$", "", name.lower()): {"env": name} for name in urls}
    agent = {"command": list(command), "restarts": 0, "env": dict.fromkeys(secrets, "stand-in"), "trigger": trigger}
    tables = {"agent": agent, "services": services or {"unused": {"env": "INDOUBT_UNUSED"}}}
    contract = build_contract(tables, folder, None)
    with closing(open_pool(contract, options)) as pool:
        outcome = pool.run(Plan(Schedule(), jumps=True))
    contract.services.pop("unused", None)
    return contract, outcome


def _names_in_sources(folder: Path) -> set[str]:
    paths = (path for pattern in ("*", "*/*", "src/*/*") for path in sorted(folder.glob(pattern)))
    sources = (path for path in paths if path.suffix in _SOURCE_SUFFIXES and path.is_file())
    return {name.decode() for path in islice(sources, MAX_SOURCES) for name in _QUOTED_NAME.findall(path.read_bytes())}
