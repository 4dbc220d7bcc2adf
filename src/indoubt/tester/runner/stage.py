"""Sets the world up around one run: each of the lane's sockets, joined to what serves it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from indoubt.tester.boundaries.commit_observer import Witness
from indoubt.tester.boundaries.effect_store import Desk
from indoubt.tester.boundaries.function import FunctionCaller
from indoubt.tester.boundaries.http.stand_in import ServiceStandIn
from indoubt.tester.boundaries.http.upstream import UpstreamStandIn
from indoubt.tester.boundaries.mcp.stdio import StdioSession
from indoubt.tester.boundaries.mcp.streamable import StreamableProxy
from indoubt.tester.boundaries.mcp.tools import Tools
from indoubt.tester.boundaries.model.stand_in import dialect_of
from indoubt.tester.boundaries.workflow.framework_events import WorkflowEvents
from indoubt.tester.contract.model import FUNCTIONS, MODEL, McpServer, Service
from indoubt.tester.engine.engine import Wire
from indoubt.tester.net.http_server import Connection, Request, Server
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.probe.detours import HOSTS_ADDRESS
from indoubt.tester.runner.dialer import Dialer
from indoubt.tester.runner.mcp_servers import HttpServer, RelayRequest, start_session
from indoubt.tester.runner.output import Stream
from indoubt.tester.runner.processes import Processes
from indoubt.tester.runner.upstreams import fresh_upstream, run_command
from indoubt.tester.runner.world_state import Memory
from indoubt.tester.sandbox.network_guard import Gate, forward, name_for_host
from indoubt.tester.sandbox.sandbox import Lane


class Stage:
    def __init__(
        self,
        lane: Lane,
        memory: Memory,
        wire: Wire,
        services: tuple[Reactor, Processes, Dialer],
        site_of: Callable[[int], str | None],
        workflow: WorkflowEvents,
    ) -> None:
        self.workflow = workflow
        self.tools: dict[str, Tools] = {}
        self._lane, self._setup, self._contract = lane, lane.setup, lane.setup.contract
        self._memory, self._wire, self._site_of = memory, wire, site_of
        self._reactor, self._processes, self._dialer = services
        self._servers: list[Server] = []
        self._sessions: list[StdioSession] = []
        self._http_servers: dict[str, HttpServer] = {}
        self._witnesses: list[Witness] = []

    def open(self, cleanup: ExitStack, gate: Gate) -> None:
        lane, reactor, contract = self._lane, self._reactor, self._contract
        self.log = Stream(reactor)
        cleanup.callback(self.log.close)
        cleanup.callback(os.close, self.log.writer)
        for name, service in contract.services.items():
            if name not in self._memory.services:
                self._memory.services[name] = self._stand_in(name, service, cleanup)
        for name, listener in lane.services.items():
            handle = (
                self._proxy(name, contract.mcp[name]).handle if name in contract.mcp else partial(self._serve, name)
            )
            self._servers.append(Server(reactor, listener, handle, partial(self._report_unreadable, name)))
        self._servers.append(
            Server(reactor, lane.model, partial(self._serve, MODEL), partial(self._report_unreadable, MODEL))
        )
        self._servers.append(Server(reactor, lane.proxy, gate.refuse_proxied, lambda _: None))
        tls = self._setup.authority.context if self._setup.authority else None
        for listener in lane.host_listeners:
            handle = partial(self._serve_by_host, gate)
            self._servers.append(Server(reactor, listener, handle, partial(self._report_unreadable, "a host"), tls))
        for target, listener in lane.forwards.items():
            reactor.watch(listener.fileno(), partial(forward, listener, target))
        if lane.resolver and lane.refusals:
            address = HOSTS_ADDRESS if self._setup.draft else None
            reactor.watch(lane.resolver.fileno(), partial(gate.answer_name, lane.resolver, address))
            reactor.watch(lane.refusals.fileno(), partial(gate.note_refusal, lane.refusals))
        reactor.watch(lane.calls.fileno(), self._accept_function)
        reactor.watch(lane.relays.fileno(), self._accept_relay)

    def find_dead_server(self) -> str | None:
        ended = (
            name for name, server in self._http_servers.items() if server.process and server.process.code is not None
        )
        return next(ended, None)

    def end_worker(self) -> None:
        while self._sessions:
            self._sessions.pop().close()
        self.drop_connections()

    def set_connections_aside(self) -> list[Callable[[], None]]:
        return [server.set_aside() for server in self._servers]

    def drop_connections(self) -> None:
        for server in self._servers:
            server.drop_all()

    def end_run(self) -> None:
        self._wire.land_all()
        for witness in self._witnesses:
            with self._wire.serving("runner"):
                witness.catch_up()

    def _desk(self, name: str) -> Desk:
        memory = self._memory
        if name not in memory.desks:
            memory.desks[name] = Desk(name, self._contract, memory.lessons, memory.journal, self._setup.keep_payloads)
        return memory.desks[name]

    def _witness(self, name: str, command: list[str] | None, folder: str, url: str = "") -> Witness:
        lister = partial(run_command, self._setup, command, self._lane.folder / folder, url) if command else None
        self._witnesses.append(Witness(self._desk(name), lister))
        return self._witnesses[-1]

    def _stand_in(self, name: str, service: Service, cleanup: ExitStack) -> ServiceStandIn:
        if service.upstream is None:
            return ServiceStandIn(service, self._desk(name))
        folder = f"tmp/upstream-{list(self._contract.services).index(name)}"
        url = cleanup.enter_context(fresh_upstream(self._setup, service.upstream, self._lane.folder / folder))
        return UpstreamStandIn(
            service, self._desk(name), url, self._witness(name, service.upstream.list_effects, folder, url)
        )

    def _tools(self, name: str) -> Tools:
        if name not in self.tools:
            server = self._contract.mcp[name]
            self.tools[name] = Tools(server, self._desk(name), self._witness(name, server.list_effects, "home"))
        return self.tools[name]

    def _proxy(self, name: str, server: McpServer) -> StreamableProxy:
        real = HttpServer(server, self._setup.resolve(server.command), self._processes, self._dialer, self.log)
        self._http_servers[name] = real
        return StreamableProxy(self._reactor, self._wire, self._tools(name), real)

    def _serve(self, name: str, connection: Connection, request: Request) -> None:
        stand_in = self._memory.model if name == MODEL else self._memory.services[name]
        self._wire.serve(name, connection, lambda: stand_in.open(request, self._site_of(request.client_port)))

    def _serve_by_host(self, gate: Gate, connection: Connection, request: Request) -> None:
        host = request.headers.get("host", "").lower().removesuffix(":443").removesuffix(":80")
        name = self._contract.hosts.get(host)
        if name is None and self._setup.draft is not None:
            name = self._discover_host(host, request)
        if name is None:
            gate.block(host)
            connection.reject()
        else:
            self._serve(name, connection, request)

    def _discover_host(self, host: str, request: Request) -> str:
        if dialect_of(request) and b'"model"' in request.body:
            self._memory.model_host = host
            return MODEL
        name = name_for_host(host) or "service"
        name += str(len(self._contract.services)) * (name in (*self._contract.services, MODEL, FUNCTIONS))
        self._contract.services[name] = Service(host=host)
        self._memory.services[name] = ServiceStandIn(self._contract.services[name], self._desk(name))
        return name

    def _report_unreadable(self, name: str, what: str) -> None:
        self._wire.report_unserved(name, f"the agent sent {name} {what}")

    def _accept_function(self) -> None:
        FunctionCaller(
            self._reactor,
            self._lane.calls.accept()[0],
            self._desk(FUNCTIONS),
            self._wire,
            self.workflow,
            self._contract.folder,
        )

    def _accept_relay(self) -> None:
        request = RelayRequest(self._lane.relays.accept()[0])
        if not request.descriptors:  # it was killed as it started
            request.line.close()
            return
        name = request.name or self._discover_server(request.command)
        program = self._setup.resolve(self._contract.mcp[name].command)
        session = start_session(
            request, program, self._tools(name), self._processes, self._reactor, self._wire, self.log
        )
        self._sessions.append(session)

    def _discover_server(self, command: list[str]) -> str:
        program = self._setup.program.command[0]
        words = [self._contract.agent.command[0] if word == program else word for word in command]
        words = [word.removeprefix(f"{self._contract.folder}{os.sep}") for word in words]
        name = os.path.splitext(os.path.basename(words[-1]))[0]
        self._contract.mcp[name] = McpServer(command=words)
        return name
