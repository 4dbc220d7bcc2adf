"""Helpers for the ledger's tests."""

import sqlite3
import subprocess
from contextlib import closing, nullcontext, suppress

import psycopg
from support import ROOT, missing, need

from indoubt import InDoubt, Ledger, current
from indoubt.checker.ledger_audit import audit_ledger
from indoubt.ledger.tables import read_snapshot

RELEASE = "1a38113"

# The release passes its timeout by position, which Python 3.15 refuses.
AS_IN_OLDER_PYTHON = """
import sqlite3
sqlite3.connect = lambda path, timeout, connect=sqlite3.connect, **more: connect(path, timeout=timeout, **more)
"""


def check_out_release(folder):
    """Return the path from which Python imports the first release."""
    archive = subprocess.run([need("git"), "archive", RELEASE, "src"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        missing(f"the checkout lacks commit {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return str(folder / "src")


def audit(ledger):
    with ledger.backend.store.snapshot() as reader:
        return [(finding.code, finding.message) for finding in audit_ledger(read_snapshot(reader))]


def run_sql(location, statement):
    """Behind the ledger's back."""
    is_postgres = "://" in location
    connection = psycopg.connect(location, autocommit=True) if is_postgres else sqlite3.connect(location)
    with closing(connection):
        cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
        return rows


def move_clock(ledger, seconds):
    store = (ledger.server.service if hasattr(ledger, "server") else ledger).backend.store
    now = store.now
    store.now = lambda: now() + seconds
    if hasattr(ledger, "server"):
        ledger.backend.now = store.now


def make_doubt(ledger, key="k", job="mine"):
    with suppress(InDoubt):
        ledger.effect(key=lambda: key, job=job, action="refund")(lambda: 1 / 0)()


def refund_in_own_ledger(path, job=None):
    """Here, where a spawned process can import it."""
    ledger = Ledger(path)
    with ledger.scope(job) if job else nullcontext():
        return ledger.effect(key="k")(lambda: current().job)()
