"""Receipts in a JSON Lines file that any script may append to. Schedules and heads are kept beside it."""

import os
import sqlite3
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from indoubt.ledger.backend import Backend, open_local
from indoubt.store.base import StoreError
from indoubt.watch.database import DatabaseReceiptStore
from indoubt.watch.lines import LineReader
from indoubt.watch.operations import PLANS, Acknowledge, timetables_of
from indoubt.watch.plans import Acknowledgement, Plan, Terms, Version
from indoubt.watch.receipt_store import JobRecord, Reading, ReceiptStore, check_writable
from indoubt.watch.receipts import AUDIT_JOB, Receipt
from indoubt.watch.rules import SKEW_TOLERANCE_SECONDS
from indoubt.watch.seals import Chain, Head, HeadSpace, Sealer
from indoubt.watch.summary import JobSummaries, JobSummary, follow
from indoubt.watch.timetable import Timetable

MAX_JOBS = 100_000

_HEADS = HeadSpace("file head", Head)
_LOCK_SECONDS = 30


class FileReceiptStore(ReceiptStore):
    def __init__(self, path: Path, sealer: Sealer, ledger: Backend | None = None) -> None:
        self.name, self.ledger = str(path), ledger
        self._path, self._sealer = path.absolute(), sealer
        self._folder = self._path.with_name(f"{self._path.name}.watch")
        self._opened: DatabaseReceiptStore | None = None
        self._unsaved: dict[str, Version] = {}  # so that a file in a read-only folder can still be audited

    def now(self) -> float:
        return time.time()

    def record(self, receipt: Receipt) -> None:
        job, receipt = receipt.job, check_writable(receipt)
        if job == AUDIT_JOB:  # an audit does not change what it audits
            self._beside().record(receipt)
            return
        with self._locked() as file:
            head = self._head(file, job)
            line = msgspec.json.encode(self._sealer.extend(head, receipt, self.now())) + b"\n"
            head.offset = file.seek(0, os.SEEK_END)
            file.seek(max(head.offset - 1, 0))
            # After a torn line, this one would be lost with it.
            file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)
            file.flush()
            os.fsync(file.fileno())
            self._beside().put(_HEADS, job, self._sealer.close(job, head))

    def schedule(self, jobs: Mapping[str, Terms], now: float, by: str | None, *, is_new: bool) -> list[str]:
        self._unsaved = {job: Version(terms, now) for job, terms in jobs.items()}
        job_records = self.read(now, checks_seals=False).job_records if is_new else {}
        old = {
            job: terms for job, terms in jobs.items() if job in job_records and job_records[job].summary != JobSummary()
        }
        new = {job: terms for job, terms in jobs.items() if job not in old}
        changed = self._beside().schedule(old, now, by, is_new=False)
        changed += self._beside().schedule(new, now, by, is_new=is_new)
        self._unsaved = {}
        return changed

    def acknowledge(self, job: str, now: float, by: str, note: str | None) -> None:
        if job == AUDIT_JOB:
            self._beside().acknowledge(job, now, by, note)
            return
        if (job_record := self.read(now, checks_seals=True).job_records.get(job)) is None:
            raise LookupError(f"no job is named {job!r}")
        if job_record.damage is not None:
            self._mend_head(job)
            job_record = self.read(now, checks_seals=True).job_records[job]
        fingerprint = job_record.damage.fingerprint if job_record.damage else None
        self._beside().ledger.perform(Acknowledge(job, Acknowledgement(now, by, note, fingerprint)))

    def read(self, now: float, *, checks_seals: bool) -> Reading:
        """A file is always read whole, seals and all."""
        has_folder = (self._folder / "state.db").exists()
        plans = self._beside().documents(PLANS) if has_folder else {}
        for job, version in self._unsaved.items():
            plan = plans.get(job, Plan())
            plans[job] = replace(plan, versions=(*plan.versions, version))
        heads = self._beside().documents(_HEADS) if has_folder else {}
        chains = {job: Chain(self._sealer, head) for job, head in heads.items()}
        summaries: JobSummaries = defaultdict(JobSummary)
        timetables, horizon, reader = timetables_of(plans), now + SKEW_TOLERANCE_SECONDS, LineReader(self.name)

        def witness(receipt: Receipt) -> None:
            summary, chain = summaries[receipt.job], chains.setdefault(receipt.job, Chain(self._sealer, None))
            # Plain lines may come first, from before the job was sealed.
            if (
                not summary.is_sealed
                and receipt.seal
                and summary.moment > receipt.seal.received + SKEW_TOLERANCE_SECONDS
            ):
                chain.note("an unsealed line is newer than the first sealed one", summary.last)
            chain.add(receipt)

        for block in self._blocks(reader):
            follow(block, summaries, timetables, horizon, witness)
            if len(summaries) > MAX_JOBS:
                raise StoreError(f"{self.name} names more than the limit of {MAX_JOBS:,} jobs")
        self._follow_again_in_order(summaries, timetables, horizon)
        job_records = {job: JobRecord(plans.get(job, Plan()), summaries[job]) for job in {*summaries, *plans, *chains}}
        has_folder = (self._folder / "state.db").exists()
        for job, chain in chains.items():
            has_head = job in heads or (has_folder and self._beside().document(_HEADS, job) is not None)
            job_records[job].damage, job_records[job].is_signed = (
                chain.finish(job, has_head=has_head),
                self._sealer.has_key,
            )
        if has_folder and (audits := self._beside().history(AUDIT_JOB, 0)[0]) != JobRecord():
            job_records[AUDIT_JOB] = audits
        return Reading(job_records, reader.problems, None if self._path.exists() else f"{self.name}: no such file")

    def history(self, job: str, most: int) -> tuple[JobRecord, list[Receipt]]:
        if job == AUDIT_JOB:
            return self._beside().history(job, most)
        job_record = self.read(self.now(), checks_seals=True).job_records.get(job, JobRecord())
        blocks = self._blocks(LineReader(self.name))
        return job_record, list(deque((receipt for block in blocks for receipt in block if receipt.job == job), most))

    def close(self) -> None:
        for opened in (self._opened, self.ledger):
            if opened is not None:
                opened.close()

    def _blocks(self, reader: LineReader) -> Iterator[list[Receipt]]:
        try:
            with self._path.open("rb") as file:
                yield from reader.blocks(file)
        except FileNotFoundError:  # no job has ever reported
            return
        except OSError as error:
            raise StoreError(f"{self.name}: {error.strerror}") from None

    def _follow_again_in_order(self, summaries: JobSummaries, timetables: dict[str, Timetable], horizon: float) -> None:
        """Files joined from several hosts are out of order, and would show misses and hangs that never were."""
        jobs = {
            job
            for job, summary in summaries.items()
            if summary.is_disordered and not summary.is_sealed and (job in timetables or summary.open_runs)
        }
        if jobs and self._path.is_file():
            blocks = self._blocks(LineReader(self.name))
            receipts = [receipt for block in blocks for receipt in block if receipt.job in jobs]
            summaries.update({job: JobSummary() for job in jobs})
            in_order = sorted(receipts, key=lambda receipt: receipt.at if receipt.at <= horizon else -1)
            follow(in_order, summaries, timetables, horizon)

    def _head(self, file: BinaryIO, job: str) -> Head:
        stored = self._beside().document(_HEADS, job)
        head = self._sealer.open(job, stored)
        for receipt in self._sealed_since(file, job, head.offset):
            # A writer that died after its line left the head one behind.
            if receipt.seal and (receipt.seal.seq, receipt.seal.previous) == (head.seq + 1, head.hash):
                head.seq, head.hash = receipt.seal.seq, receipt.seal.hash
        if stored is None and head.seq:
            return self._sealer.open(job, head)  # it fails the check, as a lost head should
        if stored is None:  # first, so that a line without a head always means that one was removed
            self._beside().put(_HEADS, job, self._sealer.close(job, replace(head)))
        return head

    def _mend_head(self, job: str) -> None:
        with self._locked() as file:
            if head := self._sealer.mend(job, self._beside().document(_HEADS, job), self._sealed_since(file, job, 0)):
                self._beside().put(_HEADS, job, self._sealer.close(job, head))

    def _sealed_since(self, file: BinaryIO, job: str, offset: int) -> Iterator[Receipt]:
        file.seek(offset)
        return (each for block in LineReader(self.name).blocks(file) for each in block if each.seal and each.job == job)

    def _beside(self) -> DatabaseReceiptStore:
        if self._opened is None:
            try:
                if self._path.exists() and not self._path.is_file():
                    raise StoreError(f"{self.name} is no regular file, so nothing can be kept beside it")
                self._folder.mkdir(exist_ok=True)
            except OSError as error:
                raise StoreError(f"{self._folder}: {error.strerror}") from None
            self._opened = DatabaseReceiptStore(open_local(self._folder / "state.db"), self._sealer)
        return self._opened

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """SQLite's lock works on every system, and ends with its process."""
        self._beside()
        try:
            with closing(sqlite3.connect(self._folder / "lock", timeout=_LOCK_SECONDS, isolation_level=None)) as lock:
                lock.execute("BEGIN IMMEDIATE")
                with self._path.open("a+b") as file:
                    yield file
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"{self.name}: {error}") from error
