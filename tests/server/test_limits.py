"""The server bounds connections and rates, and says so when it cannot watch."""

import resource
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress

from servers import ServerProcess, ServerThread
from support import wait_for

from indoubt.server import connections


def is_open(connection):
    with suppress(OSError):
        while connection.recv(1000, socket.MSG_DONTWAIT):
            pass
        return False
    with suppress(OSError):
        return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == 1
    return False


def test_a_connection_that_says_nothing_or_dawdles_is_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)
    with closing(ServerThread(str(tmp_path / "effects.db"))) as server, ExitStack() as stack:
        silent, slow, second, idle = (stack.enter_context(socket.create_connection(server.address)) for _ in range(4))
        for connection in (second, idle):
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
            connection.recv(1000)
        second.sendall(b"GET /hea")
        slow.sendall(b"GET /health HTTP/1.1\r\nLong: ")

        def has_closed_all():
            with suppress(OSError):
                slow.sendall(b"x")
            return not any(map(is_open, (silent, slow, second)))

        wait_for(has_closed_all, 30)
        assert is_open(idle)


def test_pings_get_through_a_crowd_of_idle_connections_and_the_log_says_so(tmp_path):
    options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)), "stderr": subprocess.PIPE}
    with closing(ServerProcess(str(tmp_path / "effects.db"), **options)) as server, ExitStack() as stack:
        token = server.token("ping", "job")
        for number in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            if number % 50 == 49:
                assert server.ask(None, f"GET /ping/{token}", headers={"Connection": "close"}).text == "OK"
        server.process.kill()
        assert server.process.stderr.read().count("there are 100 connections") == 1


def test_a_flood_is_refused_and_holds_up_no_other_token(tmp_path):
    with closing(ServerThread(str(tmp_path / "effects.db"), max_pings=2)) as server:
        busy, calm = server.token("ping", "busy"), server.token("ping", "calm")
        refused = wait_for(lambda: (answer := server.ask(None, f"GET /ping/{busy}")).status_code == 429 and answer)
        assert (refused.headers["Retry-After"], "2 pings a second" in refused.text) == ("1", True)
        assert server.ask(None, f"GET /ping/{calm}").status_code == 200
        server.service._bad_tokens._most = 3
        wait_for(lambda: server.ask(None, "GET /ping/guess").status_code == 429)
        time.sleep(1)
        assert server.ask(None, f"GET /ping/{busy}").status_code == 200
