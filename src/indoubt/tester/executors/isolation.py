"""Finds the strongest sandbox that this system permits, or says how to get one."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from indoubt.common.inputs import InputError
from indoubt.tester.runner.setup import Setup
from indoubt.tester.sandbox.spec import SandboxSpec, can_overlay, is_own
from indoubt.tester.support import HOW_TO_USE_DOCKER


def candidate_specs(setup: Setup, scratch: Path, *, traces_reads: bool) -> Iterator[SandboxSpec]:
    contract, project = setup.contract, str(setup.contract.folder)
    opened = [needs.opened_files for needs in setup.needs.values() if needs.opened_files is not None]
    spec = SandboxSpec(
        scratch=scratch,
        project=project,
        endpoints=setup.endpoints,
        allowed_sockets=tuple(os.path.realpath(each) for each in contract.network.allow if each.startswith("/")),
        own_ports=setup.own_ports,
        ignored_writes=tuple(contract.agent.ignore_writes),
        hidden=tuple(contract.agent.hide),
        traces_reads=traces_reads,
        must_copy=tuple(str(contract.folder / name) for names in opened for name in names),
    )
    # Code outside the sandbox cannot share an overlay's locks, or take its folder for a working one.
    if not opened and can_overlay(project) and is_own(project):
        yield spec
    yield replace(spec, copies_project=True)
    yield replace(spec, copies_project=True, has_namespaces=False)


def unguarded_spec(setup: Setup, spec: SandboxSpec, reason: str) -> SandboxSpec:
    """For a system without the filter."""
    refusal = f"nothing can hold the agent here, because this system cannot trap its calls ({reason}). "
    fixed = [host for each in setup.endpoints if each.is_chosen for host, _ in each.addresses]
    fixed = ["database"] if setup.has_storage else fixed
    if not setup.options.unguarded:
        raise InputError(
            f"{refusal}A crash test repeats writes hundreds of times. {HOW_TO_USE_DOCKER}\n"
            "Or, if the agent cannot reach any real service, pass --unguarded"
        )
    if fixed:
        raise InputError(f"{refusal}Unguarded, it would reach the real {fixed[0]}. {HOW_TO_USE_DOCKER}")
    return replace(spec, copies_project=True, has_namespaces=False, has_filter=False)
