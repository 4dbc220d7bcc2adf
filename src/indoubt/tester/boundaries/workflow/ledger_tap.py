"""Copies the agent's ledger into the history as it grows, and writes a scheduled revocation to it."""

from typing import Any

from msgspec.structs import replace

from indoubt.history.events import LedgerEntry, LedgerTables, Unserved
from indoubt.ledger.ledger import Ledger
from indoubt.ledger.operation import DEFAULT_JOB
from indoubt.ledger.tables import LOG, read_snapshot
from indoubt.store.base import StoreError
from indoubt.tester.engine.journal import Journal


class LedgerTap:
    """The tester's own client of one run's ledger."""

    def __init__(self, location: str, journal: Journal, *, keep_payloads: bool) -> None:
        self._location = location
        self._journal = journal
        self._keep_payloads = keep_payloads
        self._ledger: Ledger | None = None
        self._position = 0

    def copy_new_entries(self) -> None:
        try:
            self._ledger = self._ledger or Ledger(self._location, create=False)
            rows = list(self._ledger.backend.store.log(after=self._position))
        except StoreError:  # it does not exist yet; if it never does, the run's end says so
            return
        for position, body in rows:
            self._position = position
            self._journal.record(LedgerEntry(position, replace(LOG.decode(body), note=None)), "ledger")

    def revoke(self, job: str | None) -> None:
        self._ledger = self._ledger or Ledger(self._location)
        self._ledger.revoke(job=job or DEFAULT_JOB)
        self.copy_new_entries()

    def finish(self) -> None:
        self.copy_new_entries()
        if self._ledger is None:
            self._journal.record(Unserved("workflow.ledger: the agent made no ledger there"), "ledger")
            return
        tables = read_snapshot(self._ledger.backend.store)
        effects = [
            replace(self._redact(effect), result=None, result_types=None, ignored=None) for effect in tables.effects
        ]
        requests, messages = ([self._redact(row) for row in rows] for rows in (tables.requests, tables.messages))
        self._journal.record(
            LedgerTables(effects, requests, messages, list(tables.grants), list(tables.jobs)), "ledger"
        )

    def close(self) -> None:
        if self._ledger is not None:
            self._ledger.close()

    def _redact(self, row: Any) -> Any:
        return row if self._keep_payloads or row.payload is None else replace(row, payload="")
