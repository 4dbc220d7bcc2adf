"""When the agent starts an MCP server that the contract names, it gets the relay instead."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from ..protocol import HELPER_VARIABLE, Settings, UndeclaredServer
from .link import Link


def intercept_servers(subprocess: Any, settings: Settings, link: Link) -> None:
    start = subprocess.Popen.__init__

    def start_relay(process: Any, args: Any, *more: Any, **options: Any) -> None:
        if options.get("stdin") is not None and not options.get("shell") and HELPER_VARIABLE not in os.environ:
            words = [os.fsdecode(word) for word in args] if isinstance(args, (list, tuple)) else []
            names = [name for name, last in settings.stdio_servers.items() if last in map(os.path.basename, words)]
            if names:
                args = [*settings.relay, names[0]]
            elif words and _called_by_mcp():
                link.note(UndeclaredServer(words))
        start(process, args, *more, **options)

    subprocess.Popen.__init__ = start_relay


def _called_by_mcp() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("mcp.client"):
        frame = frame.f_back
    return frame is not None
