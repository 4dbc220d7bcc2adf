"""A place where runs happen one after another: its first process, its sockets, its guards and its files.

Paths and ports stay the same for the sandbox's life, so a library that reads them as it loads stays right.
"""

import mmap
import os
import select
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from indoubt.tester.errors import CannotStartError
from indoubt.tester.net.dns import AddressBook
from indoubt.tester.probe import orders
from indoubt.tester.probe.protocol import VERSION, Message
from indoubt.tester.sandbox import syscalls
from indoubt.tester.sandbox.attempts import Attempt, UnreadableProcess
from indoubt.tester.sandbox.file_guard import FileGuard
from indoubt.tester.sandbox.network_guard import NetworkGuard
from indoubt.tester.sandbox.spec import SandboxSpec
from indoubt.tester.sandbox.supervisor import Supervisor, Trap
from indoubt.tester.sandbox.workspace import Workspace

MAX_LIBRARY_FILE_BYTES = 64 * 2**20

_START_INIT = "import _indoubt_probe.sandbox_init as init; init.main()"
_INIT_PATIENCE_SECONDS = 120
_INIT_EXIT_SECONDS = 2
_FIRST_PORT = 61_001  # in a network of its own, above those that the kernel hands out
_DNS_PORT = 53

# The interpreter of the first process, and its variables.
Launch = Callable[[Workspace], tuple[list[str], dict[str, str]]]


class NoIsolationError(Exception):
    """This system refuses the namespaces or the overlays that the spec asks for."""


class NoFilterError(Exception):
    """This system cannot trap a process's calls for us."""


class StaleForkError(Exception):
    """A fork would not have this library as a new interpreter does."""

    def __init__(self, library: str, reason: str) -> None:
        self.library, self.reason = library, reason


