"""Takes the trapped calls that change or lock files to the engine, each as its own worker's."""

from collections.abc import Callable

from indoubt.history.events import ToolCall
from indoubt.tester.boundaries.files.boundary import FilesBoundary
from indoubt.tester.engine.engine import Engine
from indoubt.tester.runner.switchboard import Switchboard
from indoubt.tester.runner.worker_processes import WorkerProcesses
from indoubt.tester.sandbox.processes import Processes
from indoubt.tester.sandbox.supervisor import Trap


class FileCalls:
    """Those of one run."""

    def __init__(
        self,
        files: FilesBoundary,
        engine: Engine,
        workers: WorkerProcesses,
        processes: Processes,
        switchboard: Switchboard,
        read_stores: Callable[[], None],
    ) -> None:
        self._files, self._engine, self._workers = files, engine, workers
        self._processes, self._switchboard, self._read_stores = processes, switchboard, read_stores

    def take(self, trap: Trap) -> None:
        if self._processes.is_helpers(trap.pid):
            return
        if trap.name in ("fcntl", "flock") and self._workers.is_waiting_copys(trap.pid):
            self._files.defer(trap)
            return
        # A function that is an effect, and runs for real, is judged as a whole: nobody could tell what half of it did.
        is_in_effect = any(
            isinstance(call.event, ToolCall) and call.event.via == "function" and call.event.role == "write"
            for call in self._engine.performing
        )
        self._files.take(trap, is_fault_point=not is_in_effect)

    def submit_held(self) -> None:
        while self._files.arrived:
            caller = self._files.arrived.popleft()
            worker = self._workers.behind_thread(caller.trap.pid)
            worker.stdout.drain()
            self._read_stores()
            self._switchboard.submit(worker.name, self._files, caller, self._files.open(caller, worker.name))
