"""A worker's line to the runner: one JSON list per datagram."""

from __future__ import annotations

import _socket
import json
import os
from typing import Any

SETTINGS_VARIABLE = "INDOUBT_PROBE"


def read_settings() -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(os.environ[SETTINGS_VARIABLE])
    return settings


def is_worker() -> bool:
    """Keepers stay in the group that leads their session. Their notes would go unread, and then block them."""
    return os.getpgid(0) != os.getsid(0)


class Link:
    def __init__(self, address: str) -> None:
        self.address = address

    def note(self, *fields: object) -> None:
        # A socket per note: the agent may close or reuse any descriptor that we kept.
        line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            self.send(line, *fields)
        finally:
            line.close()

    def send(self, line: _socket.socket, *fields: object) -> None:
        line.settimeout(None)  # whatever socket.setdefaulttimeout says
        line.sendto(json.dumps(fields).encode(), self.address)
