"""`[mcp.NAME]` in the contract."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from indoubt.common.inputs import at, read_text
from indoubt.tester.contract.model import Command, Host
from indoubt.tester.contract.values import check_local_url, normalise_host, read_named


class McpServer(Struct, frozen=True, kw_only=True):
    """One with a `command` is real. Any other is hosted, and is stood in for."""

    command: Annotated[list[str], Meta(examples=['["python", "server.py"]'])] = []
    host: Host = None
    tools: Annotated[str | list[dict[str, Any]], Meta(examples=['"tools.json"'])] = []
    replies: Annotated[dict[str, Any], Meta(examples=["{ get_order = { total = 40 } }"])] = {}
    url: Annotated[str | None, Meta(examples=['"http://127.0.0.1:8000/mcp"'])] = None
    env: Annotated[str | None, Meta(examples=['"SHOP_MCP_URL"'])] = None
    reads: Annotated[list[str], Meta(examples=['["search"]'])] = []
    list_effects: Command = None


def read_servers(table: object, folder: Path) -> dict[str, McpServer]:
    servers = read_named(McpServer, "mcp", table)
    for name, server in servers.items():
        with at(f"mcp.{name}.command"):
            if not (server.command or server.host or server.env) or (not server.command and server.url):
                raise ValueError('missing; add it, such as ["python", "server.py"], or give a hosted server\'s host')
            if server.command and (server.host or server.tools or server.replies):
                raise ValueError("a real server has its own tools; host, tools and replies are for a hosted one")
        with at(f"mcp.{name}.url"):
            if server.url is not None:
                check_local_url(server.url)
            elif server.env is not None and server.command:
                raise ValueError("missing; say where the server listens, such as http://127.0.0.1:8000/mcp")
        with at(f"mcp.{name}.host"):
            host = normalise_host(server.host)
        with at(f"mcp.{name}.tools" + (f": {server.tools}" if isinstance(server.tools, str) else "")):
            servers[name] = replace(server, host=host, tools=_read_tools(server.tools, folder))
    return servers


def _read_tools(given: str | list[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """A file may hold the whole answer to tools/list, its result, or only the list."""
    tools: Any = msgspec.json.decode(read_text(folder / given)) if isinstance(given, str) else given
    for wrapper in ("result", "tools"):
        tools = tools.get(wrapper, tools) if isinstance(tools, dict) else tools
    if not isinstance(tools, list) or not all(isinstance(each, dict) and "name" in each for each in tools):
        raise ValueError("expected a list of tools, each with its `name`, as tools/list gives them")
    return tools
