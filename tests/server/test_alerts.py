import json
import random
import re
import subprocess
import threading
import time
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from apprise.plugins.discord import NotifyDiscord
from ledgers import make_doubt, run_sql
from postgres import Cluster
from servers import ServerProcess
from support import need_server, wait_for

from indoubt import Ledger
from indoubt.server.alerts import Target
from indoubt.watch.audit import Clock, judge_all
from indoubt.watch.config import Config
from indoubt.watch.connect import open_receipt_store
from indoubt.watch.receipt_store import Reading


@pytest.fixture
def pager():
    """It takes alerts while its mood is "up", refuses them while it is "down", and else never answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            alert, mood = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), server.mood
            if "poison" in alert.get("message", "") or len(alert.get("content", "")) > 2000:
                mood = "down"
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


def test_an_alert_fits_discord_however_many_jobs_it_names(tmp_path, pager, monkeypatch):
    monkeypatch.setattr(NotifyDiscord, "notify_url", f"http://127.0.0.1:{pager.server_port}")
    with Ledger(tmp_path / "e.db") as ledger, closing(open_receipt_store(tmp_path / "e.db", as_lines=False)) as store:
        target = Target(f"discord://{'1' * 18}/{'a' * 64}", ledger, 0.001)
        jobs = [f"export-{number}" for number in range(45)]
        for expected in (jobs, [*jobs, "\u00e9" * 490]):
            target.note(judge_all(store, Reading({}), Config(), Clock("test", time.time(), 0), expected), time.time())
            target.deliver()
    many, long = (alert["content"] for alert in pager.taken)
    assert re.search(r"45 changes.*earlier changes not listed.*job export-44 is NO_RECEIPT: [^\n]*Z\)$", many, re.S)
    assert ("is NO_RECEIPT" in long, pager.tried) == (True, [])


def test_an_alert_that_a_target_will_never_take_holds_up_no_other(tmp_path, pager):
    with closing(ServerProcess(str(tmp_path / "effects.db"), "--interval", "50ms", env=pager.variables)) as server:
        token = server.token("ping", "*")
        for job, taken in (("poison", 1), ("payroll", 2)):
            server.ask(None, f"GET /ping/{token}/{job}/fail")
            wait_for(lambda taken=taken: len(pager.taken) == taken)
    assert ("refused an alert" in pager.taken[0]["message"], pager.titles()[1]) == (True, "job payroll is FAILED")


@pytest.fixture
def own_cluster():
    need_server("postgres")
    with closing(Cluster()) as cluster:
        yield cluster


def test_a_database_that_is_down_is_an_alert_and_fails_health(own_cluster, pager):
    options = {"env": pager.variables, "stderr": subprocess.PIPE}
    with closing(ServerProcess(own_cluster.new_database(), "--interval", "100ms", **options)) as server:
        own_cluster.crash()
        wait_for(lambda: pager.taken)
        stranger = server.ask(None, "GET /ping/unknown")
        assert (server.ask(None, "GET /health").status_code, stranger.status_code) == (503, 503)
        assert not re.search(r"ledger0|127\.0\.0\.1", stranger.text + str(pager.taken))
        own_cluster.start()
        wait_for(lambda: len(pager.taken) == 2)
        assert (server.ask(None, "GET /health").text, pager.titles()) == (
            "OK",
            ["the server is DOWN", "the server is OK"],
        )
        server.process.kill()
        assert "ledger0" in server.process.stderr.read()


@pytest.mark.slow
def test_with_random_kills_and_outages_every_silence_and_failure_is_told_and_no_healthy_job(
    own_cluster, pager, tmp_path, full
):
    """Each job has one incident, so that no alert can stand for another's. No disturbance outlasts a healthy grace."""
    chance, rounds, stop = random.Random(0), 40 if full else 3, threading.Event()
    silent = [f"silent{number}" for number in range(rounds)]
    (tmp_path / "watch.toml").write_text('keep = "5s"\n[jobs.healthy]\nevery = "1s"\ngrace = "30s"')
    words, options = ["--interval", "100ms"], {"cwd": tmp_path, "env": pager.variables, "stderr": subprocess.DEVNULL}
    with closing(ServerProcess(own_cluster.new_database(), *words, **options)) as server:
        token, scheduler = server.token("ping", "*"), server.token("scheduler")

        def insist(secret, line, **request):
            def is_taken():
                with suppress(httpx.HTTPError):
                    return server.ask(secret, line, **request).is_success

            wait_for(is_taken)

        def stay_healthy():
            while not stop.wait(0.3):
                insist(None, f"GET /ping/{token}/healthy")

        (healthy := threading.Thread(target=stay_healthy)).start()
        outages = 0
        for number, job in enumerate(silent):
            insist(scheduler, "POST /v1/schedules", json={"jobs": {job: {"every": "0.3s", "grace": "0.2s"}}})
            for path in (job, f"failing{number}/fail", f"failing{number}"):
                insist(None, f"GET /ping/{token}/{path}")
            time.sleep(chance.uniform(0, 0.2))
            disturbance = (
                ["kill", "outage", "none"][number] if number < 3 else chance.choice(["kill", "outage", "none"])
            )
            if disturbance == "kill":
                server.kill()
                server.start()
            elif disturbance == "outage":
                own_cluster.crash()
                outages += 1
                wait_for(lambda outages=outages: pager.titles().count("the server is DOWN") == outages)
                own_cluster.start()
                wait_for(lambda outages=outages: pager.titles().count("the server is OK") == outages)
            time.sleep(0.6)
            insist(None, f"GET /ping/{token}/{job}")
            insist(scheduler, "POST /v1/schedules", json={"jobs": {job: {"paused": True}}})
        expected = {*silent, *(f"failing{number}" for number in range(rounds))}

        def told():
            return set(re.findall(r"job (\w+) is (?!OK)", " ".join(alert["message"] for alert in pager.taken)))

        wait_for(lambda: told() >= expected)
        stop.set()
        healthy.join()
    print(f"{len(expected)} incidents and {outages} outages, all told, in {len(pager.taken)} alerts")
    assert told() == expected
