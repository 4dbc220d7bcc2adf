"""From `indoubt.toml`, or a command line, to a contract that is known to make sense."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from indoubt.common.inputs import InputError, convert_table, read_toml, refuse_newer
from indoubt.tester.contract.model import (
    Agent,
    Claims,
    Contract,
    Effect,
    Job,
    McpServer,
    Model,
    Network,
    Service,
    Workflow,
)
from indoubt.tester.inputs.validate import VARIABLE, validate

CONTRACT_NAME = "indoubt.toml"
CONTRACT_VERSION = 1
MAX_SERVICES = 100


class _Document(Struct, kw_only=True):
    version: int = CONTRACT_VERSION
    agent: Annotated[dict[str, Any], Meta(examples=['[agent] with command = ["python", "agent.py"]'])]
    services: Annotated[dict[str, Any], Meta(max_length=MAX_SERVICES)] = {}
    mcp: Annotated[dict[str, Any], Meta(max_length=MAX_SERVICES)] = {}
    effects: Annotated[dict[str, Any], Meta(examples=['[effects.refund] with request = "POST /refunds"'])] = {}
    model: dict[str, Any] | None = None
    workflow: dict[str, Any] | None = None
    jobs: dict[str, Any] = {}
    claims: dict[str, Any] = {}
    network: dict[str, Any] = {}


def load_contract(path: Path) -> Contract:
    """Read a contract, given its file or its folder."""
    if path.is_dir():
        path /= CONTRACT_NAME
    if not path.exists():
        raise InputError(
            f"{path}: no such contract. Write one, or name the agent on the command line:\n"
            "  indoubt check --service SHOP_URL -- python agent.py"
        )
    return read_toml(path, lambda tables: build_contract(tables, path.resolve().parent, path.resolve()))


def contract_for_command(command: Sequence[str], variables: Sequence[str], folder: Path) -> Contract:
    for variable in variables:
        if not VARIABLE.fullmatch(variable):
            raise InputError("--service takes the name of the variable that holds the URL, such as SHOP_URL")
    services = {variable.lower().removesuffix("_url"): {"env": variable} for variable in variables}
    return build_contract({"agent": {"command": list(command)}, "services": services}, folder.resolve(), None)


def build_contract(tables: dict[str, Any], folder: Path, path: Path | None) -> Contract:
    refuse_newer(tables.get("version"), CONTRACT_VERSION)
    document = convert_table(_Document, tables, "")
    contract = Contract(
        folder=folder,
        path=path,
        agent=convert_table(Agent, document.agent, "agent"),
        services={name: _named(Service, "services", name, table) for name, table in document.services.items()},
        mcp={name: _named(McpServer, "mcp", name, table) for name, table in document.mcp.items()},
        effects={name: _named(Effect, "effects", name, table) for name, table in document.effects.items()},
        model=None if document.model is None else convert_table(Model, document.model, "model"),
        workflow=None if document.workflow is None else convert_table(Workflow, document.workflow, "workflow"),
        jobs={name: _named(Job, "jobs", name, table) for name, table in document.jobs.items()},
        claims=convert_table(Claims, document.claims, "claims"),
        network=convert_table(Network, document.network, "network"),
    )
    validate(contract)
    return contract


def _named(shape: Any, section: str, name: str, table: object) -> Any:
    if not isinstance(table, dict):
        raise InputError(f"{section}.{name}: expected a table; each entry needs a name, as in [{section}.NAME]")
    return convert_table(shape, table, f"{section}.{name}")
