"""A receipt store is wherever receipts and schedules are kept. The rules see all kinds alike."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from indoubt.history.ledger import Effect
from indoubt.ledger.backend import Backend
from indoubt.ledger.queue import Delivery
from indoubt.ledger.tables import check_name
from indoubt.watch.plans import Plan, Terms
from indoubt.watch.receipts import MAX_RECEIPT_BYTES, Receipt
from indoubt.watch.seals import Damage
from indoubt.watch.summary import JobSummary

MAX_HISTORY = 100_000

Location = str | os.PathLike[str]


class Expectation(Struct, frozen=True, gc=False):
    """What a generation's source said, or why it cannot be believed."""

    generation: str | None = None
    problem: str | None = None


class JobRecord(Struct, omit_defaults=True, gc=False):
    plan: Plan = Plan()
    summary: JobSummary = msgspec.field(default_factory=JobSummary, name="track")
    is_signed: bool = False
    damage: Damage | None = None
    expectation: Expectation | None = None


class Reading(Struct):
    job_records: dict[str, JobRecord] = msgspec.field(name="dossiers")
    problems: list[str] = []
    absence: str | None = None  # no fault in itself, since no job may have been due yet


class ReceiptStore(ABC):
    name: str
    clock_name: str | None = None  # None if its clock is this machine's
    ledger: Backend | None = None
    shows_effects = True

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def record(self, receipt: Receipt) -> None: ...

    @abstractmethod
    def schedule(self, jobs: Mapping[str, Terms], now: float, by: str | None, *, is_new: bool) -> list[str]:
        """Append a version for each job whose terms differ, and name those jobs."""

    @abstractmethod
    def acknowledge(self, job: str, now: float, by: str, note: str | None) -> None:
        """Accept the job's misses, hung runs and broken seals so far."""

    @abstractmethod
    def read(self, now: float, *, checks_seals: bool) -> Reading: ...

    @abstractmethod
    def history(self, job: str, most: int) -> tuple[JobRecord, list[Receipt]]:
        """With the newest receipts, oldest first."""

    @abstractmethod
    def close(self) -> None: ...

    def effects_in_doubt(self) -> list[Effect]:
        return list(self.ledger.effects(None, "in_doubt")) if self.ledger and self.shows_effects else []

    def effects_running(self) -> list[Effect]:
        return list(self.ledger.effects(None, "running")) if self.ledger and self.shows_effects else []

    def dead_letters(self) -> list[Delivery]:
        return list(self.ledger.dead_letters()) if self.ledger and self.shows_effects else []


def check_writable(receipt: Receipt) -> Receipt:
    """A line with its seal must stay below what can be read back."""
    check_name("job", receipt.job)
    text = msgspec.json.encode(receipt)
    if len(text) > MAX_RECEIPT_BYTES - 1024:
        raise ValueError(f"a receipt may be at most {MAX_RECEIPT_BYTES // 1024 - 1} KiB")
    # As it will be read: a seal over the integer 60 would not match the 60.0 that comes back.
    return msgspec.json.decode(text, type=Receipt)
