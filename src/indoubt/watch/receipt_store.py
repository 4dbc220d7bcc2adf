"""A receipt store is wherever receipts and schedules are kept. The rules see all kinds alike."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from indoubt.history.ledger import Effect
from indoubt.ledger.backend import Backend
from indoubt.ledger.queue import Delivery
from indoubt.ledger.tables import check_name
from indoubt.watch.plans import Plan, Terms, Version
from indoubt.watch.receipts import MAX_RECEIPT_BYTES, Receipt
from indoubt.watch.seals import Damage
from indoubt.watch.summary import JobSummary, follow
from indoubt.watch.timetable import timetables_of

MAX_HISTORY = 100_000
ANY_SEALS = "any"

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

    @property
    def new_damage(self) -> Damage | None:
        """Unless it has been acknowledged."""
        accepted = self.plan.acknowledgements[-1].damage if self.plan.acknowledgements else None
        return None if self.damage is None or self.damage.fingerprint == accepted else self.damage

    def check_accepted(self, job: str, seals: str | None) -> None:
        """A broken seal is accepted only by one who means to."""
        if (damage := self.new_damage) is not None and seals not in (ANY_SEALS, damage.fingerprint):
            raise ValueError(
                f"{job} has a broken seal: {damage}. Nothing was acknowledged. If you know the cause, reload its "
                "page and acknowledge there, or pass --broken-seals"
            )


class Reading(Struct):
    job_records: dict[str, JobRecord] = msgspec.field(name="dossiers")
    problems: list[str] = []
    absence: str | None = None  # no fault in itself, since no job may have been due yet


class ReceiptStore(ABC):
    name: str
    clock_name: str | None = None  # None if its clock is this machine's
    ledger: Backend | None = None
    shows_effects = True
    is_what_if = False  # then nothing is stored
    _assumed: Mapping[str, Version] = {}

    def assume(self, jobs: Mapping[str, Terms], now: float) -> None:
        """Read as if these schedules had been recorded."""
        self._assumed = {job: Version(terms, now) for job, terms in jobs.items()}

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def record(self, receipt: Receipt) -> None: ...

    @abstractmethod
    def schedule(self, jobs: Mapping[str, Terms], now: float, by: str | None, *, is_new: bool) -> list[str]:
        """Append a version for each job whose terms differ, and name those jobs."""

    @abstractmethod
    def acknowledge(self, job: str, now: float, by: str, note: str | None, seals: str | None = None) -> None:
        """Accept the job's misses, failures and hung runs so far. `seals` is the fingerprint of damage, or "any"."""

    def note_reported(self, failures: Mapping[str, float]) -> None:
        """Each job's failures up to that time have been told of. A server notes its own alerts alone."""
        return

    def drop_older(self, seconds: float) -> None:
        """A server does that by its own config."""
        return

    @abstractmethod
    def read(self, now: float, *, checks_seals: bool) -> Reading: ...

    @abstractmethod
    def history(self, job: str, most: int) -> tuple[JobRecord, list[Receipt]]:
        """With the newest receipts, oldest first."""

    @abstractmethod
    def close(self) -> None: ...

    def _with_assumed(self, reading: Reading) -> Reading:
        for job, version in self._assumed.items():
            record = reading.job_records.setdefault(job, JobRecord())
            if not record.plan.is_in_force(version):
                record.plan, record.summary = record.plan.followed_by(version), JobSummary()
                summaries = defaultdict(JobSummary, {job: record.summary})
                follow(self.history(job, MAX_HISTORY)[1], summaries, timetables_of({job: record.plan}))
        return reading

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
