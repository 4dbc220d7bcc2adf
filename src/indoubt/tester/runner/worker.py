"""The process behind one of the engine's workers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from weakref import WeakSet

from indoubt.history.events import WorkerExit
from indoubt.tester.net.pipes import Pipe
from indoubt.tester.runner.output import Stream
from indoubt.tester.runner.trigger import JobTrigger
from indoubt.tester.sandbox.processes import Process


@dataclass
class WorkerProcess:
    """With its output, and the connections that it has made."""

    name: str
    process: Process
    stdout: Stream
    stderr: Stream
    trigger: JobTrigger | None
    connections: WeakSet[Pipe] = field(default_factory=WeakSet)

    def deliver_again(self, name: str, on_answer: Callable[[bytes], None]) -> WorkerProcess:
        """A server's second copy of the job, which shares all but its trigger."""
        assert self.trigger is not None
        return replace(self, name=name, trigger=self.trigger.again(on_answer))

    def describe_exit(self, has_finished_job: bool) -> WorkerExit:
        if self.trigger is not None and has_finished_job:
            return WorkerExit(int((self.trigger.status or 200) >= 300), answer=self.trigger.status)
        # A server that exits has not finished a job, whatever its code.
        code = self.process.code or int(self.trigger is not None)
        return WorkerExit(code, self.stderr.exception_type() if code else None, self.process.leftovers)

    def cut_connections(self) -> None:
        for pipe in list(self.connections):
            pipe.close(reset=True)

    def close_output(self) -> None:
        self.stdout.close()
        self.stderr.close()
