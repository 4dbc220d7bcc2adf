"""Each job's receipts form a hash chain. Its head is kept apart, so that a cut tail shows."""

import hashlib
import hmac
import os
from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from indoubt.store.base import StoreError
from indoubt.store.documents import Space
from indoubt.watch.receipts import FORMAT_VERSION, Receipt, Seal, words_of
from indoubt.watch.summary import JobSummary

KEY_VARIABLE = "INDOUBT_WATCH_KEY"

_AFTER_BROKEN_HEAD = "broken"
_encode = msgspec.json.Encoder(order="deterministic").encode


class Damage(Struct, frozen=True, gc=False):
    message: str  # about the newest break
    breaks: int
    fingerprint: str

    def __str__(self) -> str:
        return self.message + (f" ({self.breaks} breaks in all)" if self.breaks > 1 else "")


class Head(Struct, omit_defaults=True, gc=False):
    """The end of a chain. A base is one too: the end of the part that is no longer kept."""

    seq: int = 0
    hash: str = ""
    summary: JobSummary | None = msgspec.field(default=None, name="track")  # in a database
    offset: int = 0  # in a file: none of the job's later receipts is before this byte. In a base: the last row
    check: str = ""
    signature: str = ""
    damage: Damage | None = None  # of a base


class HeadSpace(Space[Head]):
    def decode(self, body: str) -> Head:
        """One that is corrupt fails its check, rather than stop every other job's receipts."""
        try:
            return super().decode(body)
        except StoreError:
            return Head()


class Sealer:
    def __init__(self, key: str | None = None) -> None:
        key = os.environ.get(KEY_VARIABLE) if key is None else key
        self._key = key.encode(errors="surrogateescape") if key else None

    @property
    def has_key(self) -> bool:
        return self._key is not None

    def open(self, job: str, head: Head | None) -> Head:
        """A copy to extend. After a broken head the chain says so for good, or the next run would hide the break."""
        if head is None:
            return Head()
        copy = replace(head, summary=head.summary and head.summary.copy())
        return copy if self.is_intact(job, head) else replace(copy, hash=_AFTER_BROKEN_HEAD)

    def extend(self, head: Head, receipt: Receipt, received: float) -> Receipt:
        head.seq += 1
        seal = Seal(FORMAT_VERSION, head.seq, float(received), head.hash)
        head.hash = seal.hash = _receipt_hash(receipt, seal)
        seal.signature = self._sign(seal.hash)
        return replace(receipt, seal=seal)

    def close(self, job: str, head: Head) -> Head:
        head.check = _head_hash(job, head)
        head.signature = self._sign(head.check)
        return head

    def is_intact(self, job: str, head: Head) -> bool:
        return head.check == _head_hash(job, head) and self._is_signed(head.check, head.signature)

    def trusted_base(self, job: str, base: Head | None) -> Head:
        """One that was changed counts as none, and the chain then shows what is missing."""
        return base if base is not None and self.is_intact(_base_name(job), base) else Head()

    def fault(self, receipt: Receipt, seal: Seal) -> str | None:
        if seal.version > FORMAT_VERSION:
            raise StoreError(f"{receipt.job} has receipts of version {seal.version}; upgrade indoubt to read them")
        if seal.hash != _receipt_hash(receipt, seal):
            return "was changed"
        return None if self._is_signed(seal.hash, seal.signature) else "is not signed with this key"

    def need_key(self, job: str, head: Head) -> None:
        if head.signature and self._key is None:
            raise StoreError(f"the receipts of {job} are signed: set {KEY_VARIABLE}")

    def mend(self, job: str, head: Head | None, receipts: Iterable[Receipt], base: Head) -> Head | None:
        """A head at the end of the chain as it stands; None if `head` will do."""
        if head is not None:
            self.need_key(job, head)
        chain = Chain(self, None, base)
        for receipt in receipts:
            chain.add(receipt)
        if head is not None and self.is_intact(job, head) and (head.seq > chain.seq or head.hash == chain.hash):
            return None
        return None if head is None and not chain.seq else Head(chain.seq, chain.hash)

    def _sign(self, digest: str) -> str:
        return hmac.digest(self._key, digest.encode(), "sha256").hex() if self._key else ""

    def _is_signed(self, digest: str, signature: str) -> bool:
        return self._key is None or hmac.compare_digest(self._sign(digest).encode(), signature.encode())


