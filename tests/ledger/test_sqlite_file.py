"""What people and programs do to a SQLite file. A copy is whole or refused, and a moved file stops the ledger."""

import logging
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest
from support import indoubt

from indoubt import Ledger, StoreError


def fill(ledger, numbers=range(30)):
    """Returns the numbers that ran."""
    ran = []
    send = ledger.effect(key="k{number}")(lambda number: ran.append(number))
    for number in numbers:
        send(number)
    return ran


def test_a_new_ledger_is_private_and_says_where_it_is(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with caplog.at_level(logging.WARNING), Ledger("effects.db") as ledger, Ledger("effects.db"):
        fill(ledger)
        assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 3
    assert caplog.messages == [f"indoubt: made a new, empty ledger: {tmp_path / 'effects.db'}"]


READ_THEN_DIE = """
import os, subprocess, sys
from indoubt import Ledger
send = Ledger("db").effect(key="k{number}")(lambda number: None)
send(0)
for name in ("db", "db-wal", "db-shm"):
    open(name, "rb").close()
subprocess.run([sys.executable, "-c", "import sqlite3; sqlite3.connect('db').execute('PRAGMA schema_version')"])
send(1)
os.kill(os.getpid(), 9)
"""


def test_reading_the_file_in_the_worker_loses_no_commit(tmp_path):
    assert subprocess.run([sys.executable, "-c", READ_THEN_DIE], cwd=tmp_path, check=False).returncode == -9
    assert fill(Ledger(tmp_path / "db"), range(3)) == [2]


@pytest.mark.parametrize("was_closed_before", [False, True])
def test_a_plain_copy_of_a_live_ledger_is_refused(tmp_path, was_closed_before):
    if was_closed_before:
        Ledger(tmp_path / "db").close()
    with Ledger(tmp_path / "db") as ledger:
        fill(ledger)
        subprocess.run(["cp", "db", "copy"], cwd=tmp_path, check=True)
    for _ in range(2):
        with pytest.raises(StoreError, match="lacks its -wal file"):
            Ledger(tmp_path / "copy")
    assert indoubt("ledger", "audit", "--db", tmp_path / "copy").returncode == 2


def test_copies_that_are_whole_open(tmp_path):
    with Ledger(tmp_path / "db") as ledger:
        fill(ledger)
        subprocess.run("cp db both && cp db-wal both-wal", shell=True, cwd=tmp_path, check=True)
        with closing(sqlite3.connect(tmp_path / "db")) as source, closing(sqlite3.connect(tmp_path / "api")) as target:
            source.backup(target)
            source.execute("VACUUM INTO ?", [str(tmp_path / "vacuumed")])
    shutil.copy(tmp_path / "db", tmp_path / "closed")
    for name in ("both", "api", "vacuumed", "closed"):
        assert fill(Ledger(tmp_path / name)) == [], name


def test_an_old_file_under_a_newer_log_is_refused(tmp_path):
    with Ledger(tmp_path / "db") as ledger:
        fill(ledger)
    shutil.copy(tmp_path / "db", tmp_path / "mixed")
    with Ledger(tmp_path / "db") as ledger:
        fill(ledger, range(60))
        shutil.copy(tmp_path / "db-wal", tmp_path / "mixed-wal")
        with pytest.raises(StoreError, match="do not belong together"):
            Ledger(tmp_path / "mixed")


@pytest.mark.parametrize("command", ["rm db", "rm db-wal", "mv other db", "cp other db", "mv db moved"])
def test_a_file_that_is_removed_or_replaced_stops_the_ledger_for_good(tmp_path, command):
    Ledger(tmp_path / "other").close()
    ledger = Ledger(tmp_path / "db")
    fill(ledger)
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    for _ in range(2):
        with pytest.raises(StoreError, match="replaced"):
            ledger.effect(key="new")(lambda: pytest.fail("it ran"))()


def test_ctrl_c_at_any_moment_leaves_the_file_unlocked(tmp_path):
    ledger, other, interrupts = Ledger(tmp_path / "db", timeout=2), Ledger(tmp_path / "db", timeout=2), 0
    send = ledger.effect(key="k{number}")(lambda number: None)
    is_armed = False

    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        for number in range(300):
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, 0.00001 + number * 0.000002)
                send(number)
                is_armed = False
            except KeyboardInterrupt:
                is_armed, interrupts = False, interrupts + 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            other.effect(key=f"other{number}")(lambda: None)()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert interrupts > 20
    assert fill(ledger, [-1]) == [-1]


def test_ctrl_c_while_waiting_for_another_writer(tmp_path):
    ledger = Ledger(tmp_path / "db", timeout=5)
    fill(ledger, [0])
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")

        def interrupt_then_unlock():
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)
            other.execute("ROLLBACK")

        (thread := threading.Thread(target=interrupt_then_unlock)).start()
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            fill(ledger, [1])
            time.sleep(60)
        thread.join()
        other.execute("BEGIN IMMEDIATE")
        other.execute("ROLLBACK")
    assert fill(ledger, [2]) == [2]
