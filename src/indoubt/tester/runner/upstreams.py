"""The user's own test servers and commands. They run outside the guard, since they may need a database."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from indoubt.tester.boundaries.http.upstream import PATIENCE_SECONDS, fetch
from indoubt.tester.contract.model import Upstream
from indoubt.tester.engine.calls import UnservedError
from indoubt.tester.runner.setup import Setup
from indoubt.tester.runtimes.program import CannotStartError

# The whole group dies when the server does, or when our end of its stdin closes, as it does even if we are killed.
_TIED_TO_US = '("$@" </dev/null; kill -KILL 0) & read _; kill -KILL 0'


def run_command(setup: Setup, words: list[str], folder: Path, url: str = "", run_id: str = "") -> bytes:
    command = setup.resolve(words).command
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env=_variables(url) | {"INDOUBT_RUN_ID": run_id},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        ending = f"exited {error.returncode}" if isinstance(error, subprocess.CalledProcessError) else "did not finish"
        raise UnservedError(f"the contract's command {Path(words[-1]).name} {ending}") from None


@contextmanager
def fresh_upstream(setup: Setup, upstream: Upstream, folder: Path) -> Iterator[str]:
    """The base URL of a server with nothing in it."""
    folder.mkdir(exist_ok=True)
    url = upstream.url or f"http://127.0.0.1:{_free_port()}"
    if not upstream.command:
        _reset(setup, upstream, folder, url)
        yield url
        return
    port = str(urlsplit(url).port)
    command = [word.replace("{port}", port) for word in setup.resolve(upstream.command).command]
    with (
        open(folder / "output.log", "wb") as log,
        subprocess.Popen(
            ["/bin/sh", "-c", _TIED_TO_US, "upstream", *command],
            cwd=folder,
            env=_variables(url) | {"PORT": port, "PYTHONPATH": _with_project(setup)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as server,
    ):
        _await_listening(server, url, upstream.command[-1])
        _reset(setup, upstream, folder, url)
        yield url


def _reset(setup: Setup, upstream: Upstream, folder: Path, url: str) -> None:
    try:
        if isinstance(upstream.reset, list):
            run_command(setup, upstream.reset, folder, url)
        elif upstream.reset is not None:
            method, path = upstream.reset.split()
            if (status := fetch(url, method, path, {}, b"").status) >= 300:
                raise UnservedError(f"{upstream.reset} answered {status}")
    except UnservedError as error:
        raise CannotStartError(f"its upstream could not be reset: {error}") from None


def _await_listening(server: "subprocess.Popen[bytes]", url: str, name: str) -> None:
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


def _variables(url: str) -> dict[str, str]:
    return {**os.environ, "UPSTREAM_URL": url, "PYTHONDONTWRITEBYTECODE": "1"}


def _with_project(setup: Setup) -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(setup.contract.folder)]))
