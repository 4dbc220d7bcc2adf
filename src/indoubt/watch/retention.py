"""Drops a database's old receipts. What they added up to stays, as a base from which the chain goes on."""

from collections import defaultdict

from indoubt.ledger.backend import LocalBackend
from indoubt.ledger.operation import Operation
from indoubt.ledger.tables import address
from indoubt.store.transactions import Transaction
from indoubt.watch.operations import BASES, RECEIPTS, after_base, read_base, read_receipt
from indoubt.watch.plans import Plan
from indoubt.watch.seals import Chain, Head, Sealer
from indoubt.watch.summary import JobSummaries, JobSummary, follow
from indoubt.watch.timetable import timetables_of


class _MoveBase(Operation[None]):
    job: str
    base: Head

    def decide(self, transaction: Transaction) -> None:
        stored = transaction.get(BASES, self.job)
        if stored is None or stored.offset < self.base.offset:  # another server may have gone further
            transaction.put(BASES, self.job, self.base)


def drop_old_receipts(ledger: LocalBackend, sealer: Sealer, job: str, head: Head, plan: Plan, before: float) -> None:
    """The newest always stays. The base moves first, so a kill leaves only rows that nothing reads."""
    if head.signature and not sealer.has_key:
        return
    base = read_base(ledger.store, sealer, job)
    chain, timetables, number = Chain(sealer, None, base), timetables_of({job: plan}), base.offset
    summaries: JobSummaries = defaultdict(JobSummary, {job: base.summary or JobSummary()})
    for key, body in ledger.store.scan(RECEIPTS.name, address(job, ""), after_base(job, base)):
        receipt, place = read_receipt(body), key.rpartition("\x1f")[2].partition(" ")[0]
        is_recent = receipt is not None and receipt.seal is not None and receipt.seal.received >= before
        if is_recent or not place.isdecimal() or int(place) >= head.seq:
            break
        chain.add_stored(job, receipt, body)
        follow([receipt] if receipt and receipt.job == job else [], summaries, timetables)
        number = int(place)
    if number > base.offset:
        base = chain.as_base(job, summaries[job], number)
        ledger.perform(_MoveBase(job, base))
        ledger.store.delete(RECEIPTS.name, address(job, ""), after_base(job, base))
