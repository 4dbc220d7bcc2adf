"""A Dask cluster of separate processes, on loopback."""

import json
import subprocess

from support import BIN, ENVIRONMENT, wait_for


class DaskCluster:
    def __init__(self, folder, workers):
        self._folder, self._processes = folder, []
        variables = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False", "TMPDIR": str(folder)}
        self._options = {"cwd": folder, "env": ENVIRONMENT | variables, "stderr": subprocess.DEVNULL}
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        file = folder / "scheduler.json"
        self.address = json.loads(wait_for(lambda: file.exists() and file.read_text()))["address"]
        self.workers = [self._start("worker", self.address, "--no-nanny", "--nthreads", "1") for _ in range(workers)]

    def _start(self, *words):
        on_loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self._processes.append(subprocess.Popen([BIN / "dask", *words, *on_loopback], **self._options))
        return self._processes[-1]

    def close(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()
