"""What the runner knows of one worker."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from indoubt.history.events import WorkerExit
from indoubt.tester.runner.output import Stream
from indoubt.tester.runner.processes import Process
from indoubt.tester.runner.trigger import Job


@dataclass
class Worker:
    process: Process
    stdout: Stream
    stderr: Stream
    job: Job | None
    was_killed: bool = False
    has_claimed: bool = False
    dies_at: float = math.inf
    on_wake: Callable[[], None] | None = None  # set from when it is paused until its replacement starts

    def describe_exit(self, job_is_over: bool) -> WorkerExit:
        if self.job is not None and job_is_over:
            return WorkerExit(int((self.job.status or 200) >= 300), answer=self.job.status)
        # A server that exits has not finished a job, whatever its code.
        code = self.process.code or int(self.job is not None)
        return WorkerExit(code, self.stderr.exception_type() if code else None, self.process.leftovers)
