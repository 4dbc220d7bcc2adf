"""How an agent that starts its stdio MCP server starts our relay instead."""

import os
import shlex
import sys
from pathlib import Path

from indoubt.tester.contract.model import Contract
from indoubt.tester.probe import relay
from indoubt.tester.runner.setup import Setup


def stdio_servers(contract: Contract) -> dict[str, str]:
    """Each is known by the last word of its command, since the agent may spell the rest differently."""
    servers = contract.mcp.items()
    return {name: os.path.basename(server.command[-1]) for name, server in servers if server.url is None}


def relay_command(lane: Path) -> list[str]:
    return [sys.executable, "-I", "-S", relay.__file__, str(lane / "relays")]


def write_shims(setup: Setup, lane: Path) -> Path:
    """For an agent without the probe: its server's program, found first on PATH."""
    folder = setup.scratch / f"shims-{lane.name}"
    folder.mkdir()
    cases: dict[str, str] = {}
    for name, last in stdio_servers(setup.contract).items():
        program = os.path.basename(setup.contract.mcp[name].command[0])
        case = f'case "$0 $*" in *{shlex.quote(last)}*) exec {shlex.join([*relay_command(lane), name])};; esac\n'
        cases[program] = cases.get(program, "") + case
    for program, lines in cases.items():
        (folder / program).write_text(f'#!/bin/sh\n{lines}PATH="${{PATH#*:}}" exec {shlex.quote(program)} "$@"\n')
        (folder / program).chmod(0o755)
    return folder
