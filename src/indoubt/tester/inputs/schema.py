"""The contract as a JSON Schema, for editors. It is made from the same types that read the file."""

from typing import Any

import msgspec

from indoubt.tester.boundaries.registry import BOUNDARIES
from indoubt.tester.contract.model import Agent, Claims, DeclaredJob, Effect, Network, Workflow

_ContractFile = msgspec.defstruct(
    "ContractFile",
    [
        ("version", int, 1),
        ("agent", Agent),
        *((each.TABLE, each.TABLE_TYPE | None, None) for each in BOUNDARIES if each.TABLE_TYPE is not None),
        ("effects", dict[str, Effect], {}),
        ("workflow", Workflow | None, None),
        ("jobs", dict[str, DeclaredJob], {}),
        ("claims", Claims | None, None),
        ("network", Network | None, None),
    ],
    namespace={"__doc__": "An indoubt.toml."},
    kw_only=True,
)


def contract_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(_ContractFile)
    for table in schema["$defs"].values():
        table["additionalProperties"] = False
        for field in table["properties"].values():
            # Ours are TOML text for error messages, and not values.
            if examples := field.pop("examples", None):
                field["description"] = f"Such as {examples[0]}"
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
