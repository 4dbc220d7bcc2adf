"""Takes in what the probe reports from inside the workers."""

from collections.abc import Callable
from urllib.parse import unquote

from indoubt.common.inputs import suggest
from indoubt.tester.boundaries.learning import Observations
from indoubt.tester.probe import protocol
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.preloading import Preloading
from indoubt.tester.sandbox.sandbox import Sandbox, StaleForkError


class Notes:
    """Those of one run."""

    def __init__(
        self,
        sandbox: Sandbox,
        clock: RunClock,
        observations: Observations,
        preloading: Preloading,
        on_problem: Callable[[str, str], None],
    ) -> None:
        self._socket, self._workspace = sandbox.notes, sandbox.workspace
        self._clock, self._observations = clock, observations
        self._preloading, self._on_problem = preloading, on_problem
        self._sites: dict[int, str] = {}  # by the client's port

    def take_site(self, port: int, header: str | None = None) -> str | None:
        return self._sites.pop(port, None) if header is None else self._workspace.describe(unquote(header))

    def drain(self) -> None:
        while True:
            try:
                data = self._socket.recv(1 << 16)
            except BlockingIOError:
                return
            self._take(protocol.decode(data))

    def _take(self, note: protocol.Message) -> None:
        match note:
            case protocol.CallSite(port, site):
                self._sites[port] = self._workspace.describe(site)
            case protocol.Waiting():
                self._clock.add_sleeper(note)
            case protocol.Woke(pipe):
                self._clock.remove_sleeper(pipe)
            case protocol.Preloadable(task):
                self._preloading.add(tuple(task))
            case protocol.NotPreloadable(library, reason):
                self._preloading.note_limit(library, reason)
            case protocol.StaleFork(library, reason):
                raise StaleForkError(library, reason)
            case protocol.Hello(protocol.VERSION):
                self._observations.has_handshake = True
            case protocol.Hello():
                self._on_problem("runner", "a worker has the probe of another indoubt; start the check again")
            case protocol.SourceLoaded(path):
                self._observations.sources.add(self._workspace.real_path(path))
            case protocol.HookAttached(name):
                self._observations.hooks.add(name)
            case protocol.UndeclaredServer(command):
                self._observations.undeclared_servers.append(list(map(self._workspace.describe, command)))
            case protocol.FunctionMissing(path, neighbours):
                hint = suggest(path.rpartition(".")[2], neighbours)
                self._on_problem("guard", f"the contract names the function {path}, which does not exist; {hint}")
