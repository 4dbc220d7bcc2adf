"""Starts a run's workers and helpers, as forks where that is allowed."""

import fcntl
import os
import zlib
from collections.abc import Callable, Sequence

from indoubt.tester.net.reactor import Reactor
from indoubt.tester.probe.orders import StartProcess
from indoubt.tester.probe.protocol import HELPER_VARIABLE, NODE_SITES_VARIABLE
from indoubt.tester.runner.output import Stream
from indoubt.tester.runner.plan import Plan
from indoubt.tester.runner.setup import Setup
from indoubt.tester.runtimes.program import Program
from indoubt.tester.sandbox.dialer import Dialer
from indoubt.tester.sandbox.processes import Process, Processes
from indoubt.tester.sandbox.sandbox import Sandbox


class Launcher:
    """It is also the `Helpers` that the boundaries are given."""

    def __init__(
        self, setup: Setup, plan: Plan, run_id: str, sandbox: Sandbox, reactor: Reactor, on_end: Callable[[], None]
    ) -> None:
        self.processes = Processes(sandbox, reactor, on_end)
        self.dialer = Dialer(self.processes)
        self.log: Stream | None = None  # of all the helpers
        self._setup, self._plan, self._reactor = setup, plan, reactor
        self._in_view = sandbox.workspace.in_view
        self._variables = {"INDOUBT_RUN_ID": run_id, "INDOUBT_SEED": plan.schedule.seed}
        if plan.finds_sites and not setup.contract.network.allow:  # or a real host would be sent the header
            self._variables[NODE_SITES_VARIABLE] = "1"
        self._hash_seed = "1"
        self._inputs: list[int] = []

    def resolve(self, words: list[str]) -> Program:
        return self._setup.resolve(words)

    def start_worker(self, number: int, step: int, stdout: Stream, stderr: Stream) -> Process:
        # Different for each worker, as in life, and the same for each replay.
        self._hash_seed = str(zlib.crc32(f"{self._plan.schedule.seed} {number}".encode()) or 1)
        agent, descriptors = self._setup.contract.agent, [stdout.writer, stderr.writer]
        if agent.stdin is not None and not step:
            descriptors.insert(0, self._pipe_holding(agent.stdin.encode()))
        return self._start(self.resolve(agent.then[step - 1]) if step else self._setup.program, descriptors, {}, None)

    def has_read_stdin(self) -> bool:
        """Whether a worker took all of its input. It can be asked only once."""
        return any(not os.read(reader, 1) for reader in self._inputs)

    def start_helper(
        self, words: list[str], descriptors: Sequence[int], variables: dict[str, str], folder: str | None = None
    ) -> Process:
        self.log = self.log or Stream(self._reactor, self._setup.options.watcher, "helper")
        logged = [os.dup(self.log.writer) for _ in range(1 if descriptors else 2)]
        return self._start(self.resolve(words), [*descriptors, *logged], variables | {HELPER_VARIABLE: "1"}, folder)

    def close(self) -> None:
        self.processes.kill_all()
        while self._inputs:
            os.close(self._inputs.pop())
        if self.log is not None:
            os.close(self.log.writer)
            self.log.close()

    def _pipe_holding(self, data: bytes) -> int:
        reader, writer = os.pipe()
        with open(writer, "wb") as pipe:
            if len(data) > fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ):
                fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, len(data))
            pipe.write(data)
        self._inputs.append(os.dup(reader))
        return reader

    def _start(
        self, program: Program, descriptors: list[int], variables: dict[str, str], folder: str | None
    ) -> Process:
        runtime, (first, *rest) = program.runtime, program.command
        # An interpreter stays where it is, so that its libraries do.
        command = [first if runtime.has_probe else self._in_view(first), *map(self._in_view, rest)]
        if self._setup.functions:
            command = runtime.hooked_command(self._in_view) or command
        forks = self._plan.forks and self._setup.can_fork
        entry = runtime.fork_entry(self._setup.program.runtime, self._in_view) if forks else None
        is_helper = HELPER_VARIABLE in variables
        order = StartProcess(command, entry, self._variables | variables, self._hash_seed, is_helper, folder)
        return self.processes.start(order, descriptors)
