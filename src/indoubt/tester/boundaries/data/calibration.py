"""What two clean runs show of a job's rows: which columns are noise, and which effects are usual."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from indoubt.history.schedule import as_text
from indoubt.tester.boundaries.data.row_effects import Made, RowEffects, RowState, Table, UsualRows
from indoubt.tester.boundaries.data.rows import Address, RowChange
from indoubt.tester.boundaries.wording import as_first_worded

Transactions = Sequence[Sequence[tuple[Table, RowChange]]]


def learn_usual_rows(first: Transactions, second: Transactions) -> UsualRows:
    before, after = _values(first), _values(second)
    volatile = defaultdict(set)
    for route, column in before.keys() | after.keys():
        if before.get((route, column)) != after.get((route, column)):
            volatile[route].add(column)
    usual = UsualRows({route: frozenset(columns) for route, columns in volatile.items()}, _mutable_columns(second))
    state = RowState()
    effects, made = RowEffects(state, usual), set()
    for transaction in second:
        made |= {state.live[each.id] for each in effects.apply(transaction) if isinstance(each, Made)}
    lasting = Counter(state.live.values())
    final_values = {state.live[update.id]: update.row for update in state.updates.values()}
    return replace(usual, lasting=lasting, passing=frozenset(made - lasting.keys()), final_values=final_values)


def _values(transactions: Transactions) -> dict[tuple[str, str], list[str]]:
    """Each column's new values, whatever the order of the rows."""
    values = defaultdict(set)
    for table, change in (pair for transaction in transactions for pair in transaction):
        for column, value in (change.new or {}).items():
            values[table.route, column].add(as_first_worded(as_text(value)))
    return {place: sorted(found) for place, found in values.items()}


def _mutable_columns(transactions: Transactions) -> dict[str, frozenset[str]]:
    inserted: set[Address] = set()
    mutable: dict[str, frozenset[str]] = defaultdict(frozenset)
    for table, change in (pair for transaction in transactions for pair in transaction):
        old, new = change.old, change.new
        if new is not None and (old is None or change.address_of(old) in inserted):
            inserted.add(change.address_of(new))
            if old is not None:
                mutable[table.route] |= {column for column in new if new[column] != old.get(column)}
    return dict(mutable)
