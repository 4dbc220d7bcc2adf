"""Receipts in a JSON Lines file that any script may append to. Schedules and heads are kept beside it."""

import math
import os
import sqlite3
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from indoubt.ledger.backend import Backend, open_local
from indoubt.store.base import StoreError
from indoubt.watch.database import DatabaseReceiptStore
from indoubt.watch.file_folding import FileFolding
from indoubt.watch.lines import LineReader
from indoubt.watch.operations import PLANS, Acknowledge
from indoubt.watch.plans import Acknowledgement, Plan, Terms
from indoubt.watch.receipt_store import JobRecord, Reading, ReceiptStore, check_writable
from indoubt.watch.receipts import AUDIT_JOB, Receipt
from indoubt.watch.rotation import (
    FILES_PER_KEEP,
    ROTATIONS,
    Rotation,
    is_ours,
    list_rotated,
    move_aside,
    open_receipts,
    skip_folded,
)
from indoubt.watch.rules import SKEW_TOLERANCE_SECONDS
from indoubt.watch.seals import Head, HeadSpace, Sealer
from indoubt.watch.summary import JobSummary
from indoubt.watch.timetable import Timetable, timetables_of

FILE_HEADS = HeadSpace("file head", Head)
_THE_FILE = "file"
_LOCK_SECONDS = 30


