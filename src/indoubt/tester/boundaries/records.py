"""What a service has committed, and the lookups over it."""

from dataclasses import dataclass, field

from indoubt.common.inputs import suggest
from indoubt.history.events import Identity, Outbound
from indoubt.tester.boundaries.payload import Payload, digest, field_text
from indoubt.tester.errors import UnservedError

_PAGING = {"limit", "offset", "page", "per_page", "page_size", "cursor", "sort", "order_by", "expand", "fields"}
_KEY_NAMES = {"key", "idempotency_key"}


@dataclass
class Record:
    """One commit."""

    id: str
    effect: str
    identity: Identity
    payload: Payload = field(compare=False)  # the digest stands for it
    digest: str
    key: str | None
    changes: list[Record] = field(default_factory=list)  # later updates and deletes of it
    deletes: bool = False
    time: float = field(default=0.0, compare=False)  # where it matters, nothing is pruned
    bare_id: str | None = None  # what {id} means in a template that spells the id its own way

    def shown(self) -> Payload:
        return {name: value for each in (self, *self.changes) for name, value in each.payload.items()} | {
            "id": self.bare_id or self.id
        }

    @property
    def is_deleted(self) -> bool:
        return any(change.deletes for change in self.changes)

    def values_of(self, name: str) -> set[str]:
        own = {"id": self.id, **dict.fromkeys(_KEY_NAMES, self.key)}.get(name)
        return {
            value
            for value in (field_text(self.payload, name), field_text(self.shown(), name), own)
            if value is not None
        }


@dataclass
class Records:
    """All that one service remembers of its effects."""

    by_id: dict[str, Record] = field(default_factory=dict)
    by_key: dict[tuple[str, str | None], Record] = field(default_factory=dict)
    copies: dict[str, int] = field(default_factory=dict)
    key_numbers: dict[str, int] = field(default_factory=dict, compare=False)  # only the history shows them

    def number_key(self, key: str) -> int:
        return self.key_numbers.setdefault(key, len(self.key_numbers) + 1)

    def add(
        self, label: str, write: Outbound, effect: str, payload: Payload, key: str | None, given_id: str | None
    ) -> Record:
        identity = write.identity
        # From the identity, so that neither a race nor a fault changes the id that a later payload quotes.
        stem = given_id or f"{label}_{digest([effect, identity])[:10]}"
        copy = self.copies[stem] = self.copies.get(stem, 0) + 1
        record = Record(stem if copy == 1 else f"{stem}_{copy}", effect, identity, payload, write.digest or "", key)
        self.by_id[record.id] = record
        if key is not None:
            self.by_key[effect, key] = record
        return record

    def rename(self, record: Record, public_id: str) -> None:
        self.by_id[public_id] = self.by_id.pop(record.id)
        record.bare_id, record.id = record.id, public_id

    def find(self, effects: list[str], query: Payload, route: str) -> list[Record]:
        records = [record for record in self.by_id.values() if record.effect in effects]
        found = records
        query = {name: value for name, value in query.items() if value is not None}
        for name in query:
            if any(record.values_of(name) for record in records):
                wanted = query[name] if isinstance(query[name], list) else [query[name]]
                values = {field_text({name: value}, name) for value in wanted}
                found = [record for record in found if record.values_of(name) & values]
            elif records and name not in _PAGING:
                # Matching all would hide a lost write, and matching none would invite a false duplicate.
                raise UnservedError(
                    f"{route} filters on {name!r}, which no committed record has; {suggest(name, records[0].payload)} "
                    "A lookup matches its query against the fields of the write's payload"
                )
        return found
