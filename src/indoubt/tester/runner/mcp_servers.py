"""Runs the user's real MCP servers inside the lane, where they too are guarded and reach the stand-ins."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from indoubt.tester.boundaries.mcp.stdio import StdioSession
from indoubt.tester.boundaries.mcp.tools import Tools
from indoubt.tester.contract.model import McpServer
from indoubt.tester.engine.engine import Wire
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.probe.link import SETTINGS_VARIABLE
from indoubt.tester.runner.dialer import Dialer
from indoubt.tester.runner.output import Stream
from indoubt.tester.runner.processes import Process, Processes
from indoubt.tester.runtimes.program import Program

# The agent's values for these would take the server out of the probe's reach.
_OURS = (SETTINGS_VARIABLE, "PYTHONPATH", "PYTHONHASHSEED", "PATH")


class HttpServer:
    def __init__(self, server: McpServer, program: Program, processes: Processes, dialer: Dialer, log: Stream) -> None:
        url = urlsplit(server.url or "")
        self.address = url.netloc
        self.process: Process | None = None
        self._port = url.port or 80
        self._program, self._processes, self._dialer, self._log = program, processes, dialer, log

    def connect(self, then: Callable[[socket.socket], None]) -> None:
        if self.process is None or self.process.code is not None:
            output = [os.dup(self._log.writer) for _ in range(2)]
            self.process = self._processes.start(self._program, output, {"PORT": str(self._port)})
        self._dialer.connect(self._port, self.process, then)

    def kill(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            self._processes.stop(process)


class RelayRequest:
    """What a relay says when the agent has started it."""

    def __init__(self, line: socket.socket) -> None:
        self.line = line
        data, self.descriptors, _, _ = socket.recv_fds(line, 1 << 16, 2)
        with suppress(OSError):
            data += b"".join(iter(lambda: line.recv(1 << 16), b""))
        words, _, variables = os.fsdecode(data).partition("\0\x01\0")
        self.name, self.folder, *self.command = (words or "\0").split("\0")
        pairs = (variable.partition("=") for variable in variables.split("\0"))
        self.variables = {name: value for name, _, value in pairs if name and name not in _OURS}


def start_session(
    request: RelayRequest,
    program: Program,
    tools: Tools,
    processes: Processes,
    reactor: Reactor,
    wire: Wire,
    log: Stream,
) -> StdioSession:
    (server_input, to_server), (from_server, server_output) = os.pipe(), os.pipe()
    descriptors = [server_input, server_output, os.dup(log.writer)]
    process = processes.start(program, descriptors, request.variables, request.folder)

    def stop() -> None:
        processes.stop(process)
        request.line.close()

    agent_output, agent_input = request.descriptors
    return StdioSession(reactor, wire, tools, (agent_output, agent_input), (from_server, to_server), stop)
