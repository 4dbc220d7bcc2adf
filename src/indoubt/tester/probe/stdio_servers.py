"""When the agent starts an MCP server, it gets the relay instead."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from .detours import HELPER_VARIABLE


def intercept_servers(subprocess: Any, servers: dict[str, str], relay: list[str], discovers: bool) -> None:
    """`servers` maps each name to the last word of its command."""
    start = subprocess.Popen.__init__

    def start_relay(process: Any, args: Any, *more: Any, **options: Any) -> None:
        if options.get("stdin") is not None and not options.get("shell") and HELPER_VARIABLE not in os.environ:
            words = [os.fsdecode(word) for word in args] if isinstance(args, (list, tuple)) else []
            name = next((name for name, last in servers.items() if last in map(os.path.basename, words)), None)
            if name is not None or (discovers and _called_by_mcp()):
                args = [*relay, name or "", *words]
        start(process, args, *more, **options)

    subprocess.Popen.__init__ = start_relay


def _called_by_mcp() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("mcp.client"):
        frame = frame.f_back
    return frame is not None
