"""Starts or resets the user's own test server. It runs outside the guard, since it may need a database."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from indoubt.tester.boundaries.base import RunContext
from indoubt.tester.boundaries.http.table import Upstream
from indoubt.tester.boundaries.http.upstream import fetch
from indoubt.tester.boundaries.outside_commands import PATIENCE_SECONDS, outside_variables, run_command
from indoubt.tester.errors import CannotStartError, UnservedError

# The whole group dies when the server does, or when our end of its stdin closes, as it does even if we are killed.
_TIED_TO_US = '("$@" </dev/null; kill -KILL 0) & read _; kill -KILL 0'


@contextmanager
def fresh_upstream(context: RunContext, upstream: Upstream, folder: Path) -> Iterator[str]:
    """The base URL of a server with nothing in it."""
    folder.mkdir(exist_ok=True)
    url = upstream.url or f"http://127.0.0.1:{_free_port()}"
    if not upstream.command:
        _reset(context, upstream, folder, url)
        yield url
        return
    port = str(urlsplit(url).port)
    command = [word.replace("{port}", port) for word in context.helpers.resolve(upstream.command).command]
    with (
        open(folder / "output.log", "wb") as log,
        subprocess.Popen(
            ["/bin/sh", "-c", _TIED_TO_US, "upstream", *command],
            cwd=folder,
            env=outside_variables(url) | {"PORT": port, "PYTHONPATH": _with_project(context)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as server,
    ):
        _await_listening(server, url, upstream.command[-1])
        _reset(context, upstream, folder, url)
        yield url


def _reset(context: RunContext, upstream: Upstream, folder: Path, url: str) -> None:
    try:
        if isinstance(upstream.reset, list):
            run_command(context.helpers.resolve(upstream.reset).command, folder, url)
        elif upstream.reset is not None:
            method, path = upstream.reset.split()
            if (status := fetch(url, method, path, {}, b"").status) >= 300:
                raise UnservedError(f"{upstream.reset} answered {status}")
    except UnservedError as error:
        raise CannotStartError(f"its upstream could not be reset: {error}") from None


def _await_listening(server: subprocess.Popen[bytes], url: str, name: str) -> None:
    address, deadline = urlsplit(url), time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection((address.hostname, address.port or 80)).close()
            return
        except OSError:
            time.sleep(0.005)
    raise CannotStartError(f"its upstream {name} never listened. It must take its port from PORT, or from {{port}}")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return int(placeholder.getsockname()[1])


def _with_project(context: RunContext) -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(context.contract.folder)]))
