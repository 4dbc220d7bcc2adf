"""How an agent that starts its stdio MCP server starts our relay instead."""

import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from indoubt.tester.boundaries.mcp.boundary import RELAY_ENDPOINT
from indoubt.tester.probe import relay
from indoubt.tester.sandbox.sandbox import Sandbox
from indoubt.tester.sandbox.workspace import Workspace


def relay_command(workspace: Workspace) -> list[str]:
    return [sys.executable, "-I", "-S", relay.__file__, f"{workspace.seen_folder}/{RELAY_ENDPOINT}"]


def write_shims(servers: Mapping[str, list[str]], sandbox: Sandbox) -> Path:
    """For an agent without the probe: its server's program, found first on PATH."""
    folder = sandbox.spec.scratch / f"shims-{sandbox.folder.name}"
    folder.mkdir()
    cases: dict[str, str] = {}
    for name, words in servers.items():
        program, last = os.path.basename(words[0]), shlex.quote(os.path.basename(words[-1]))
        case = f'case "$0 $*" in *{last}*) exec {shlex.join([*relay_command(sandbox.workspace), name])};; esac\n'
        cases[program] = cases.get(program, "") + case
    for program, lines in cases.items():
        (folder / program).write_text(f'#!/bin/sh\n{lines}PATH="${{PATH#*:}}" exec {shlex.quote(program)} "$@"\n')
        (folder / program).chmod(0o755)
    return folder
