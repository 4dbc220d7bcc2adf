"""Drops the payloads and results of old committed effects. Key and digest stay, so the key can never run again."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from indoubt.ledger.operation import Operation, log
from indoubt.ledger.tables import EFFECTS, REQUESTS, address
from indoubt.store.base import Reader
from indoubt.store.transactions import Transaction

_BATCH = 50


class Prune(Operation[int]):
    effects: list[str]
    requests: list[str]

    def decide(self, transaction: Transaction) -> int:
        pruned = 0
        for place in self.effects:
            if (record := transaction.get(EFFECTS, place)) and record.payload is not None:
                transaction.put(EFFECTS, place, replace(record, payload=None, result=None, result_types=None))
                log(transaction, "prune", "PRUNED", record.job, record.key)
                pruned += 1
        for request_id in self.requests:
            if request := transaction.get(REQUESTS, request_id):
                transaction.put(REQUESTS, request_id, replace(request, payload=None))
        return pruned


def plan_pruning(reader: Reader, before: float) -> Iterator[Prune]:
    """Safe to plan outside a transaction, because `committed` is final."""

    def is_old(body: str) -> bool:
        record = EFFECTS.decode(body)
        return record.state == "committed" and record.updated <= before

    def has_old_effect(body: str) -> bool:
        request = REQUESTS.decode(body)
        row = request.payload is not None and reader.read(EFFECTS.name, address(request.job, request.key))
        return bool(row and is_old(row[1]))

    effects = (place for place, body in reader.scan(EFFECTS.name) if is_old(body))
    while batch := list(islice(effects, _BATCH)):
        yield Prune(batch, [])
    requests = (request_id for request_id, body in reader.scan(REQUESTS.name) if has_old_effect(body))
    while batch := list(islice(requests, _BATCH)):
        yield Prune([], batch)
