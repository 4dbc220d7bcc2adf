"""Receipts behind `indoubt serve`. It dates and seals them, so the times that a caller gives are not sent."""

import math
from collections.abc import Mapping
from typing import cast

import msgspec

from indoubt.ledger.remote import RemoteBackend
from indoubt.watch.plans import Plan, Terms, Version
from indoubt.watch.receipt_store import ANY_SEALS, JobRecord, Reading, ReceiptStore, check_writable
from indoubt.watch.receipts import Receipt


class RemoteReceiptStore(ReceiptStore):
    ledger: RemoteBackend

    def __init__(self, ledger: RemoteBackend) -> None:
        self.ledger, self._client = ledger, ledger.client
        self.name = self.clock_name = ledger.client.name
        self.shows_effects = ledger.role in ("reader", "admin")

    def now(self) -> float:
        return self.ledger.now()

    def record(self, receipt: Receipt) -> None:
        self._client.post("receipts", check_writable(receipt), None)

    def schedule(self, jobs: Mapping[str, Terms], now: float, by: str | None, *, is_new: bool) -> list[str]:
        # Only what differs, so that a reader can audit with the same config.
        plans = {job: job_record.plan for job, job_record in self.read(now, checks_seals=False).job_records.items()}
        written = {
            job: msgspec.to_builtins(terms) | {"grace": terms.grace}
            for job, terms in jobs.items()
            if not plans.get(job, Plan()).is_in_force(Version(terms, math.inf))
        }
        return list(self._client.post("schedules", {"jobs": written}, list[str], is_slow=True)) if written else []

    def acknowledge(self, job: str, now: float, by: str, note: str | None, seals: str | None = None) -> None:
        self._client.post(
            "acknowledgements", {"job": job, "note": note, "broken_seals": seals == ANY_SEALS}, None, is_slow=True
        )

    def read(self, now: float, *, checks_seals: bool) -> Reading:
        return self._with_assumed(self._client.get("jobs", Reading, is_slow=True, check_seals=int(checks_seals)))

    def history(self, job: str, most: int) -> tuple[JobRecord, list[Receipt]]:
        reply = self._client.get("receipts", tuple[JobRecord, list[Receipt]], job=job, most=most)
        return cast(tuple[JobRecord, list[Receipt]], reply)

    def close(self) -> None:
        self.ledger.close()
