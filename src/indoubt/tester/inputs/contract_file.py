"""From `indoubt.toml`, or a command line, to a contract that is known to make sense."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, defstruct

from indoubt.common.inputs import InputError, convert_table, read_toml, refuse_newer
from indoubt.tester.boundaries.registry import BOUNDARIES
from indoubt.tester.contract.model import Agent, Claims, Contract, DeclaredJob, Effect, Network, Workflow
from indoubt.tester.contract.values import VARIABLE, read_named
from indoubt.tester.inputs import effects, validate

CONTRACT_NAME = "indoubt.toml"
CONTRACT_VERSION = 1

_WITH_TABLES = [boundary for boundary in BOUNDARIES if boundary.TABLE_TYPE is not None]
_Document: Any = defstruct(
    "_Document",
    [
        ("version", int, CONTRACT_VERSION),
        ("agent", Annotated[dict[str, Any], Meta(examples=['[agent] with command = ["python", "agent.py"]'])]),
        *((boundary.TABLE, dict[str, Any] | None, None) for boundary in _WITH_TABLES),
        ("effects", Annotated[dict[str, Any], Meta(examples=['[effects.refund] with request = "POST /refunds"'])], {}),
        ("workflow", dict[str, Any] | None, None),
        *((name, dict[str, Any], {}) for name in ("jobs", "claims", "network")),
    ],
    kw_only=True,
)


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


def contract_for_command(
    command: Sequence[str], variables: Sequence[str], folder: Path, key_header: str | bool | None
) -> Contract:
    for variable in variables:
        if not VARIABLE.fullmatch(variable):
            raise InputError("--service takes the name of the variable that holds the URL, such as SHOP_URL")
    services = {
        variable.lower().removesuffix("_url"): {"env": variable, "key_header": key_header} for variable in variables
    }
    return build_contract({"agent": {"command": list(command)}, "services": services}, folder.resolve(), None)


def build_contract(tables: dict[str, Any], folder: Path, path: Path | None) -> Contract:
    contract = read_tables(tables, folder, path)
    if not (contract.owners or contract.effects or (contract.workflow and contract.workflow.ledger)):
        raise InputError('services: missing; add it, such as [services.shop] with env = "SHOP_URL"')
    return contract


def read_tables(tables: dict[str, Any], folder: Path, path: Path | None) -> Contract:
    """It may have nothing to test yet."""
    refuse_newer(tables.get("version"), CONTRACT_VERSION)
    document = convert_table(_Document, tables, "")
    given = {boundary: table for boundary in _WITH_TABLES if (table := getattr(document, boundary.TABLE)) is not None}
    own_tables = {boundary.TABLE: boundary.read_table(table, folder) for boundary, table in given.items()}
    contract = Contract(
        folder=folder,
        path=path,
        agent=validate.normalise_agent(convert_table(Agent, document.agent, "agent"), folder),
        tables=own_tables,
        owners=validate.find_owners(own_tables),
        workflow=None if document.workflow is None else convert_table(Workflow, document.workflow, "workflow"),
        jobs=read_named(DeclaredJob, "jobs", document.jobs, None),
        claims=validate.check_claims(convert_table(Claims, document.claims, "claims")),
        network=validate.normalise_network(convert_table(Network, document.network, "network")),
    )
    declared = read_named(Effect, "effects", document.effects, None)
    contract = replace(contract, effects=effects.normalise_effects(declared, contract))
    validate.check_workflow(contract)
    validate.check_endpoints(contract)
    return contract