class FileReceiptStore(ReceiptStore):
    def __init__(self, path: Path, sealer: Sealer, ledger: Backend | None = None) -> None:
        self.name, self.ledger = str(path), ledger
        self._path, self._sealer = path.absolute(), sealer
        self._folder = self._path.with_name(f"{self._path.name}.watch")
        self._opened: DatabaseReceiptStore | None = None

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
            self._beside().put(FILE_HEADS, job, self._sealer.close(job, head))

    def schedule(self, jobs: Mapping[str, Terms], now: float, by: str | None, *, is_new: bool) -> list[str]:
        self.assume(jobs, now)  # so that a file in a read-only folder can still be audited
        job_records = self.read(now, checks_seals=False).job_records if is_new else {}
        old = {
            job: terms for job, terms in jobs.items() if job in job_records and job_records[job].summary != JobSummary()
        }
        new = {job: terms for job, terms in jobs.items() if job not in old}
        changed = self._beside().schedule(old, now, by, is_new=False)
        changed += self._beside().schedule(new, now, by, is_new=is_new)
        self.assume({}, now)
        return changed

    def acknowledge(self, job: str, now: float, by: str, note: str | None, seals: str | None = None) -> None:
        if job == AUDIT_JOB:
            self._beside().acknowledge(job, now, by, note, seals)
            return
        if (job_record := self.read(now, checks_seals=True).job_records.get(job)) is None:
            raise LookupError(f"no job is named {job!r}")
        job_record.check_accepted(job, seals)
        if job_record.damage is not None:
            self._mend_head(job)
            job_record = self.read(now, checks_seals=True).job_records[job]
        fingerprint = job_record.damage.fingerprint if job_record.damage else None
        self._beside().ledger.perform(Acknowledge(job, Acknowledgement(now, by, note, fingerprint)))

    def note_reported(self, failures: Mapping[str, float]) -> None:
        self._beside().note_reported(failures)

    def drop_older(self, seconds: float) -> None:
        """Call after `read`. Only a file that it has folded is deleted."""
        self._beside().drop_older(seconds)
        with self._locked() as file:
            file.seek(0)
            first = next((block[0].at for block in LineReader(self.name).blocks(file) if block), math.inf)
            if first < self.now() - seconds / FILES_PER_KEEP:
                move_aside(self._path)
            folded = self._stored_rotation().seen
            for mark, path in list_rotated(self._path).items():
                if mark in folded and is_ours(path) and path.stat().st_mtime < self.now() - seconds:
                    path.unlink()

    def read(self, now: float, *, checks_seals: bool) -> Reading:
        """A file is always read whole, seals and all."""
        plans = self._beside().documents(PLANS) if self._has_state else {}
        for job, version in self._assumed.items():
            plans[job] = plans.get(job, Plan()).followed_by(version)
        heads = self._beside().documents(FILE_HEADS) if self._has_state else {}
        timetables, horizon = timetables_of(plans), now + SKEW_TOLERANCE_SECONDS
        # Opened first: if it is moved aside meanwhile, it is then among the rotated files, and is not missed.
        with open_receipts(self._path) as file:
            rotation, problems = self._fold_rotated(timetables, horizon)
            folding = FileFolding(self._sealer, heads, rotation.bases, timetables, horizon)
            if file is not None:
                if rotation.folded_bytes:
                    skip_folded(file, rotation)
                problems += folding.add_file(self.name, file)
        summaries = folding.summaries
        jobs = {*summaries, *plans, *folding.chains}
        job_records = {job: JobRecord(plans.get(job, Plan()), summaries[job]) for job in jobs}
        for job, chain in folding.chains.items():
            if job in heads or chain.seq:
                has_head = job in heads or (self._has_state and self._beside().document(FILE_HEADS, job) is not None)
                job_records[job].damage = chain.finish(job, has_head=has_head)
                job_records[job].is_signed = self._sealer.has_key
        if self._has_state and (audits := self._beside().history(AUDIT_JOB, 0)[0]) != JobRecord():
            job_records[AUDIT_JOB] = audits
        return Reading(job_records, problems, None if file is not None else f"{self.name}: no such file")

    def history(self, job: str, most: int) -> tuple[JobRecord, list[Receipt]]:
        if job == AUDIT_JOB:
            return self._beside().history(job, most)
        job_record = self.read(self.now(), checks_seals=True).job_records.get(job, JobRecord())
        receipts, read = deque[Receipt](maxlen=most), Rotation()
        for path in [*list_rotated(self._path).values(), self._path]:
            with open_receipts(path) as file:
                if file is not None and file.seekable():
                    identity = skip_folded(file, read)
                    receipts += (
                        each for block in LineReader(path.name).blocks(file) for each in block if each.job == job
                    )
                    read.note_folded(identity, file.tell())
        return job_record, list(receipts)

    def close(self) -> None:
        for opened in (self._opened, self.ledger):
            if opened is not None:
                opened.close()

    @property
    def _has_state(self) -> bool:
        return (self._folder / "state.db").exists()

    def _stored_rotation(self) -> Rotation:
        return (self._beside().document(ROTATIONS, _THE_FILE) if self._has_state else None) or Rotation()

    def _fold_rotated(self, timetables: dict[str, Timetable], horizon: float) -> tuple[Rotation, list[str]]:
        """Two audits at once come to the same, so either may store it."""
        rotation, rotated, problems = self._stored_rotation(), list_rotated(self._path), []
        if not (new := [path for mark, path in rotated.items() if mark not in rotation.seen]):
            return rotation, []
        folding = FileFolding(self._sealer, {}, rotation.bases, timetables, horizon)
        for path in new:
            with open_receipts(path) as file:
                if file is not None:
                    identity = skip_folded(file, rotation)
                    problems += folding.add_file(str(path), file)
                    rotation.note_folded(identity, file.tell())
        is_signed = any(base.signature for base in rotation.bases.values()) or folding.has_signed
        rotation.bases, rotation.seen = folding.as_bases(), list(rotated)
        if not self.is_what_if and (self._sealer.has_key or not is_signed):
            with suppress(StoreError):  # they are then folded again at each audit
                self._beside().put(ROTATIONS, _THE_FILE, rotation)
        return rotation, problems

    def _head(self, file: BinaryIO, job: str) -> Head:
        stored = self._beside().document(FILE_HEADS, job)
        head = self._sealer.open(job, stored)
        for receipt in self._sealed_since(file, job, head.offset):
            # A writer that died after its line left the head one behind.
            if receipt.seal and (receipt.seal.seq, receipt.seal.previous) == (head.seq + 1, head.hash):
                head.seq, head.hash = receipt.seal.seq, receipt.seal.hash
        if stored is None and head.seq:
            return self._sealer.open(job, head)  # it fails the check, as a lost head should
        if stored is None:  # first, so that a line without a head always means that one was removed
            self._beside().put(FILE_HEADS, job, self._sealer.close(job, replace(head)))
        return head

    def _mend_head(self, job: str) -> None:
        with self._locked() as file:
            rotation = self._stored_rotation()
            file.seek(0)
            skip_folded(file, rotation)
            receipts, base = (
                self._sealed_since(file, job, file.tell()),
                self._sealer.trusted_base(job, rotation.bases.get(job)),
            )
            if head := self._sealer.mend(job, self._beside().document(FILE_HEADS, job), receipts, base):
                self._beside().put(FILE_HEADS, job, self._sealer.close(job, head))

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
