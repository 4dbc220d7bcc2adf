"""The contract as a JSON Schema, for editors. It is made from the same types that read the file."""

from typing import Any

import msgspec
from msgspec import Struct

from indoubt.tester.contract.model import Agent, Claims, Effect, Job, McpServer, Model, Network, Service, Workflow


class ContractFile(Struct, kw_only=True):
    """An indoubt.toml."""

    version: int = 1
    agent: Agent
    services: dict[str, Service] = {}
    mcp: dict[str, McpServer] = {}
    effects: dict[str, Effect] = {}
    model: Model | None = None
    workflow: Workflow | None = None
    jobs: dict[str, Job] = {}
    claims: Claims | None = None
    network: Network | None = None


def contract_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(ContractFile)
    for table in schema["$defs"].values():
        table["additionalProperties"] = False
        for field in table["properties"].values():
            # Ours are TOML text for error messages, and not values.
            if examples := field.pop("examples", None):
                field["description"] = f"Such as {examples[0]}"
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
