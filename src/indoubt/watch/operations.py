"""The writes of `watch`, each one transaction. A job's summary is kept up to date, so an audit reads no history."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from msgspec.structs import replace

from indoubt.ledger.operation import Operation
from indoubt.ledger.tables import address
from indoubt.store.base import Reader, StoreError
from indoubt.store.documents import Space
from indoubt.store.transactions import Transaction
from indoubt.watch.plans import Acknowledgement, Plan, Version
from indoubt.watch.receipts import Receipt, words_of
from indoubt.watch.seals import Damage, Head, HeadSpace, Sealer
from indoubt.watch.summary import JobSummaries, JobSummary, follow
from indoubt.watch.timetable import Timetable, timetables_of

RECEIPTS = Space("receipt", Receipt)
HEADS = HeadSpace("receipt head", Head, read_often=True)
BASES = HeadSpace("receipt base", Head)
PLANS = Space("plan", Plan, read_often=True)
DAMAGE: Space[Damage | None] = Space("seal check", Damage | None)  # type: ignore[arg-type]


class Record(Operation[None]):
    """Many at once, so that the pings of one job do not fight over its head."""

    hopeful: ClassVar[bool] = True

    receipts: list[Receipt]
    sealer: Sealer
    _tried: str | None = None

    def decide(self, transaction: Transaction) -> None:
        if self._tried is not None and transaction.store.read(RECEIPTS.name, self._tried):
            return  # it was applied, and only the reply was lost
        heads: dict[str, Head] = {}
        summaries: JobSummaries = defaultdict(JobSummary)
        timetables: dict[str, Timetable] = {}
        for receipt in self.receipts:
            job = receipt.job
            if (head := heads.get(job)) is None:
                head = heads[job] = self.sealer.open(job, transaction.get(HEADS, job))
                summaries[job] = head.summary = head.summary or JobSummary()
                if plan := transaction.get(PLANS, job):
                    timetables |= timetables_of({job: plan})
            if _is_resent(receipt, summaries[job].last):
                continue
            sealed = self.sealer.extend(head, receipt, transaction.now)
            # With its hash in the key, a head that was set back cannot make a new receipt replace an old one.
            self._tried = address(job, f"{head.seq:012} {head.hash[:8]}")
            transaction.add(RECEIPTS, self._tried, sealed)
            follow((sealed,), summaries, timetables)
        for job, head in heads.items():
            transaction.put(HEADS, job, self.sealer.close(job, head))


def _is_resent(receipt: Receipt, last: Receipt | None) -> bool:
    return receipt.run is not None and last is not None and words_of(receipt) == words_of(last)


class Refolding:
    """Builds a summary again from the receipts. It keeps its place, so that a busy job cannot make it start over."""

    def __init__(self, job: str, plan: Plan, base: Head) -> None:
        self.job, self.plan, self.base = job, plan, base
        self._summaries: JobSummaries = defaultdict(JobSummary, {job: (base.summary or JobSummary()).copy()})
        self._after = after_base(job, base)

    def summary(self, reader: Reader) -> JobSummary:
        follow(self.receipts(reader), self._summaries, timetables_of({self.job: self.plan}))
        return self._summaries[self.job].copy()

    def receipts(self, reader: Reader) -> Iterator[Receipt]:
        for key, body in reader.scan(RECEIPTS.name, address(self.job, ""), self._after):
            self._after = key
            if (receipt := read_receipt(body)) is not None:
                yield receipt


class Schedule(Operation[list[str]]):
    versions: dict[str, Version]
    sealer: Sealer
    _refoldings: dict[str, Refolding] = {}

    def decide(self, transaction: Transaction) -> list[str]:
        changed = []
        for job, version in self.versions.items():
            plan = transaction.get(PLANS, job) or Plan()
            if plan.is_in_force(version):
                continue
            head = transaction.get(HEADS, job)
            is_new = version.is_new and head is None and version.terms.since is None
            plan = plan.followed_by(replace(version, is_new=is_new))
            transaction.put(PLANS, job, plan)
            changed.append(job)
            if head is not None and self.sealer.is_intact(job, head):
                self.sealer.need_key(job, head)
                base, begun = self.sealer.trusted_base(job, transaction.get(BASES, job)), self._refoldings.get(job)
                if begun is None or (begun.plan, begun.base) != (plan, base):
                    self._refoldings[job] = Refolding(job, plan, base)
                summary = self._refoldings[job].summary(transaction.store)
                transaction.put(HEADS, job, self.sealer.close(job, replace(head, summary=summary)))
        return changed


class MendHead(Operation[None]):
    """Only for a person's acknowledgement, since it hides that the head was changed."""

    job: str
    sealer: Sealer

    def decide(self, transaction: Transaction) -> None:
        base = self.sealer.trusted_base(self.job, transaction.get(BASES, self.job))
        refolding = partial(Refolding, self.job, transaction.get(PLANS, self.job) or Plan(), base)
        if head := self.sealer.mend(
            self.job, transaction.get(HEADS, self.job), refolding().receipts(transaction.store), base
        ):
            head.summary = refolding().summary(transaction.store)
            transaction.put(HEADS, self.job, self.sealer.close(self.job, head))


class Acknowledge(Operation[None]):
    job: str
    acknowledgement: Acknowledgement

    def decide(self, transaction: Transaction) -> None:
        plan = transaction.get(PLANS, self.job) or Plan()
        if self.acknowledgement not in plan.acknowledgements[-1:]:
            more = (*plan.acknowledgements, self.acknowledgement)
            transaction.put(PLANS, self.job, replace(plan, acknowledgements=more))


class NoteReported(Operation[None]):
    failures: dict[str, float]

    def decide(self, transaction: Transaction) -> None:
        for job, moment in self.failures.items():
            plan = transaction.get(PLANS, job) or Plan()
            if moment > plan.reported:
                transaction.put(PLANS, job, replace(plan, reported=moment))


class Put(Operation[None]):
    space: Space[object]
    key: str
    document: object

    def decide(self, transaction: Transaction) -> None:
        transaction.put(self.space, self.key, self.document)


def read_base(reader: Reader, sealer: Sealer, job: str) -> Head:
    return sealer.trusted_base(job, BASES.read(reader, job)[1])


def after_base(job: str, base: Head) -> str:
    """A key between those of the receipts that were dropped and those that are kept."""
    return address(job, f"{base.offset:012}~")


def read_receipt(body: str) -> Receipt | None:
    try:
        return RECEIPTS.decode(body)
    except StoreError:
        return None
