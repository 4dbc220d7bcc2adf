"""`[mcp.NAME]` in the contract."""

from typing import Annotated

from msgspec import Meta, Struct

from indoubt.common.inputs import at
from indoubt.tester.contract.model import Command
from indoubt.tester.contract.values import check_local_url, read_named


class McpServer(Struct, frozen=True, kw_only=True):
    command: Annotated[list[str], Meta(min_length=1, examples=['["python", "server.py"]'])]
    url: Annotated[str | None, Meta(examples=['"http://127.0.0.1:8000/mcp"'])] = None
    env: Annotated[str | None, Meta(examples=['"SHOP_MCP_URL"'])] = None
    reads: Annotated[list[str], Meta(examples=['["search"]'])] = []
    list_effects: Command = None


def read_servers(table: object) -> dict[str, McpServer]:
    servers = read_named(McpServer, "mcp", table)
    for name, server in servers.items():
        with at(f"mcp.{name}.url"):
            if server.url is not None:
                check_local_url(server.url)
            elif server.env is not None:
                raise ValueError("missing; say where the server listens, such as http://127.0.0.1:8000/mcp")
    return servers
