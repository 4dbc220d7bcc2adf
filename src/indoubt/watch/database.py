"""Receipts in the ledger's database."""

from collections.abc import Mapping
from itertools import batched, groupby, islice
from typing import Any

from indoubt.ledger.backend import LocalBackend
from indoubt.ledger.tables import address, check_name
from indoubt.store.base import Reader
from indoubt.store.documents import Space
from indoubt.watch.operations import (
    BASES,
    DAMAGE,
    HEADS,
    PLANS,
    RECEIPTS,
    Acknowledge,
    MendHead,
    NoteReported,
    Put,
    Record,
    Schedule,
    after_base,
    read_receipt,
)
from indoubt.watch.plans import Acknowledgement, Plan, Terms, Version
from indoubt.watch.receipt_store import JobRecord, Reading, ReceiptStore, check_writable
from indoubt.watch.receipts import AUDIT_JOB, Receipt
from indoubt.watch.retention import drop_old_receipts
from indoubt.watch.seals import BROKEN_HEAD, Chain, Damage, Head, Sealer
from indoubt.watch.summary import JobSummary

_JOBS_PER_TRANSACTION = 100


class DatabaseReceiptStore(ReceiptStore):
    ledger: LocalBackend

    def __init__(self, ledger: LocalBackend, sealer: Sealer) -> None:
        self.ledger, self.sealer = ledger, sealer
        self.name = ledger.store.name
        self.clock_name = ledger.store.name if ledger.store.has_own_clock else None

    def now(self) -> float:
        return self.ledger.now()

    def record(self, receipt: Receipt) -> None:
        self.ledger.perform(Record([check_writable(receipt)], self.sealer))

    def schedule(self, jobs: Mapping[str, Terms], now: float, by: str | None, *, is_new: bool) -> list[str]:
        # What an audit has judged stays judged: a change cannot be dated before it.
        audit = (self.document(HEADS, AUDIT_JOB) or Head()).summary
        if audit is not None and audit.last is not None:
            now = max(now, min(audit.last.safe_since or 0, audit.moment))
        plans = self.documents(PLANS) if len(jobs) > 1 else {}
        versions = ((check_name("job", job), Version(terms, now, by, is_new)) for job, terms in jobs.items())
        news = ((job, version) for job, version in versions if not plans.get(job, Plan()).is_in_force(version))
        changed = []
        while batch := dict(islice(news, _JOBS_PER_TRANSACTION)):
            changed += self.ledger.perform(Schedule(batch, self.sealer))
        return changed

    def acknowledge(self, job: str, now: float, by: str, note: str | None, seals: str | None = None) -> None:
        damage = self.check_seals(check_name("job", job)).get(job)
        if (job_record := self.history(job, 0)[0]) == JobRecord():
            raise LookupError(f"no job is named {job!r}")
        job_record.check_accepted(job, seals)
        if damage is not None:
            self.ledger.perform(MendHead(job, self.sealer))
            damage = self.check_seals(job).get(job)
        self.ledger.perform(Acknowledge(job, Acknowledgement(now, by, note, damage.fingerprint if damage else None)))

    def note_reported(self, failures: Mapping[str, float]) -> None:
        for batch in batched(failures.items(), _JOBS_PER_TRANSACTION, strict=False):
            self.ledger.perform(NoteReported(dict(batch)))

    def drop_older(self, seconds: float) -> None:
        plans, before = self.documents(PLANS), self.now() - seconds
        for job, head in self.documents(HEADS).items():
            drop_old_receipts(self.ledger, self.sealer, job, head, plans.get(job, Plan()), before)

    def read(self, now: float, *, checks_seals: bool) -> Reading:
        damage = self.check_seals() if checks_seals else self.documents(DAMAGE)
        heads, plans = self.documents(HEADS), self.documents(PLANS)
        jobs = heads.keys() | plans.keys() | damage.keys()
        records = {job: self._job_record(job, plans.get(job), heads.get(job), damage.get(job)) for job in jobs}
        return self._with_assumed(Reading(records))

    def history(self, job: str, most: int, before: int | None = None) -> tuple[JobRecord, list[Receipt]]:
        """`before` is the number of a receipt."""
        job_record = self._job_record(
            job, self.document(PLANS, job), self.document(HEADS, job), self.document(DAMAGE, job)
        )
        rows = self.ledger.store.scan_back(
            RECEIPTS.name, address(job, ""), most, address(job, f"{before:012}") if before else None
        )
        return job_record, [receipt for _, body in reversed(rows) if (receipt := read_receipt(body))]

    def close(self) -> None:
        self.ledger.close()

    def check_seals(self, only: str | None = None) -> dict[str, Damage | None]:
        """Reads every receipt. The result is kept for the audits that do not."""
        with self.ledger.store.snapshot() as reader:
            found = self._find_damage(reader, only)
        known = self.documents(DAMAGE)
        for job in (found.keys() | known.keys()) if only is None else [only]:
            if found.get(job) != known.get(job) and not self.is_what_if:
                self.put(DAMAGE, job, found.get(job))
        return found

    def document[Document](self, space: Space[Document], key: str) -> Document | None:
        row = self.ledger.store.read(space.name, key)
        return space.decode(row[1]) if row else None

    def documents[Document](self, space: Space[Document], reader: Reader | None = None) -> dict[str, Document]:
        return {key: space.decode(body) for key, body in (reader or self.ledger.store).scan(space.name)}

    def put(self, space: Space[Any], key: str, document: object) -> None:
        self.ledger.perform(Put(space, key, document))

    def _find_damage(self, reader: Reader, only: str | None) -> dict[str, Damage | None]:
        heads = self.documents(HEADS, reader)
        bases = {job: self.sealer.trusted_base(job, base) for job, base in self.documents(BASES, reader).items()}
        jobs = (job for job in heads.keys() | bases.keys() if only in (None, job))
        chains = {job: Chain(self.sealer, heads.get(job), bases.get(job)) for job in jobs}
        rows = reader.scan(RECEIPTS.name, "" if only is None else address(only, ""))
        for job, own in groupby(rows, lambda row: row[0].partition("\x1f")[0]):
            chain = chains.setdefault(job, Chain(self.sealer, None))
            dropped = after_base(job, bases[job]) if job in bases else ""
            for key, body in own:
                if key > dropped:
                    chain.add_stored(job, read_receipt(body), body)
        return {job: damage for job, chain in chains.items() if (damage := chain.finish(job, has_head=job in heads))}

    def _job_record(self, job: str, plan: Plan | None, head: Head | None, damage: Damage | None) -> JobRecord:
        if head is None:
            return JobRecord(plan or Plan(), damage=damage)
        if not self.sealer.is_intact(job, head):
            damage = Damage(BROKEN_HEAD, damage.breaks if damage else 1, f"head {damage and damage.fingerprint}")
        return JobRecord(plan or Plan(), head.summary or JobSummary(), self.sealer.has_key, damage)