class Sandbox:
    """With namespaces, one sandbox is a template that runs nothing, and the others are forks of it."""

    def __init__(self, spec: SandboxSpec, origin: Launch | Sandbox, *, is_template: bool = False) -> None:
        self.spec = spec
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=spec.scratch))
        self.attempts: dict[Attempt, None] = {}  # in order, until the runner takes them
        self.supervisor: Supervisor | None = None
        self.on_file_call: Callable[[Trap], None] | None = None  # for each that the guard allows. It may hold the call
        self.on_clock_call: Callable[[Trap], None] | None = None
        self.preloaded: int = origin.preloaded if isinstance(origin, Sandbox) else 0
        self.variables: dict[str, str] = origin.variables if isinstance(origin, Sandbox) else {}  # of its workers
        self._stale: StaleForkError | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._log: Path = origin._log if isinstance(origin, Sandbox) else self.folder / "init.log"
        self._owned = ExitStack()
        ours, theirs = socket.socketpair()
        ours.settimeout(_INIT_PATIENCE_SECONDS)
        self.channel = orders.Channel(self._owned.enter_context(ours))
        try:
            with theirs:
                self.workspace: Workspace = Workspace(spec, self.folder)
                self._make_own_files()
                if isinstance(origin, Sandbox):
                    self.workspace.initial = origin.workspace.initial
                    origin.send(orders.Copy(), [theirs.fileno()])
                else:
                    self._launch(*origin(self.workspace), theirs)
            self._open()
            if spec.has_filter and not is_template:
                self._install_filter()
        except BaseException:
            self.close()
            raise

    def port_of(self, endpoint: str) -> int:
        return int(self.listeners[endpoint].getsockname()[1])

    def send(self, order: Message, descriptors: Sequence[int] = ()) -> None:
        with self._expecting_init():
            self.channel.send(order, descriptors)

    def receive(self) -> tuple[Any, list[int]]:
        """The first process is under the filter too, so its calls are answered while we wait for it."""
        with self._expecting_init():
            while self.supervisor is not None and not self.channel.has_message():
                ready = dict(self._poller.poll(_INIT_PATIENCE_SECONDS * 1000))
                if not ready or self.channel.socket.fileno() in ready:
                    self.channel.read()
                else:
                    self.supervisor.serve()
                    self.answer_name()
            return self.channel.receive()

    @contextmanager
    def answering_calls(self) -> Iterator[None]:
        """For while this thread may wait on a worker's lock, which the worker cannot let go of without our answer."""
        if (supervisor := self.supervisor) is None:
            yield
            return
        done = os.eventfd(0)

        def serve() -> None:
            poller = select.poll()
            poller.register(done, select.POLLIN)
            poller.register(supervisor.listener, select.POLLIN)
            while done not in dict(poller.poll()):
                supervisor.serve()

        (thread := threading.Thread(target=serve)).start()
        try:
            yield
        finally:
            os.eventfd_write(done, 1)
            thread.join()
            os.close(done)

    def answer_name(self) -> None:
        self._names.answer(self.resolver)

    def preload(self, tasks: Sequence[Any]) -> bool:
        """Have the fork server do those of `tasks` that are new to it. False if its files cannot be kept."""
        if self._stale is not None:
            raise self._stale
        new = list(tasks[self.preloaded :])
        if not new:
            return True
        self.preloaded += len(new)
        self.workspace.reset()
        self.send(orders.Preload(new))
        answer, _ = self.receive()
        if answer.left_a_thread is not None:
            self._stale = StaleForkError(answer.left_a_thread, "it needs a thread of its own while it loads")
            raise self._stale
        made = self.workspace.save(MAX_LIBRARY_FILE_BYTES)
        self.workspace.initial = made or []
        return made is not None

    def interrupt(self) -> None:
        """From any thread: the first process sees us gone, kills its workers and leaves."""
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self._owned.close()
        if self._process is not None:
            try:
                self._process.wait(_INIT_EXIT_SECONDS)
            except subprocess.TimeoutExpired:  # deep in an import, and so without workers
                self._process.kill()
                self._process.wait()
        for work in self.folder.glob("work-*/work"):  # the kernel leaves it with no permissions
            with suppress(OSError):
                work.chmod(0o700)

    @contextmanager
    def _expecting_init(self) -> Iterator[None]:
        try:
            yield
        except EOFError, OSError:
            last_words = ""
            with suppress(OSError):
                last_words = self._log.read_text(errors="replace").strip()[-2000:]
            raise CannotStartError(f"the workers' parent process stopped answering. {last_words}") from None

    def _make_own_files(self) -> None:
        self.notes = self._owned.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.notes.bind(str(self.folder / "notes"))
        self.notes.setblocking(False)
        self.listeners = {
            endpoint.name: self._owned.enter_context(
                socket.create_server(str(self.folder / endpoint.name), family=socket.AF_UNIX)
            )
            for endpoint in self.spec.endpoints
            if endpoint.is_for_probe
        }
        with open(self.folder / "clock", "w+b") as file:
            file.truncate(8)
            self.clock_offset = self._owned.enter_context(mmap.mmap(file.fileno(), 8))

    def _launch(self, interpreter: list[str], variables: dict[str, str], channel: socket.socket) -> None:
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [*interpreter, "-c", _START_INIT, str(channel.fileno())],
                env=variables,
                cwd=self.folder / "home",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[channel.fileno()],
                start_new_session=True,  # Ctrl-C is for the tester alone, and the first process cleans up after it
            )

    def _open(self) -> None:
        spec, workspace = self.spec, self.workspace
        names = [endpoint.name for endpoint in spec.endpoints if not endpoint.is_for_probe]
        hosts = (host for endpoint in spec.endpoints for host, _ in endpoint.addresses if "*" not in host)
        self._names = AddressBook(hosts, shares_machines_files=not spec.has_namespaces)
        order = orders.Open(
            folder=str(self.folder),
            seen_folder=workspace.seen_folder,
            workdir=workspace.workdir,
            namespaces=spec.has_namespaces,
            overlays=spec.overlays,
            hosts=self._names.addresses,
            allowed_sockets=list(spec.allowed_sockets),
            writable=[str(self.folder), workspace.bytecode_folder, *filter(os.path.isdir, ("/proc", "/dev/shm"))],
            resolver_port=_DNS_PORT if spec.has_namespaces else 0,
            ports=[_FIRST_PORT + number if spec.has_namespaces else 0 for number in range(len(names))],
        )
        self.send(order)
        answer, descriptors = self.receive()
        if isinstance(answer, orders.Refused):
            raise NoIsolationError(answer.reason)
        self.resolver, *sockets = (self._owned.enter_context(socket.socket(fileno=each)) for each in descriptors)
        if answer.version != VERSION:
            raise CannotStartError("indoubt was upgraded while it ran; start it again")
        self.init_pid: int = answer.pid
        self.listeners |= dict(zip(names, sockets, strict=True))
        for listener in self.listeners.values():
            listener.setblocking(False)
        workspace.attach(self.init_pid)

    def _install_filter(self) -> None:
        if syscalls.SECCOMP_CALL is None:
            raise NoFilterError(f"its system calls are not known for {os.uname().machine}")
        try:
            os.close(os.open(f"/proc/{self.init_pid}/mem", os.O_RDWR))
            root = os.open(f"/proc/{self.init_pid}/root", os.O_PATH)
        except OSError as error:
            raise NoFilterError(f"a parent may not read its child's memory: {error.strerror}") from None
        self._owned.callback(os.close, root)
        program = syscalls.build_filter(traps_reads=self.spec.traces_reads)
        self.send(orders.InstallFilter(syscalls.SECCOMP_CALL, program.hex()))
        answer, descriptors = self.receive()
        if isinstance(answer, orders.Refused):
            raise NoFilterError(answer.reason)
        self._owned.callback(os.close, descriptors[0])
        self.supervisor = self._make_supervisor(descriptors[0], root)
        self._poller = select.poll()
        for descriptor in (descriptors[0], self.resolver.fileno(), self.channel.socket.fileno()):
            self._poller.register(descriptor, select.POLLIN)

    def _make_supervisor(self, listener: int, root: int) -> Supervisor:
        report = self.attempts.setdefault
        ports = {each: self.port_of(each.name) for each in self.spec.endpoints if not each.is_for_probe}
        by_rank = sorted(ports.items(), key=lambda each: not each[0].is_usual)
        redirects = {address: port for endpoint, port in by_rank for address in endpoint.addresses}
        all_ports = self.resolver.getsockname()[1], set(ports.values()), redirects
        files = FileGuard(self.spec, root, self.workspace, report)
        self._owned.callback(files.remove_shared_memory)
        patterns = sorted((pattern, each.name) for each in self.spec.endpoints for pattern in each.socket_files)
        sockets = {pattern: str(self.folder / name) for pattern, name in reversed(patterns)}  # a * sorts first
        network = NetworkGuard(self.spec, self.init_pid, all_ports, (self._names, files), report, sockets)

        def decide(trap: Trap) -> int:
            if trap.name in syscalls.NETWORK_CALLS:
                return network.decide(trap)
            if trap.name in syscalls.CLOCK_CALLS:
                if self.on_clock_call is not None:
                    self.on_clock_call(trap)
                return 0
            error = 0 if trap.name in syscalls.DESCRIPTOR_CALLS else files.decide(trap)
            if not error and trap.result is None and self.on_file_call is not None:
                self.on_file_call(trap)
            return error

        return Supervisor(listener, decide, lambda pid: report(UnreadableProcess(pid)))
