"""The database misbehaves: the error is clear, no effect runs without its intent, and no receipt is lost."""

import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress

import psycopg
import pytest
from ledgers import audit, run_sql
from postgres import Cluster
from support import need_namespaces, wait_for

from indoubt import InDoubt, Ledger, StoreError


@pytest.fixture(autouse=True)
def _no_patience(monkeypatch):
    monkeypatch.setattr("indoubt.ledger.call._RECORDING_PAUSES", (0.01,))


def test_a_newer_schema_is_refused_untouched(location):
    Ledger(location).close()
    run_sql(location, "UPDATE indoubt_schema SET version = 99")
    with pytest.raises(StoreError, match="schema version 99"):
        Ledger(location)
    assert run_sql(location, "SELECT version FROM indoubt_schema") == [(99,)]


def test_the_log_is_append_only(ledger, location):
    ledger.lookup("k")
    for statement in ("DELETE FROM indoubt_log", "UPDATE indoubt_log SET body = ''"):
        with pytest.raises((sqlite3.Error, psycopg.Error), match="append-only"):
            run_sql(location, statement)


def test_every_commit_is_flushed(ledger, location):
    if "://" in location:
        run_sql(location, f"ALTER DATABASE {location.rpartition('/')[2]} SET synchronous_commit = off")
        ledger.close()
        assert ledger.backend.store.query("SHOW synchronous_commit") == [("on",)]
    else:
        settings = [ledger.backend.store.query(f"PRAGMA {name}") for name in ("journal_mode", "synchronous")]
        assert settings == [[("wal",)], [(2,)]]


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (":memory:", "needs a file"),
        ("mysql://x", "not supported"),
        ("no/such/db", "folder exists"),
        ("junk", "corrupt"),
    ],
)
def test_a_place_that_cannot_hold_a_ledger(tmp_path, monkeypatch, place, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk").write_bytes(b"precious" * 1000)
    with pytest.raises(StoreError, match=words):
        Ledger(place)
    assert (tmp_path / "junk").read_bytes() == b"precious" * 1000


def test_a_corrupt_page_stops_the_effect(tmp_path):
    with Ledger(tmp_path / "db") as ledger:
        ledger.effect(key="k")(lambda: 1)()
    with (tmp_path / "db").open("r+b") as file:
        file.seek(2 * 4096)
        file.write(b"\xff" * 4096)
    with pytest.raises(StoreError, match="corrupt"):
        Ledger(tmp_path / "db").effect(key="k")(lambda: pytest.fail("it ran again"))()


def test_a_locked_file(tmp_path):
    ledger = Ledger(tmp_path / "db", timeout=0.05)
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other:
        lock = ledger.effect(key="k")(lambda: other.execute("BEGIN EXCLUSIVE").rowcount)
        with pytest.raises(InDoubt, match="ran, but its receipt could not be recorded"):
            lock()
        with pytest.raises(StoreError, match="locked"):
            ledger.effect(key="other")(lambda: pytest.fail("it ran without its intent"))()


FILL_THE_DISK = """
import os, sys
from indoubt import InDoubt, Ledger, StoreError
os.chdir(sys.argv[1])
open("ballast", "wb").write(bytes(200_000))
ledger, ran, done = Ledger("db"), [], []
send = ledger.effect(key="k{number}")(lambda number: ran.append(number))
try:
    for number in range(10_000):
        send(number)
        done.append(number)
except (StoreError, InDoubt) as error:
    print(error)
os.remove("ballast")
assert len(ran) == len(list(ledger.effects())) and len(ran) - len(done) <= 1
assert done and all(ledger.find(f"k{number}").state == "committed" for number in done)
send(-1)
"""


def test_a_full_disk(tmp_path):
    need_namespaces()
    script = 'mount -t tmpfs -o size=600k tmpfs "$2" && exec "$0" -c "$1" "$2"'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, sys.executable, FILL_THE_DISK]
    result = subprocess.run([*command, tmp_path], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "the disk is full" in result.stdout


def test_a_file_that_has_gone_is_not_made_anew(tmp_path):
    ledger = Ledger(tmp_path / "db")
    ledger.close()
    os.remove(tmp_path / "db")
    with pytest.raises(StoreError, match="no such file"):
        ledger.effect(key="k")(lambda: pytest.fail("it ran"))()


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_postgres_crashes_in_the_middle_of_commits():
    with closing(Cluster()) as own:
        url = own.new_database()
        ledger, ran, done, errors, stop = Ledger(url.replace("tester", "tester:SECRET")), [], [], [], threading.Event()
        send = ledger.effect(key="k{number}")(lambda number: ran.append(number))

        def work(first):
            for number in range(first, 10**6, 4):
                try:
                    send(number)
                    done.append(number)
                except (StoreError, InDoubt) as error:
                    errors.append(str(error))
                if stop.wait(0.001):
                    return

        threads = [threading.Thread(target=work, args=[first]) for first in range(4)]
        for thread in threads:
            thread.start()
        try:
            for _ in range(3):
                target = len(done) + 50
                wait_for(lambda: len(done) > target)  # noqa: B023
                own.crash()
                own.start()
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        records = {effect.key: effect.state for effect in ledger.effects()}
        assert all(records[f"k{number}"] == "committed" for number in done)
        assert all(f"k{number}" in records for number in ran)
        assert len(set(ran)) == len(ran)
        assert audit(ledger) == []
        # A restart is mostly waited out, so only a server that stays down is sure to give an error.
        with Ledger(url.replace("tester", "tester:SECRET"), timeout=1) as impatient:
            own.crash()
            with pytest.raises(StoreError) as refused:
                impatient.find("k0")
        assert all("PostgreSQL database" in error and "SECRET" not in error for error in [*errors, str(refused.value)])


def test_an_idle_connection_that_was_dropped_is_replaced(cluster):
    url = cluster.new_database()
    with Ledger(url) as ledger:
        drop = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database() "
        drop += "AND pid != pg_backend_pid()"
        run_sql(url, drop)
        assert ledger.effect(key="k")(lambda: len(run_sql(url, drop)))() == 1
        assert ledger.find("k").state == "committed"


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("DELETE FROM indoubt_documents WHERE space = 'effect'", "EFFECT_REGISTRY"),
        ("UPDATE indoubt_documents SET body = replace(body, 'in_doubt', 'not_applied')", "EFFECT_REGISTRY"),
        ("UPDATE indoubt_documents SET body = replace(body, 'forty', 'fifty')", "PAYLOAD_HASH"),
        ("DELETE FROM indoubt_documents WHERE space = 'request'", "REQUEST_REGISTRY"),
        ("DELETE FROM indoubt_documents WHERE space = 'queue/default'", "QUEUE_MISMATCH"),
        ("UPDATE indoubt_documents SET body = replace(body, '\"enqueue\"]', '\"*\"]')", "GRANT_REGISTRY"),
        ("UPDATE indoubt_documents SET body = replace(body, ',\"revoked\":true', '')", "REVOCATION_REGISTRY"),
        ("INSERT INTO indoubt_log (subject, body) SELECT subject, body FROM indoubt_log WHERE seq = 1", "UNSAFE_RETRY"),
        (
            "INSERT INTO indoubt_log (subject, body) SELECT subject, body FROM indoubt_log WHERE seq = 6",
            "DUPLICATE_EFFECT",
        ),
        (
            "INSERT INTO indoubt_log (subject, body) SELECT subject, body FROM indoubt_log WHERE seq = 6",
            "POST_REVOCATION_COMMIT",
        ),
    ],
)
def test_the_audit_notices_tampering(location, statement, code):
    with Ledger(location) as ledger:
        with suppress(InDoubt):
            ledger.effect(key="doubtful")(lambda: 1 / 0)()
        grant = ledger.grant(subject="agent", job="A", actions=["enqueue"])
        ledger.commit(ledger.begin("k", "forty", grant=grant))
        ledger.revoke(grant)
        assert audit(ledger) == []
        run_sql(location, statement)
        assert code in dict(audit(ledger))


def test_the_write_ahead_log_stays_small(tmp_path):
    with Ledger(tmp_path / "db") as ledger:
        for number in range(40):
            ledger.effect(key="{number}")(lambda number, note: None)(number, "x" * 10**6)
        assert (tmp_path / "db-wal").stat().st_size < 40 * 10**6
