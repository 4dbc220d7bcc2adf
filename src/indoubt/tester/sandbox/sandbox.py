"""A place where runs happen one after another: a keeper, its sockets and a folder that is emptied in between.

Paths and ports stay the same for the lane's life, so a library that reads them as it loads stays right.
"""

import ipaddress
import json
import mmap
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from indoubt.tester.probe.channel import Channel
from indoubt.tester.probe.detours import HOSTS_ADDRESS
from indoubt.tester.probe.link import SETTINGS_VARIABLE
from indoubt.tester.runner.environment import address_variables, base_variables, trust_variables
from indoubt.tester.runner.savepoint import Files
from indoubt.tester.runner.setup import Setup
from indoubt.tester.runner.shims import relay_command, stdio_servers, write_shims
from indoubt.tester.runtimes.program import CannotStartError
from indoubt.tester.sandbox.workspace import Workspace

FORKED_HASH_SEED = "0"

Chore = tuple[str | int, ...]  # an import, or other work that a fork server can do once for all its workers

_START_KEEPER = "import _indoubt_probe.sandbox_init as keeper; keeper.main()"
_KEEPER_PATIENCE_SECONDS = 120
_KEEPER_EXIT_SECONDS = 2
_LINES = ("calls", "relays")


class NoNamespaceError(Exception):
    pass


