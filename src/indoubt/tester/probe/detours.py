"""Sends connections for a fixed address to the runner instead: a host without a namespace, or an MCP server's URL."""

from __future__ import annotations

import os
import socket
from typing import Any

HOSTS_ADDRESS = "127.0.3.1"
HELPER_VARIABLE = "INDOUBT_HELPER"  # set in a process that serves the agent, rather than being it

_LOCAL = ("localhost", "127.0.0.1", "::1")


def install_detours(hosts: list[str], hosts_port: int | None, local_ports: dict[str, int]) -> None:
    kind: Any = socket.socket
    resolve, connect = socket.getaddrinfo, kind.connect

    def resolve_to_stand_in(host: Any, *args: Any, **options: Any) -> Any:
        is_ours = hosts_port is not None and os.fsdecode(host or "").lower() in hosts
        return resolve(HOSTS_ADDRESS if is_ours else host, *args, **options)

    def connect_to_stand_in(connection: socket.socket, address: Any) -> None:
        if connection.family == socket.AF_INET:
            host, port = address
            if hosts_port is not None and host in (HOSTS_ADDRESS, *hosts):
                address = "127.0.0.1", hosts_port
            elif host in _LOCAL and str(port) in local_ports and HELPER_VARIABLE not in os.environ:
                address = "127.0.0.1", local_ports[str(port)]
        connect(connection, address)

    socket.getaddrinfo, kind.connect = resolve_to_stand_in, connect_to_stand_in
