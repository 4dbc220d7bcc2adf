"""A change to one row, as any database reports it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from indoubt.history.schedule import as_text

Row = dict[str, Any]
Address = tuple[str, str]  # a table, and what tells one of its rows from the others


@dataclass(frozen=True)
class Shape:
    """What the schema says of a table's columns."""

    key: tuple[str, ...] = ()
    generated: frozenset[str] = frozenset()  # ids that the database makes up
    times: frozenset[str] = frozenset()
    references: dict[str, str] = field(default_factory=dict, hash=False)  # for each foreign key, its table


@dataclass
class RowChange:
    table: str  # or a key of Redis
    shape: Shape
    old: Row | None
    new: Row | None

    def address_of(self, row: Row) -> Address:
        return self.table, as_text([row.get(name) for name in self.shape.key] if self.shape.key else row)


def net_changes(changes: Iterable[RowChange]) -> list[RowChange]:
    """What a transaction has done in all: one change for each row, from its first state to its last."""
    net: list[RowChange] = []
    latest: dict[Address, list[RowChange]] = {}
    for change in changes:
        earlier = latest.get(change.address_of(change.old)) if change.old is not None else None
        if earlier:
            (whole := earlier.pop()).new = change.new
        else:
            net.append(whole := RowChange(change.table, change.shape, change.old, change.new))
        if change.new is not None:
            latest.setdefault(change.address_of(change.new), []).append(whole)
    return [change for change in net if change.old != change.new]