class Chain:
    """Checks one job's receipts in their stored order. It goes on after a break, so that a later one shows too."""

    __slots__ = ("_damage", "_head", "_sealer", "hash", "seq")

    def __init__(self, sealer: Sealer, head: Head | None, base: Head | None = None) -> None:
        """`head` must have been read before the receipts: those written meanwhile then only follow it."""
        base = base or Head()
        self.seq, self.hash, self._damage = base.seq, base.hash, base.damage
        self._sealer, self._head = sealer, head

    def add_stored(self, job: str, receipt: Receipt | None, body: str) -> None:
        """None is a row that cannot be read."""
        if receipt is None or receipt.job != job:
            self.note(f"the receipt after {self.seq} was changed", body)
        else:
            self.add(receipt)

    def as_base(self, job: str, summary: JobSummary, offset: int = 0) -> Head:
        """With any damage so far, so that dropping receipts hides none."""
        return self._sealer.close(_base_name(job), Head(self.seq, self.hash, summary, offset, damage=self._damage))

    def add(self, receipt: Receipt) -> None:
        seal = receipt.seal
        if seal is None:
            self.note(f"an unsealed line follows receipt {self.seq}", receipt)
            return
        if fault := self._sealer.fault(receipt, seal):
            self.note(f"receipt {seal.seq} {fault}", receipt)
        if seal.seq <= self.seq:
            self.note(f"receipt {seal.seq} is out of order", receipt)
            return
        if seal.seq > self.seq + 1:
            self._note_gap(seal.seq - 1)
        elif seal.previous == _AFTER_BROKEN_HEAD:
            self.note(f"the head of the chain was changed before receipt {seal.seq}")
        elif seal.previous != self.hash:
            self.note(f"receipt {seal.seq} does not follow the one before it")
        if self._head is not None and self._head.seq == seal.seq and self._head.hash != seal.hash:
            self.note(f"receipt {seal.seq + 1} does not follow the one before it")
        self.seq, self.hash = seal.seq, seal.hash

    def finish(self, job: str, *, has_head: bool) -> Damage | None:
        if not has_head:
            self.note("the head of the chain is missing")
        elif self._head is not None and self._head.seq > self.seq:
            self._note_gap(self._head.seq)
        if self._head is not None and not self._sealer.is_intact(job, self._head):
            self.note(BROKEN_HEAD)
        return self._damage

    def note(self, message: str, detail: object = None) -> None:
        breaks, earlier = (self._damage.breaks, self._damage.fingerprint) if self._damage else (0, "")
        self._damage = Damage(message, breaks + 1, _hash((earlier, message, detail)))

    def _note_gap(self, last: int) -> None:
        which = f"receipt {last} was" if last == self.seq + 1 else f"receipts {self.seq + 1} to {last} were"
        self.note(f"{which} removed or moved")


BROKEN_HEAD = "the head of the chain was changed, or is not signed with this key"


def _receipt_hash(receipt: Receipt, seal: Seal) -> str:
    """Of the values and not the bytes, so that other line ends or spacing are no tampering."""
    return _hash((words_of(receipt), seal.version, seal.seq, seal.received, seal.previous))


def _head_hash(job: str, head: Head) -> str:
    fields = job, head.seq, head.hash, head.summary, head.offset
    return _hash(fields if head.damage is None else (*fields, head.damage))


def _base_name(job: str) -> str:
    """No job has such a name, so a head cannot pose as a base."""
    return f"{job}\x1fbase"


def _hash(value: object) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()
