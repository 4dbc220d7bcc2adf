"""Backups, pruning, hung effects and dead letters."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest
from ledgers import audit, make_doubt, move_clock, run_sql
from support import indoubt, wait_for

from indoubt import InDoubt, Ledger, ResultUnavailable, StoreError


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_backup_holds_all_that_the_ledger_knew(ledger, location, tmp_path, request, kind):
    target = request.getfixturevalue("cluster").new_database() if kind == "postgres" else str(tmp_path / "backup")
    ledger.effect(key="long")(lambda note: note * 2)("x" * 5000)
    make_doubt(ledger)
    ledger.commit(ledger.begin("message", {"to": "A"}))
    ledger.revoke(ledger.grant(subject="agent", job="other", actions=["*"]))
    assert indoubt("ledger", "backup", target, "--db", location).returncode == 0
    with Ledger(target, create=False) as copy:
        assert (list(copy.effects()), list(copy.log())) == (list(ledger.effects()), list(ledger.log()))
        assert copy.effect(key="long")(lambda note: pytest.fail("it ran"))("x" * 5000) == "x" * 10_000
        assert copy.claim().payload == {"to": "A"}
        assert audit(copy) == []
    assert "overwrites nothing" in indoubt("ledger", "backup", target, "--db", location).stderr


def test_a_backup_that_was_cut_short_is_refused(ledger, tmp_path, monkeypatch):
    make_doubt(ledger)
    monkeypatch.setattr("indoubt.store.backup._log", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ledger.backup(tmp_path / "backup")
    with pytest.raises(StoreError, match="never finished"):
        Ledger(tmp_path / "backup")


def stored_bytes(location):
    if "://" in location:
        return run_sql(location, "SELECT pg_total_relation_size('indoubt_documents')")[0][0]
    return sum(os.path.getsize(location + ending) for ending in ("", "-wal"))


def test_pruning_gives_space_back_and_leaves_no_trace(ledger, location):
    send = ledger.effect(key="{number}")(lambda number, note: note)
    notes = [f"TRACE{os.urandom(size).hex()}" for size in [10] * 20 + [50_000] * 40]
    for number, note in enumerate(notes):
        send(number, note)
    before = stored_bytes(location)
    move_clock(ledger, 0.2)
    assert ledger.prune(0.1) == len(notes)
    assert stored_bytes(location) < before / 20
    with pytest.raises(ResultUnavailable, match="pruned"):
        send(59, notes[59])
    if "://" not in location:
        assert subprocess.run(["grep", "-q", "TRACE", location, f"{location}-wal"], check=False).returncode == 1


def test_a_hung_effect_holds_up_nobody_and_every_audit_names_it(tmp_path):
    ledger, release = Ledger(tmp_path / "effects.db", timeout=0.3), threading.Event()
    refund = ledger.effect(key="refund:A", lease=5)(lambda: release.wait())
    (thread := threading.Thread(target=refund)).start()
    try:
        wait_for(lambda: ledger.find("refund:A"))
        with pytest.raises(InDoubt, match=f"still running in process {os.getpid()}"):
            refund()
        assert "RUNNING  refund:A" in indoubt("ledger", "audit", cwd=tmp_path).stdout
        watched = indoubt("watch", "audit", "--doubt-limit", "100ms", cwd=tmp_path)
        assert (watched.returncode, "refund:A" in watched.stdout) == (1, True)
        assert (
            f"stop process {os.getpid()}"
            in indoubt("ledger", "resolve", "refund:A", "--committed", cwd=tmp_path).stderr
        )
    finally:
        release.set()
        thread.join()


def test_wait_for_ends_a_call_that_waits_for_a_lock_and_nothing_is_left_stuck(tmp_path):
    ledger, ran = Ledger(tmp_path / "db", timeout=600), []

    @ledger.effect(key="k")
    async def refund():
        ran.append(1)

    async def main():
        with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(refund(), 0.05)
        assert ran == []
        await refund()

    asyncio.run(main())
    assert ran == [1]


def test_a_clone_with_the_same_process_ids_is_not_taken_for_dead(tmp_path):
    """Another machine has its own folder for temporary files, whatever else it shares with this one."""
    source = "import indoubt, sys; indoubt.Ledger('db').effect(key='k')(lambda: print(flush=True) or input())()"
    states = {}
    for machine in ("this", "clone"):
        (folder := tmp_path / machine).mkdir()
        variables = os.environ | ({"TMPDIR": str(folder)} if machine == "clone" else {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", source], cwd=folder, env=variables, **pipes) as worker:
            worker.stdout.readline()
            assert Ledger(folder / "db").find("k").state == "running"
            worker.kill()
        states[machine] = Ledger(folder / "db").find("k").state
    assert states == {"this": "in_doubt", "clone": "running"}


def test_a_message_that_always_fails_becomes_a_dead_letter(any_ledger):
    ledger = any_ledger
    for key in ("poison", "sound"):
        ledger.commit(ledger.begin(key, key))

    def deliveries():
        keys = []
        while message := ledger.claim(lease=0.001, max_deliveries=3):
            keys.append(message.key)
            if message.key == "sound":
                ledger.acknowledge(message)
            time.sleep(0.01)
        return sorted(keys)

    assert deliveries() == ["poison"] * 3 + ["sound"]
    (letter,) = ledger.dead_letters()
    assert (letter.payload, letter.number) == ("poison", 3)
    ledger.redeliver(letter)
    assert deliveries() == ["poison"] * 3
    assert ledger.acknowledge(*ledger.dead_letters())
    assert list(ledger.dead_letters()) == []


def test_an_operator_sees_and_redelivers_a_dead_letter(tmp_path):
    ledger = Ledger(tmp_path / "effects.db")
    ledger.commit(ledger.begin("poison", 1))
    while ledger.claim(lease=0.001):
        time.sleep(0.01)
    assert "1 dead letter" in indoubt("ledger", "audit", cwd=tmp_path).stdout
    (letter,) = json.loads(indoubt("ledger", "list", "--dead", "--json", cwd=tmp_path).stdout)
    assert letter["number"] == 10
    assert indoubt("ledger", "redeliver", letter["id"], cwd=tmp_path).returncode == 0
    assert ledger.claim().key == "poison"
