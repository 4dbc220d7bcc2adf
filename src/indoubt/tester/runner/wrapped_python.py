"""The tester's side of a hand-over: a fork takes the place of each Python that a wrapper starts."""

import os
import re
import socket
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from indoubt.tester.boundaries.base import Accepted
from indoubt.tester.net.pipes import Pipe, peer_pid
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.probe.orders import Channel, StartProcess
from indoubt.tester.probe.protocol import NODE_SITES_VARIABLE
from indoubt.tester.runner.preloading import SANDBOX_FOLDER, ForkServer, Preloading
from indoubt.tester.runtimes.python import python_runtime
from indoubt.tester.sandbox.idleness import is_python
from indoubt.tester.sandbox.processes import Process, Processes
from indoubt.tester.sandbox.sandbox import Sandbox

_FORKED, _RUN_AND_REPORT, _RUN = b"F", b"R", b"N"
_OF_EACH_WORKER = ("PYTHONHASHSEED", "INDOUBT_RUN_ID", "INDOUBT_SEED", NODE_SITES_VARIABLE)


class WrappedPythons:
    """Those of one run."""

    def __init__(
        self,
        sandbox: Sandbox,
        reactor: Reactor,
        processes: Processes,
        preloading: Preloading,
        *,
        forks: bool,
        worker_of: Callable[[Accepted], Process],
    ) -> None:
        self._sandbox, self._reactor, self._processes = sandbox, reactor, processes
        self._preloading, self._forks, self._worker_of = preloading, forks, worker_of

    def accept(self, accepted: Accepted) -> None:
        # Not read here: its own call to send is trapped, and waits for the reactor.
        self._reactor.pipes.add(accepted[0])
        self._reactor.watch(accepted[0].fileno(), partial(self._answer, accepted))

    def _answer(self, accepted: Accepted) -> None:
        connection, streams = accepted[0], list[int]()
        self._reactor.forget(connection.fileno())
        with suppress(EOFError, OSError), connection:  # it may be killed at any moment
            try:
                started, streams = Channel(connection).receive()
                order, answer = self._decide(peer_pid(connection), started.executable, started.path)
                if order is None:
                    connection.send(answer)
                else:
                    self._stand_in(connection, self._worker_of(accepted), order, list(map(os.dup, streams)))
            finally:
                for descriptor in streams:
                    os.close(descriptor)

    def _decide(self, pid: int, executable: str, path: list[str]) -> tuple[StartProcess | None, bytes]:
        workspace, server = self._sandbox.workspace, self._preloading.server
        status, folder = Path(f"/proc/{pid}/status").read_text(errors="replace"), os.readlink(f"/proc/{pid}/cwd")
        _, *arguments = _read_words(f"/proc/{pid}/cmdline")
        variables = dict(entry.partition("=")[::2] for entry in _read_words(f"/proc/{pid}/environ"))
        command = [workspace.real_path(executable), *arguments]
        runtime = python_runtime(command, Path(workspace.our_path(folder)))
        changed = self._changed_by_wrapper(variables)
        # An environment that was made during the run is gone after it.
        is_lasting = os.path.exists(command[0]) and not command[0].startswith(workspace.seen_folder)
        if not runtime.can_fork or not is_lasting or "-packages" in changed.get("PYTHONPATH", ""):
            return None, _RUN
        if self._has_python_parent(status):  # which may count on its child's id, or have passed it more descriptors
            return None, _RUN
        package = runtime.entry_package or ""
        if server is None:
            changed.pop("PYTHONPATH", None)
            self._preloading.note_wrapped(ForkServer(runtime, changed))
            return None, _RUN_AND_REPORT + package.encode()
        is_alike = runtime.init_interpreter[1:] == server.runtime.init_interpreter[1:]
        is_alike = is_alike and _pythons_own(changed) == _pythons_own(server.variables)
        entry = runtime.fork_entry(server.runtime, str) if is_alike else None
        if entry is None or not self._forks or _has_other_streams(pid):
            return None, _RUN if entry is None else _RUN_AND_REPORT + package.encode()
        entry |= {"path": path, "package": package, "umask": int(_field(status, "Umask"), 8)}
        return StartProcess(command, entry, variables, "0", is_helper=True, folder=folder), _FORKED

    def _stand_in(self, connection: socket.socket, worker: Process, order: StartProcess, streams: list[int]) -> None:
        placeholder = peer_pid(connection)
        fork = self._processes.start_in_place_of(placeholder, worker, order, streams)
        pipe = Pipe.over(self._reactor, connection, lambda _: fork.kill())
        pipe.send(b"%s%8d" % (_FORKED, fork.pid))
        fork.when_ended(lambda code: pipe.send(b"%8d" % code, then_close=True))

    def _changed_by_wrapper(self, variables: dict[str, str]) -> dict[str, str]:
        folder, usual = self._sandbox.workspace.seen_folder, self._sandbox.variables
        changed = {name: value for name, value in variables.items() if usual.get(name) != value}
        return {
            name: value.replace(folder, SANDBOX_FOLDER)
            for name, value in changed.items()
            if name not in _OF_EACH_WORKER
        }

    def _has_python_parent(self, status: str) -> bool:
        parent = int(_field(status, "PPid"))
        return parent != self._sandbox.init_pid and is_python(parent)


def _read_words(path: str) -> list[str]:
    return os.fsdecode(Path(path).read_bytes()).split("\0")[:-1]


def _field(status: str, name: str) -> str:
    return str(re.findall(rf"\n{name}:\s*(\d+)", status)[0])


def _pythons_own(variables: Mapping[str, str]) -> dict[str, str]:
    """An interpreter reads these as it starts. Its path is passed on apart."""
    return {name: value for name, value in variables.items() if name.startswith("PYTHON") and name != "PYTHONPATH"}


def _has_other_streams(pid: int) -> bool:
    """Beyond the usual three and its connection to us. A file does not count: it is there for its lock."""
    others = [entry for entry in list(os.scandir(f"/proc/{pid}/fd")) if int(entry.name) > 2]
    return sum(not stat.S_ISREG(entry.stat().st_mode) for entry in others) > 1
