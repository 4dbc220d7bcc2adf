"""What exactly is being tested: digests of the agent's sources and contract, and its libraries' versions."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from indoubt import __version__
from indoubt.history.record import Provenance
from indoubt.tester.runner.setup import Setup


def digest_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def describe_agent(setup: Setup, sources: Iterable[str], tool_schemas: dict[str, Any]) -> Provenance:
    contract = setup.contract
    words = (word for program in setup.programs for word in program.command)
    named = [Path(os.path.normpath(contract.folder / word)) for word in words]
    listed = [path for pattern in contract.agent.files for path in contract.folder.glob(pattern)]
    paths = {*map(Path, sources), *listed, *(path for path in named if path.is_relative_to(contract.folder))}
    environment = Path(setup.program.command[0]).parent.parent
    return Provenance(
        contract=digest_file(contract.path) if contract.path else None,
        sources={
            os.path.relpath(path, contract.folder): digest_file(path)
            for path in sorted(paths)
            if os.path.isfile(path) and not path.is_relative_to(environment / "bin")
        },
        versions={"indoubt": __version__} | setup.program.runtime.library_versions(),
        tool_schemas=tool_schemas,
    )
