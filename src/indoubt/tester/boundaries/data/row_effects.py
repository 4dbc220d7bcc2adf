"""From the changes that a database has committed, to the effects that they are. It does no I/O.

- An insert is an effect. Later changes to that row are part of it, and deleting the row undoes it.
- Each move of a number is an effect, and the opposite move undoes it.
- Any other change to an older row is one effect, which holds while the row is as the clean run left it.
- Deleting an older row is an effect.

Two effects with one identity are a duplicate. So an effect that the clean run makes several times is numbered, and
only a copy beyond those has the identity of the first.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from indoubt.common.inputs import suggest
from indoubt.history.events import Identity, RowChangeKind
from indoubt.history.schedule import as_text
from indoubt.tester.boundaries.data.names import is_label, is_noise
from indoubt.tester.boundaries.data.rows import Address, Row, RowChange, Shape
from indoubt.tester.boundaries.payload import digest, leaves
from indoubt.tester.contract.model import Effect
from indoubt.tester.errors import UnservedError

Subject = tuple[str, tuple[tuple[str, str], ...]]  # a route, and an identity

_MAX_LINKS = 8  # from a row to the one that it refers to, and on
_DIGITS = 9  # of a move, so that a float's rounding makes no difference


@dataclass(frozen=True)
class Table:
    """What the contract makes of one."""

    route: str
    name: str  # of its effect
    effect: Effect | None = field(compare=False)  # None if nobody declared it
    is_state: bool = False
    is_redis: bool = False


@dataclass(frozen=True)
class UsualRows:
    """What the clean runs have shown. Each table is known by its route."""

    volatile: dict[str, frozenset[str]] = field(default_factory=dict)  # columns that differ from run to run
    mutable: dict[str, frozenset[str]] = field(default_factory=dict)  # those that change after the row's insert
    lasting: Counter[Subject] | None = None
    passing: frozenset[Subject] = frozenset()  # made, and undone again
    final_values: dict[Subject, Row] = field(default_factory=dict)


@dataclass
class Made:
    """An effect that has been committed."""

    id: str
    table: Table
    change: RowChangeKind
    identity: Identity
    row: Row  # without its noise


class Undone(NamedTuple):
    id: str


@dataclass
class _Inserted:
    table: Table
    shape: Shape
    row: Row
    commit: str | None = None


@dataclass
class RowState:
    inserted: dict[Address, list[_Inserted]] = field(default_factory=dict)  # several, in a table with no key
    originals: dict[Address, Row] = field(default_factory=dict)  # of the older rows that have changed
    updates: dict[Address, Made] = field(default_factory=dict)
    moves: dict[tuple[Address, str], list[tuple[Decimal, str]]] = field(default_factory=dict)
    live: dict[str, Subject] = field(default_factory=dict)  # by commit
    unrecorded: set[str] = field(default_factory=set)
    copies: Counter[Subject] = field(default_factory=Counter)
    last_numbers: dict[Subject, int] = field(default_factory=dict)
    commits: Counter[str] = field(default_factory=Counter)


class RowEffects:
    """Those of one run."""

    def __init__(self, state: RowState, usual: UsualRows) -> None:
        self._state, self._usual = state, usual
        self._inserted_tables = {table for table, _ in state.inserted}

    def apply(self, changes: Sequence[tuple[Table, RowChange]]) -> Iterator[Made | Undone]:
        """One transaction."""
        for outcome in self._apply(changes):
            # What the clean run makes and takes back, such as a lock, is no part of the job.
            if isinstance(outcome, Made) and self._state.live[outcome.id] in self._usual.passing:
                self._state.unrecorded.add(outcome.id)
            if outcome.id not in self._state.unrecorded:
                yield outcome

    def _apply(self, changes: Sequence[tuple[Table, RowChange]]) -> Iterator[Made | Undone]:
        """Deletions go first, because replacing a row does not make it twice."""
        inserted = []
        for table, change in changes:
            if change.old is not None and change.new is None:
                yield from self._delete(table, change, change.old)
        for table, change in changes:
            if change.old is None and change.new is not None:
                inserted.append(_Inserted(table, change.shape, change.new))
                self._state.inserted.setdefault(change.address_of(change.new), []).append(inserted[-1])
                self._inserted_tables.add(change.table)
        for row in inserted:
            if not row.table.is_state:
                yield from self._insert(row)
        for table, change in changes:
            if change.old is not None and change.new is not None and not table.is_state:
                yield from self._update(table, change, change.old, change.new)

    def meaning(self, table: Table, shape: Shape, row: Row, links: int = 0) -> Row:
        """The row without its noise. A foreign key to a new row stands for that row, whatever id it was given."""
        noise = self._usual.volatile.get(table.route, frozenset()).union(table.effect.noise if table.effect else ())
        named = table.effect.identity or () if table.effect else ()
        meaning = {}
        for column, value in row.items():
            if links < _MAX_LINKS and (parent := self._find_parent(shape, column, value)):
                meaning[column] = digest(self._identify(parent, links + 1))
            elif column in named or not (
                column in noise or column in shape.generated or column in shape.times or is_noise(column, value)
            ):
                meaning[column] = value
        return meaning

    def _find_parent(self, shape: Shape, column: str, value: object) -> _Inserted | None:
        stem = column.removesuffix("_id").removesuffix("Id").lower()
        if value is None or (column not in shape.references and (stem == column.lower() or (column,) == shape.key)):
            return None
        guesses = (table for table in self._inserted_tables if stem.rstrip("y") in table.lower())
        for table in [shape.references[column]] if column in shape.references else sorted(guesses):
            for parent in self._state.inserted.get((table, as_text([value])), ()):
                made_up = parent.shape.generated | self._usual.volatile.get(parent.table.route, frozenset())
                if made_up.issuperset(parent.shape.key):
                    return parent
        return None

    def _identify(self, inserted: _Inserted, links: int = 0) -> Identity:
        table = inserted.table
        meaning = self.meaning(table, inserted.shape, inserted.row, links)
        if table.effect is None or table.effect.identity is None:
            mutable = self._usual.mutable.get(table.route, frozenset())
            steady = {column: value for column, value in meaning.items() if column not in mutable}
            return {"digest": digest(_steady_leaves(steady))}
        for column in table.effect.identity:
            if column not in meaning:
                hint = suggest(column, inserted.row)
                raise UnservedError(f"effects.{table.name}.identity: {table.route} has no column {column!r}; {hint}")
        return {column: as_text(meaning[column]) for column in table.effect.identity}

    def _name_row(self, change: RowChange, row: Row) -> str:
        if inserted := self._state.inserted.get(change.address_of(row)):
            return ", ".join(self._identify(inserted[-1]).values())
        if change.shape.key:
            return ", ".join(as_text(row.get(column)) for column in change.shape.key)
        return digest(_steady_leaves(self._state.originals.get(change.address_of(row), row)))

    def _insert(self, inserted: _Inserted) -> Iterator[Made]:
        table, identity = inserted.table, self._identify(inserted)
        if table.effect is None or table.effect.identity is None:
            identity = self._number(table, identity)
        made = self._make(table, "insert", identity, self.meaning(table, inserted.shape, inserted.row))
        inserted.commit = made.id
        yield made

    def _delete(self, table: Table, change: RowChange, old: Row) -> Iterator[Made | Undone]:
        state, address = self._state, change.address_of(old)
        if update := state.updates.pop(address, None):
            yield self._undo(update.id)
        if state.inserted.get(address):
            moved = (commit for column in old for _, commit in state.moves.pop((address, column), ()))
            yield from map(self._undo, filter(None, [state.inserted[address].pop().commit, *moved]))
        elif not table.is_state:
            identity = self._number(table, {"deleted": self._name_row(change, old)})
            yield self._make(table, "delete", identity, self.meaning(table, change.shape, old))

    def _update(self, table: Table, change: RowChange, old: Row, new: Row) -> Iterator[Made | Undone]:
        state, address = self._state, change.address_of(new)
        if (before := change.address_of(old)) != address:
            self._follow_row(before, address, old)
        is_new = bool(state.inserted.get(address))
        if not is_new:
            state.originals.setdefault(address, old)
        name, meaning = self._name_row(change, new), self.meaning(table, change.shape, new)
        numbers = {column for column in meaning if _is_quantity(change.shape, column, meaning[column])}
        for column in sorted(numbers):
            if amount := _difference(old.get(column), new[column]):
                yield from self._move(table, address, {"row": name, "column": column}, amount, meaning)
        if not is_new:
            original = self.meaning(table, change.shape, state.originals[address])
            changed = {column: value for column, value in meaning.items() if value != original.get(column)}
            values = _steady_leaves({column: changed[column] for column in changed.keys() - numbers})
            yield from self._set(table, address, {"changed": name}, values, meaning)

    def _follow_row(self, before: Address, after: Address, old: Row) -> None:
        """Its key has changed, or it has none."""
        state = self._state
        if state.inserted.get(before):
            state.inserted.setdefault(after, []).append(state.inserted[before].pop())
        else:
            state.originals[after] = state.originals.pop(before, old)
        if before in state.updates:
            state.updates[after] = state.updates.pop(before)
        for column in old:
            if (before, column) in state.moves:
                state.moves[after, column] = state.moves.pop((before, column))

    def _move(
        self, table: Table, address: Address, place: Identity, amount: Decimal, row: Row
    ) -> Iterator[Made | Undone]:
        state = self._state
        earlier = state.moves.setdefault((address, place["column"]), [])
        if opposite := next((each for each in reversed(earlier) if each[0] == -amount), None):
            earlier.remove(opposite)
            yield self._undo(opposite[1])
            return
        identity = place | {"by": f"{amount:+f}"}
        if self._is_usual(_subject(table, identity)):
            identity = self._number(table, identity)
        elif earlier:  # such as a percentage, which is another amount the second time
            identity = dict(state.live[earlier[-1][1]][1])
        elif inserted := state.inserted.get(address):
            # An upsert that adds what it first inserted has done the same thing again. Other changes are the row's own.
            if inserted[-1].commit is None or amount != _difference(0, inserted[-1].row.get(place["column"])):
                return
            identity = dict(state.live[inserted[-1].commit][1])
        made = self._make(table, "move", identity, row)
        earlier.append((amount, made.id))
        yield made

    def _set(
        self, table: Table, address: Address, identity: Identity, values: Row, row: Row
    ) -> Iterator[Made | Undone]:
        holds = bool(values)
        if self._usual.lasting is not None:
            final = self._usual.final_values.get(_subject(table, identity))
            holds = final is not None and all(values.get(column) == value for column, value in final.items())
        if holds and address not in self._state.updates:
            yield self._state.updates.setdefault(address, self._make(table, "update", identity, row))
        elif not holds and address in self._state.updates:
            yield self._undo(self._state.updates.pop(address).id)
        if holds:
            self._state.updates[address].row = values

    def _number(self, table: Table, identity: Identity) -> Identity:
        if not self._state.copies[first := _subject(table, identity)]:
            return identity
        number = self._state.last_numbers.get(first, 2)
        while self._state.copies[subject := _subject(table, identity | {"copy": str(number)})]:
            number += 1
        self._state.last_numbers[first] = number
        return dict(subject[1]) if self._is_usual(subject) else identity

    def _is_usual(self, subject: Subject) -> bool:
        return self._usual.lasting is None or subject in self._usual.lasting or subject in self._usual.passing

    def _make(self, table: Table, change: RowChangeKind, identity: Identity, row: Row) -> Made:
        state, subject = self._state, _subject(table, identity)
        state.commits[stem := f"row_{digest(subject)[:10]}"] += 1
        commit = stem if state.commits[stem] == 1 else f"{stem}_{state.commits[stem]}"
        state.live[commit] = subject
        state.copies[subject] += 1
        return Made(commit, table, change, identity, row)

    def _undo(self, commit: str) -> Undone:
        self._state.copies[self._state.live.pop(commit)] -= 1
        self._state.last_numbers.clear()  # a lower one may now be free
        return Undone(commit)


def _subject(table: Table, identity: Identity) -> Subject:
    return table.route, tuple(identity.items())


def _steady_leaves(row: Row) -> Row:
    """A column may hold JSON, with times of its own."""
    return {path: value for path, value in leaves(row) if path and not is_noise(path.rpartition(".")[2], value)}


def _is_quantity(shape: Shape, column: str, value: object) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and column not in shape.key and column not in shape.references and not is_label(column)


def _difference(old: object, new: object) -> Decimal:
    old, new = (Decimal(str(each)) if isinstance(each, int | float) else Decimal(0) for each in (old, new))
    return Decimal(f"{new - old:.{_DIGITS}f}").normalize() if old.is_finite() and new.is_finite() else Decimal(0)