class Lane:
    def __init__(self, setup: Setup, template: "Lane | None" = None) -> None:
        """With a template, which must be isolated and never run anything, the keeper is a fork of that lane's."""
        self.setup = setup
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=setup.scratch))
        self.home = self.folder / "home"
        self.preloaded: int = template.preloaded if template else 0
        self.resolver: socket.socket | None = None
        self.refusals: socket.socket | None = None
        self._sockets: list[socket.socket] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._allowed = [target.rpartition(":") for target in setup.contract.network.allow if target[0] != "/"]
        self._hosts = {host: _inner_address(host, number) for number, (host, _, _) in enumerate(self._allowed)}
        self.workspace: Workspace = Workspace(self.folder, template.workspace if template else None)
        self.link = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.link.bind(str(self.folder / "link"))
        self.link.setblocking(False)
        self.calls, self.relays = (
            socket.create_server(str(self.folder / name), family=socket.AF_UNIX) for name in _LINES
        )
        with open(self.folder / "clock", "w+b") as file:
            file.truncate(8)
            self.clock_offset = mmap.mmap(file.fileno(), 8)
        ours, theirs = socket.socketpair()
        ours.settimeout(_KEEPER_PATIENCE_SECONDS)
        self.channel = Channel(ours)
        self._log: Path = template._log if template else self.folder / "keeper.log"
        try:
            if template:
                with theirs:
                    template.tell({"copy": str(self.folder)}, (theirs.fileno(),))
                self._take_sockets(*self.hear())
            else:
                self._start_keeper(theirs)
        except BaseException:
            self.close()
            raise

    def tell(self, order: dict[str, Any], descriptors: tuple[int, ...] = ()) -> None:
        with self._expecting_keeper():
            self.channel.send(order, descriptors)

    def hear(self) -> tuple[dict[str, Any], list[int]]:
        with self._expecting_keeper():
            return self.channel.receive()

    @contextmanager
    def _expecting_keeper(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            last_words = ""
            with suppress(OSError):
                last_words = self._log.read_text(errors="replace").strip()[-2000:]
            raise CannotStartError(f"the workers' parent process stopped answering. {last_words}") from None

    def preload(self, chores: list[Chore]) -> bool:
        """Have the keeper do those of `chores` that are new to it. False if it is now unsafe to fork."""
        new = chores[self.preloaded :]
        if not new:
            return True
        self.preloaded += len(new)
        self.workspace.empty()
        self.tell({"preload": new})
        answer, _ = self.hear()
        self.workspace.keep_present_files()
        return bool(answer["single_threaded"])

    def prepare(self, saved: Files | None) -> None:
        self.workspace.empty()
        self.tell({"renew": True})
        self.workspace.fill(self.setup.contract, saved)

    def interrupt(self) -> None:
        """From any thread: the keeper sees us gone, kills its workers and leaves."""
        with suppress(OSError):
            self.channel.line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        if self._process is not None:
            try:
                self._process.wait(_KEEPER_EXIT_SECONDS)
            except subprocess.TimeoutExpired:  # deep in an import, and so without workers
                self._process.kill()
                self._process.wait()
        self.clock_offset.close()
        for line in (self.channel.line, self.link, self.calls, self.relays, *self._sockets):
            line.close()

    def _forward_targets(self) -> list[tuple[str, int]]:
        return sorted({(host, int(port)) for host, _, port in self._allowed}) if self.setup.isolate else []

    def _start_keeper(self, line: socket.socket) -> None:
        setup, contract = self.setup, self.setup.contract
        variables = base_variables(contract, self.home, self.folder / "tmp")
        own_variables = {"PYTHONHASHSEED": FORKED_HASH_SEED} | variables
        if not setup.can_fork:
            own_variables.pop("PYTHONHOME", None)
        interpreter = setup.program.interpreter if setup.can_fork else [sys.executable]
        with line, open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [*interpreter, "-c", _START_KEEPER, str(line.fileno())],
                env=own_variables,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[line.fileno()],
                start_new_session=True,  # Ctrl-C is for the tester alone, and the keeper cleans up after it
            )
        forwards = [(self._hosts[host], port) for host, port in self._forward_targets()]
        own_listeners = [("127.0.0.1", 0)] * (len(self._served_names()) + 2)
        host_names = {host.partition(":")[0]: HOSTS_ADDRESS for host in contract.hosts}
        self.tell(
            {
                "private": str(self.folder),
                "home": str(self.home),
                "project": str(contract.folder),
                "isolate": setup.isolate,
                "hosts": self._hosts | host_names,
                "socket_files": [target for target in contract.network.allow if target[0] == "/"],
                "listeners": [*forwards, *own_listeners, *self._host_listeners()],
            }
        )
        self._take_sockets(*self.hear())
        urls = {name: _url(listener) for name, listener in self.services.items()}
        # Python in a namespace is held twice over already, and proxy variables change how its clients connect.
        proxy = None if setup.isolate and (setup.program.is_python or setup.draft) else _url(self.proxy)
        variables |= address_variables(contract, urls, _url(self.model), proxy, self._hosts | host_names)
        variables |= trust_variables(setup.authority.file) if setup.authority else {}
        if stdio_servers(contract) and not setup.program.is_python:
            variables["PATH"] = f"{write_shims(setup, self.folder)}{os.pathsep}{variables.get('PATH', os.defpath)}"
        variables[SETTINGS_VARIABLE] = json.dumps(self._probe_settings())
        self.tell({"environment": variables, "forks": setup.can_fork})

    def _take_sockets(self, answer: dict[str, Any], descriptors: list[int]) -> None:
        if "refused" in answer:
            raise NoNamespaceError(answer["refused"])
        self.keeper_pid: int = answer["pid"]
        self._sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        sockets = iter(self._sockets)
        if self.setup.isolate:
            self.resolver, self.refusals = next(sockets), next(sockets)
        self.forwards = {target: next(sockets) for target in self._forward_targets()}
        self.services = {name: next(sockets) for name in self._served_names()}
        self.model, self.proxy, *self.host_listeners = sockets

    def _served_names(self) -> list[str]:
        contract = self.setup.contract
        return [*contract.services, *(name for name, server in contract.mcp.items() if server.url)]

    def _host_listeners(self) -> list[tuple[str, int]]:
        if self.setup.authority is None:
            return []
        ports = {80, 443} | {int(host.partition(":")[2] or 443) for host in self.setup.contract.hosts}
        return [(HOSTS_ADDRESS, port) for port in sorted(ports)] if self.setup.isolate else [("127.0.0.1", 0)]

    def _probe_settings(self) -> dict[str, Any]:
        setup = self.setup
        contract = setup.contract
        stand_ins = [*self.services.values(), self.model, self.proxy, *self.host_listeners]
        programs = [setup.program, *(setup.resolve(server.command) for server in contract.mcp.values())]
        fixed_urls = {name: server.url for name, server in contract.mcp.items() if server.url and not server.env}
        return {
            "link": str(self.folder / "link"),
            "clock": None if setup.cold else str(self.folder / "clock"),
            "private": str(self.folder),
            "project": str(setup.contract.folder),
            "isolated": setup.isolate,
            "unguarded": setup.unguarded,
            "allowed": [*setup.contract.network.allow, *(_url(own).removeprefix("http://") for own in stand_ins)],
            "entry_packages": [program.entry_package for program in programs],
            "authority": setup.authority and str(setup.authority.file),
            "hosts": [host.partition(":")[0] for host in contract.hosts],
            "hosts_port": _port(self.host_listeners[0]) if self.host_listeners and not setup.isolate else None,
            "local_ports": {urlsplit(url).port or 80: _port(self.services[name]) for name, url in fixed_urls.items()},
            "stdio_servers": stdio_servers(contract),
            "relay": relay_command(self.folder),
            "discovers": setup.draft is not None,
            "functions": contract.functions,
            "observes": setup.observes,
            "calls": str(self.folder / "calls"),
        }


def _inner_address(host: str, number: int) -> str:
    """Where an allowed host is to be found inside the namespace."""
    try:
        return str(ipaddress.IPv4Address(host))
    except ValueError:
        return "127.0.0.1" if host == "localhost" else f"127.0.2.{number + 1}"


def _url(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{_port(listener)}"


def _port(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])
