"""Runs the user's real MCP servers inside the sandbox, where they too are guarded and reach the stand-ins."""

import os
import socket
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from indoubt.tester.boundaries.base import Accepted, Boundary, Done, HttpHandler, Needs, RunContext
from indoubt.tester.boundaries.http.caller import serve_http
from indoubt.tester.boundaries.mcp.hosted import HostedServer
from indoubt.tester.boundaries.mcp.stdio import StdioSession
from indoubt.tester.boundaries.mcp.streamable import StreamableProxy
from indoubt.tester.boundaries.mcp.table import McpServer, read_servers
from indoubt.tester.boundaries.mcp.tools import OVER_HTTP, OVER_STDIO, Tools, ToolsState
from indoubt.tester.boundaries.outside_commands import run_in_view
from indoubt.tester.contract.model import Contract
from indoubt.tester.engine.calls import Call
from indoubt.tester.net.endpoints import LOCALHOST, Endpoint, web_addresses
from indoubt.tester.net.pipes import Pipe
from indoubt.tester.probe.orders import Channel
from indoubt.tester.probe.protocol import BYTECODE_VARIABLE, SETTINGS_VARIABLE

RELAY_ENDPOINT = "relays"

# The agent's values for these would take the server out of the probe's reach.
_OUR_VARIABLES = (SETTINGS_VARIABLE, BYTECODE_VARIABLE, "PYTHONPATH", "PYTHONHASHSEED", "PATH")


def servers_of(contract: Contract) -> dict[str, McpServer]:
    servers: dict[str, McpServer] = contract.tables.get(McpBoundary.TABLE, {})
    return servers


class McpBoundary(Boundary):
    """A stdio server lasts for one session, and one over HTTP for the run."""

    TABLE = "mcp"
    TABLE_TYPE = dict[str, McpServer]
    NAMES_SERVICES = True
    EFFECT_KEY = "tool"
    CALL_TYPES = (OVER_STDIO, OVER_HTTP)

    @classmethod
    def read_table(cls, table: object, folder: Path) -> dict[str, McpServer]:
        return read_servers(table, folder)

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        servers = {name: server for name, server in servers_of(contract).items() if server.command}
        stdio = {name: server.command for name, server in servers.items() if server.url is None}
        urls = {name: urlsplit(server.url) for name, server in servers.items() if server.url}
        endpoints = [Endpoint(RELAY_ENDPOINT, is_for_probe=True)] if stdio else []
        for name, url in urls.items():
            if (variable := servers[name].env) is None:
                endpoints.append(Endpoint(f"mcp.{name}", ((LOCALHOST, url.port or 80),), is_chosen=True))
            else:
                variables = {variable: f"http://127.0.0.1:{{port}}{url.path}"}
                endpoints.append(Endpoint(f"mcp.{name}", variables=variables, is_chosen=True))
        for name, server in servers_of(contract).items():
            if not server.command:
                variables = {server.env: "http://127.0.0.1:{port}/mcp"} if server.env else {}
                addresses = web_addresses(server.host)
                endpoints.append(Endpoint(f"mcp.{name}", addresses, variables, bool(addresses), is_chosen=True))
        return Needs(
            endpoints=endpoints,
            commands=[server.command for server in servers.values()],
            own_ports=frozenset(url.port or 80 for url in urls.values()),
            stdio_servers=stdio,
            is_self_contained=not urls,
            opened_files=[] if any(server.list_effects for server in servers.values()) else None,
        )

    def __init__(self, context: RunContext, state: dict[str, ToolsState]) -> None:
        super().__init__(context, state)
        self._servers = servers_of(context.contract)
        self._tools: dict[str, Tools] = {}
        self._proxies: dict[str, StreamableProxy] = {}
        self._sessions: list[StdioSession] = []
        self._hosted: dict[str, HostedServer] = {}
        for name, server in self._servers.items():
            if not server.command:
                self._hosted[name] = HostedServer(name, server, self, state.setdefault(name, ToolsState()))
                continue
            lister = partial(run_in_view, context, server.list_effects) if server.list_effects else None
            self._tools[name] = Tools(name, server, self, state.setdefault(name, ToolsState()), lister)
            if server.url is not None:
                self._proxies[name] = StreamableProxy(self._tools[name], server)

    def http_handler(self, endpoint: str) -> HttpHandler | None:
        name = endpoint.removeprefix("mcp.")
        return HttpHandler(name, self._hosted[name].handle) if name in self._hosted else None

    def accept(self, endpoint: str, accepted: Accepted) -> Pipe | None:
        if endpoint == RELAY_ENDPOINT:
            # Not read here: the relay's own call to send is trapped, and waits for the reactor.
            self.context.reactor.watch(accepted[0].fileno(), partial(self._start_session, accepted[0]))
            return None
        name = endpoint.removeprefix("mcp.")
        return serve_http(self.context, name, accepted, self._proxies[name].handle)

    def perform(self, call: Call, done: Done) -> None:
        if call.service in self._hosted:
            done(self._hosted[call.service].answer(call))
        else:
            self._tools[call.service].perform(call, done)

    def find_problem(self) -> str | None:
        names = (name for name, proxy in self._proxies.items() if proxy.has_died)
        return next((f"the MCP server {name} exited by itself" for name in names), None)

    def end_worker(self) -> None:
        while self._sessions:
            self._sessions.pop().close()

    def end_run(self) -> None:
        for tools in self._tools.values():
            with self.serving("runner"):
                tools.observer.catch_up()

    def _start_session(self, relay: socket.socket) -> None:
        helpers = self.context.helpers
        self.context.reactor.forget(relay.fileno())
        try:
            wanted, (agent_output, agent_input) = Channel(relay).receive()
        except EOFError, OSError:  # it was killed as it started
            relay.close()
            return
        (server_input, to_server), (from_server, server_output) = os.pipe(), os.pipe()
        variables = {name: value for name, value in wanted.variables.items() if name not in _OUR_VARIABLES}
        command = self._servers[wanted.name].command
        process = helpers.start_helper(command, [server_input, server_output], variables, wanted.folder)

        def stop() -> None:
            helpers.processes.stop(process)
            relay.close()

        tools = self._tools[wanted.name]
        self._sessions.append(StdioSession(tools, (agent_output, agent_input), (from_server, to_server), stop))
