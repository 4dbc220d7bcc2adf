"""Adds the lines of files up into each job's summary, and checks their seals on the way."""

from collections import defaultdict
from collections.abc import Mapping
from typing import BinaryIO

from indoubt.store.base import StoreError
from indoubt.watch.lines import LineReader
from indoubt.watch.receipts import Receipt
from indoubt.watch.rules import SKEW_TOLERANCE_SECONDS
from indoubt.watch.seals import Chain, Head, Sealer
from indoubt.watch.summary import JobSummaries, JobSummary, follow
from indoubt.watch.timetable import Timetable

MAX_JOBS = 100_000


class FileFolding:
    """It goes on from each job's base."""

    def __init__(
        self,
        sealer: Sealer,
        heads: Mapping[str, Head],
        bases: Mapping[str, Head],
        timetables: Mapping[str, Timetable],
        horizon: float,
    ) -> None:
        trusted = {job: sealer.trusted_base(job, base) for job, base in bases.items()}
        self.chains = {job: Chain(sealer, heads.get(job), trusted.get(job)) for job in {*heads, *trusted}}
        self.summaries: JobSummaries = defaultdict(JobSummary)
        self.summaries.update({job: base.summary.copy() for job, base in trusted.items() if base.summary})
        self._sealer, self._timetables, self._horizon = sealer, timetables, horizon

    @property
    def has_signed(self) -> bool:
        return any(each.last and each.last.seal and each.last.seal.signature for each in self.summaries.values())

    def add_file(self, name: str, file: BinaryIO) -> list[str]:
        """From where it stands. Returns what could not be read."""
        before = {job: summary.copy() for job, summary in self.summaries.items()}
        start, reader = file.tell() if file.seekable() else None, LineReader(name)
        for block in reader.blocks(file):
            follow(block, self.summaries, self._timetables, self._horizon, self._check_seal)
            if len(self.summaries) > MAX_JOBS:
                raise StoreError(f"{name} names more than the limit of {MAX_JOBS:,} jobs")
        # Files joined from several hosts are out of order, and would show misses and hangs that never were.
        jobs = {
            job
            for job, summary in self.summaries.items()
            if summary.is_disordered and not summary.is_sealed and (job in self._timetables or summary.open_runs)
        }
        if jobs and start is not None:
            file.seek(start)
            receipts = [each for block in LineReader(name).blocks(file) for each in block if each.job in jobs]
            self.summaries.update({job: before.get(job, JobSummary()) for job in jobs})
            receipts.sort(key=lambda receipt: receipt.at if receipt.at <= self._horizon else -1)
            follow(receipts, self.summaries, self._timetables, self._horizon)
        return reader.problems

    def as_bases(self) -> dict[str, Head]:
        return {job: self._chain_of(job).as_base(job, self.summaries[job]) for job in {*self.summaries, *self.chains}}

    def _chain_of(self, job: str) -> Chain:
        if job not in self.chains:
            self.chains[job] = Chain(self._sealer, None)
        return self.chains[job]

    def _check_seal(self, receipt: Receipt) -> None:
        summary, chain = self.summaries[receipt.job], self.chains.get(receipt.job) or self._chain_of(receipt.job)
        # Plain lines may come first, from before the job was sealed.
        if not summary.is_sealed and receipt.seal and summary.moment > receipt.seal.received + SKEW_TOLERANCE_SECONDS:
            chain.note("an unsealed line is newer than the first sealed one", summary.last)
        chain.add(receipt)
