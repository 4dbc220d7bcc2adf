import json
import threading
import time
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from ledgers import make_doubt, run_sql
from servers import ServerProcess
from support import wait_for

from indoubt import Ledger


@pytest.fixture
def pager():
    """It takes alerts while its mood is "up", refuses them while it is "down", and else never answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            alert, mood = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), server.mood
            (server.taken if mood == "up" else server.tried).append(alert)
            if mood == "hung":
                self.rfile.read(1)
                return
            self.send_response_only(200 if mood == "up" else 500)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.mood, server.taken, server.tried = "up", [], []
        server.variables = {"INDOUBT_ALERTS": f"json://127.0.0.1:{server.server_port}/hook-secret"}
        server.titles = lambda: [alert["title"].removeprefix("indoubt: ") for alert in server.taken]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_each_change_is_told_once_by_servers_that_share_a_database(location, pager, tmp_path):
    (tmp_path / "watch.toml").write_text('doubt_limit = 0\n[jobs.never]\nevery = "1s"\ngrace = 0')
    with ExitStack() as stack:
        options = {"cwd": tmp_path, "env": pager.variables}
        one, two = (
            stack.enter_context(closing(ServerProcess(location, "--interval", "50ms", **options))) for _ in "12"
        )
        token, ledger = one.token("worker", "a"), stack.enter_context(Ledger(location))
        changes = [
            lambda: None,
            lambda: one.ask(None, f"GET /ping/{token}/fail"),
            lambda: two.ask(None, f"GET /ping/{token}"),
            lambda: make_doubt(ledger, job="default"),
            lambda: ledger.resolve("k", committed=True),
        ]
        for number, change in enumerate(changes, 1):
            change()
            wait_for(lambda number=number: len(pager.taken) >= number)
        time.sleep(0.5)
        assert pager.titles() == [
            "job never is NO_RECEIPT",
            "job a is FAILED",
            "job a is OK",
            "effect k of default is IN_DOUBT",
            "effect k of default is OK",
        ]
        assert [effect.state for effect in ledger.effects(job="indoubt-alerts")] == ["committed"] * 5
        assert "hook-secret" not in str(run_sql(location, "SELECT * FROM indoubt_documents"))


@pytest.mark.parametrize("mood", ["down", "hung"])
def test_an_outage_and_a_kill_lose_no_alert_and_flood_nobody(tmp_path, pager, mood):
    pager.mood = mood
    with closing(ServerProcess(str(tmp_path / "effects.db"), "--interval", "50ms", env=pager.variables)) as server:
        token = server.token("worker", "*")
        server.ask(None, f"GET /ping/{token}/first/fail")
        wait_for(lambda: pager.tried)
        for number in range(60):
            server.ask(None, f"GET /ping/{token}/job{number}/fail")
        wait_for(lambda: '"FAILED":60' in str(run_sql(server.location, "SELECT body FROM indoubt_documents")))
        server.kill()
        pager.mood = "up"
        server.start()
        wait_for(lambda: len(pager.taken) == 2)
        wait_for(
            lambda: not run_sql(server.location, "SELECT 1 FROM indoubt_documents WHERE body LIKE '%\"sending\":{%'")
        )
        server.kill()
        server.start()
        server.ask(None, f"GET /ping/{token}/first")
        wait_for(lambda: len(pager.taken) == 3)
    assert pager.titles() == ["job first is FAILED", "60 changes: 60 FAILED", "job first is OK"]
    assert pager.taken[1]["message"].startswith("10 earlier changes not listed")
