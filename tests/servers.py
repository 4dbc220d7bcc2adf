"""`indoubt serve`, on loopback."""

import socket
import subprocess
import threading

import httpx
import uvicorn
from support import BIN, ENVIRONMENT, wait_for

from indoubt import Ledger
from indoubt.server.app import configure, make_app
from indoubt.server.monitor import Monitor
from indoubt.server.service import Service
from indoubt.server.tokens import create_token
from indoubt.watch.config import Config


class Served:
    def token(self, role, *jobs, subject=None, queues=()):
        with Ledger(self.location) as ledger:
            return create_token(ledger.backend, subject or role, role, list(jobs), list(queues))[0]

    def ask(self, token, line, **options):
        method, path = line.split()
        headers = options.pop("headers", {}) | ({"Authorization": f"Bearer {token}"} if token else {})
        return self.http.request(method, self.url + path, headers=headers, **options)

    def states(self, token):
        return {job["job"]: job["state"] for job in self.ask(token, "GET /v1/audit").json()["jobs"]}


class ServerThread(Served):
    """In this process, so that a test can move its clock."""

    def __init__(self, location, *, certificate=None, **options):
        options.setdefault("interval", 3600)
        self.location, self.service = location, Service(Ledger(location), Config(), **options)
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.url, self.http = (
            f"{'https' if certificate else 'http'}://127.0.0.1:{self.address[1]}",
            httpx.Client(verify=False, timeout=60),
        )
        settings = configure(make_app(self.service, Monitor(self.service)), certificate, None)
        settings.loop = "asyncio"  # uvloop's fork hooks would act on the forks of other tests
        self._server = uvicorn.Server(settings)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]])
        self._thread.start()
        wait_for(lambda: self.service.receipt_store.history("indoubt-audit", 1)[1])

    def close(self):
        self.http.close()
        self._server.should_exit = True
        self._thread.join()
        self.service.ledger.close()


class ServerProcess(Served):
    def __init__(self, location, *words, cwd=None, env=None, **options):
        self.location, self.port = location, 0
        self._words, self._options = list(map(str, words)), {"cwd": cwd, "env": ENVIRONMENT | (env or {})} | options
        self.http = httpx.Client(verify=False, timeout=60)
        self.start()

    def start(self):
        command = [BIN / "indoubt", "serve", "--db", self.location, "--port", str(self.port), *self._words]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **self._options)
        self.url = self.process.stdout.readline().split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def close(self):
        self.http.close()
        self.kill()
