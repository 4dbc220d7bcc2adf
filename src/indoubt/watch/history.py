"""A job's receipts, each with its standing. An old one is kept, and points to its successor."""

from msgspec import Struct

from indoubt.watch.receipts import Receipt, is_end, words_of
from indoubt.watch.rules import Judgement, Standing


class Entry(Struct):
    number: int
    standing: Standing
    superseded_by: int | None
    receipt: Receipt


def with_standing(receipts: list[Receipt], newest: Receipt | None, judgement: Judgement) -> list[Entry]:
    """Newest first. A sealed receipt has its own number; a plain one is numbered by its place in the list."""
    entries = [
        Entry(receipt.seal.seq if receipt.seal else place, "observed", None, receipt)
        for place, receipt in enumerate(receipts, 1)
    ][::-1]
    current = next((entry for entry in entries if newest and words_of(entry.receipt) == words_of(newest)), None)
    successor = current
    for entry in entries:
        if judgement.state == "TAMPERED":
            entry.standing = "unknown"
        elif entry is current:
            entry.standing, successor = judgement.standing, entry
        elif is_end(entry.receipt):
            entry.standing, entry.superseded_by = "superseded", successor.number if successor else None
            successor = entry
    return entries
