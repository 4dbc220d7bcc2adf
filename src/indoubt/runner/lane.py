"""A place where runs happen one after another: a keeper, its sockets and a folder that is emptied in between.

Paths and ports stay the same for the lane's life, so a library that reads them as it loads stays right.
"""

import ipaddress
import json
import mmap
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from indoubt.contract.model import Contract
from indoubt.probe.channel import Channel
from indoubt.probe.link import SETTINGS_VARIABLE
from indoubt.runner.environment import address_variables, base_variables
from indoubt.runner.program import CannotStartError, Program

FORKED_HASH_SEED = "0"

_START_KEEPER = "import _indoubt_probe.keeper as keeper; keeper.main()"
_KEEPER_PATIENCE_SECONDS = 120


class NoNamespaceError(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    contract: Contract
    program: Program
    scratch: Path
    cold: bool = False
    isolate: bool = True
    unguarded: bool = False
    keep_payloads: bool = False

    @property
    def can_fork(self) -> bool:
        return self.program.entry is not None and not self.cold


def make_scratch() -> Path:
    """In memory if there is room, where an agent's fsync costs nothing. A kill loses no more there than on disk."""
    with suppress(OSError):
        memory = os.statvfs("/dev/shm")
        if memory.f_bavail * memory.f_frsize > 2**30 and not memory.f_flag & os.ST_NOEXEC:
            return Path(tempfile.mkdtemp(prefix="indoubt-", dir="/dev/shm")).resolve()
    # A socket's path must be short.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 40 else "/tmp"
    return Path(tempfile.mkdtemp(prefix="indoubt-", dir=parent)).resolve()


class Lane:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=setup.scratch))
        self.home = self.folder / "home"
        self.preloaded = 0
        self.services: dict[str, socket.socket] = {}
        self.forwards: dict[tuple[str, int], socket.socket] = {}
        self.resolver: socket.socket | None = None
        self.refusals: socket.socket | None = None
        self._sockets: list[socket.socket] = []
        self._made_by_imports: set[str] = set()
        for name in ("home", "tmp", "bells"):
            (self.folder / name).mkdir()
        self.link = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.link.bind(str(self.folder / "link"))
        self.link.setblocking(False)
        with open(self.folder / "clock", "w+b") as file:
            file.truncate(8)
            self.clock_offset = mmap.mmap(file.fileno(), 8)
        self._start_keeper()
        try:
            self._open_keeper()
        except BaseException:
            self.close()
            raise

    def ask(self, order: dict[str, Any], descriptors: tuple[int, ...] = ()) -> tuple[dict[str, Any], list[int]]:
        try:
            self.channel.send(order, descriptors)
            return self.channel.receive()
        except (EOFError, OSError):
            log = self.folder / "keeper.log"
            last_words = log.read_text(errors="replace").strip()[-2000:] if log.exists() else ""
            raise CannotStartError(f"the workers' parent process stopped answering. {last_words}") from None

    def preload(self, modules: list[str]) -> bool:
        """Have the keeper import those of `modules` that are new to it. False if it is now unsafe to fork."""
        new = modules[self.preloaded :]
        if not new:
            return True
        self.preloaded += len(new)
        self._empty()
        answer, _ = self.ask({"preload": new})
        # A fork will not make these again, so they stay.
        self._made_by_imports = {str(path) for name in ("home", "tmp") for path in (self.folder / name).rglob("*")}
        return bool(answer["single_threaded"])

    def prepare(self) -> None:
        self._empty()
        self.channel.send({"renew": True})
        contract = self.setup.contract
        for pattern in contract.agent.files:
            for source in contract.folder.glob(pattern):
                for file in source.rglob("*") if source.is_dir() else [source]:
                    if file.is_file():
                        target = self.home / file.relative_to(contract.folder)
                        target.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(file, target)
                        target.chmod(file.stat().st_mode | stat.S_IWUSR)

    def interrupt(self) -> None:
        """From any thread: the keeper sees us gone, kills its workers and leaves."""
        with suppress(OSError):
            self.channel.line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        try:
            self.keeper.wait(2)
        except subprocess.TimeoutExpired:  # deep in an import, and so without workers
            self.keeper.kill()
            self.keeper.wait()
        for resource in (self.channel.line, self.link, self.clock_offset, *self._sockets):
            resource.close()

    def _empty(self) -> None:
        for name in ("home", "tmp", "bells"):
            empty_folder(str(self.folder / name), self._made_by_imports)

    def _start_keeper(self) -> None:
        setup = self.setup
        self._variables = base_variables(setup.contract, self.home, self.folder / "tmp")
        variables = {"PYTHONHASHSEED": FORKED_HASH_SEED} | self._variables
        if not setup.can_fork:
            variables.pop("PYTHONHOME", None)
        ours, theirs = socket.socketpair()
        ours.settimeout(_KEEPER_PATIENCE_SECONDS)
        interpreter = setup.program.interpreter if setup.can_fork else [sys.executable]
        with theirs, open(self.folder / "keeper.log", "wb") as log:
            self.keeper = subprocess.Popen(
                [*interpreter, "-c", _START_KEEPER, str(theirs.fileno())],
                env=variables,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the tester alone, and the keeper cleans up after it
            )
        self.channel = Channel(ours)

    def _open_keeper(self) -> None:
        setup, contract = self.setup, self.setup.contract
        allowed = [target.rpartition(":") for target in contract.network.allow if not target.startswith("/")]
        hosts = {host: _inner_address(host, number) for number, (host, _, _) in enumerate(allowed)}
        targets = sorted({(host, int(port)) for host, _, port in allowed}) if setup.isolate else []
        forwarded = {(hosts[host], port): (host, port) for host, port in targets}
        answer, descriptors = self.ask(
            {
                "private": str(self.folder),
                "home": str(self.home),
                "project": str(contract.folder),
                "isolate": setup.isolate,
                "hosts": hosts,
                "socket_files": [target for target in contract.network.allow if target.startswith("/")],
                "listeners": [*forwarded, *[("127.0.0.1", 0)] * (len(contract.services) + 2)],
            }
        )
        if "refused" in answer:
            raise NoNamespaceError(answer["refused"])
        self._sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        sockets = iter(self._sockets)
        if setup.isolate:
            self.resolver, self.refusals = next(sockets), next(sockets)
        self.forwards = {target: next(sockets) for target in forwarded.values()}
        self.services = {name: next(sockets) for name in contract.services}
        self.model, self.proxy = sockets
        settings = {
            "link": str(self.folder / "link"),
            "clock": None if setup.cold else str(self.folder / "clock"),
            "private": str(self.folder),
            "project": str(contract.folder),
            "isolated": setup.isolate,
            "unguarded": setup.unguarded,
            "allowed": contract.network.allow,
            "entry_package": setup.program.entry_package,
        }
        urls = {name: _url(listener) for name, listener in self.services.items()}
        variables = self._variables | address_variables(contract, urls, _url(self.model), _url(self.proxy), hosts)
        variables[SETTINGS_VARIABLE] = json.dumps(settings)
        self.channel.send({"environment": variables, "forks": setup.can_fork})


def empty_folder(folder: str, kept: set[str]) -> None:
    # An agent may have made its folders read-only.
    os.chmod(folder, stat.S_IRWXU)
    for entry in list(os.scandir(folder)):
        is_folder = entry.is_dir(follow_symlinks=False)
        if is_folder:
            empty_folder(entry.path, kept)
        if entry.path not in kept:
            (os.rmdir if is_folder else os.unlink)(entry.path)


def _inner_address(host: str, number: int) -> str:
    """Where an allowed host is to be found inside the namespace."""
    try:
        return str(ipaddress.IPv4Address(host))
    except ValueError:
        return "127.0.0.1" if host == "localhost" else f"127.0.2.{number + 1}"


def _url(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}"
