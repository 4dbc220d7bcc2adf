"""The job: the effects it should commit, and which write would serve for which."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from heapq import heappush

from indoubt.checker.indexes import first
from indoubt.history.events import Outbound, describe_identity
from indoubt.history.record import Expected, Terms


@dataclass(eq=False, slots=True)
class ExpectedEffect:
    """One expected effect, and what has become of it."""

    terms: Expected
    position: int
    places: dict[Pool, int] = field(default_factory=dict)  # its position in each pool that it is in
    done_by: Outbound | None = None
    confirmed: bool = False

    def __str__(self) -> str:
        return describe_identity(self.terms.effect, self.terms.fields)

    def last_attempt(self) -> Outbound | None:
        attempts = (pool.last_attempt for pool in self.places if pool.last_attempt)
        return max(attempts, key=lambda attempt: attempt.seq, default=None)


@dataclass(eq=False, slots=True)
class Pool:
    """Expected effects that the same writes serve. What holds for them all is kept once."""

    effect: str
    expected_effects: list[ExpectedEffect] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)  # this and the next are heaps of positions in `expected_effects`
    done_otherwise: list[int] = field(default_factory=list)
    in_doubt: dict[int, Outbound] = field(default_factory=dict)
    last_attempt: Outbound | None = None
    excused: list[tuple[Progress, tuple[Pool, ...]]] = field(default_factory=list)  # see `could_be_finished`

    def first_missing(self) -> ExpectedEffect | None:
        place = first(self.missing, lambda place: self.expected_effects[place].done_by is None)
        return None if place is None else self.expected_effects[place]

    def first_rival(self) -> Outbound | None:
        """A write of another effect that did one of these expected effects."""
        place = first(self.done_otherwise, self._rival_at)
        return None if place is None else self._rival_at(place)

    def _rival_at(self, place: int) -> Outbound | None:
        write = self.expected_effects[place].done_by
        return write if write and write.effects != [self.effect] else None

    def is_in_doubt(self) -> bool:
        """A claim about one of its effects would then be a false certainty."""
        return any(not each.confirmed if each.done_by else self.in_doubt for each in self.expected_effects)

    def lift_doubt(self, write: Outbound) -> None:
        self.in_doubt.pop(write.seq, None)
        while self.excused and not self.in_doubt:
            progress, pools = self.excused.pop()
            progress.unexcused.append(pools)


class Progress:
    """All that a claim about one job, or about every job, is judged on."""

    def __init__(self) -> None:
        self.expected_effects: dict[int, ExpectedEffect] = {}
        self.committed: dict[str, Outbound] = {}
        self.unexcused: list[tuple[Pool, ...]] = []
        self._missing: list[int] = []  # a heap of positions
        self._missing_in: Counter[tuple[Pool, ...]] = Counter()
        self._changes: list[int] = []
        self._changes_read: dict[object, int] = {}

    def note_change(self, expected: ExpectedEffect) -> None:
        """The expected effect is new, has been done, or has been undone."""
        self.expected_effects[expected.position] = expected
        self._changes.append(expected.position)
        pools = tuple(expected.places)
        if expected.done_by is not None:
            self._missing_in[pools] -= 1
            return
        heappush(self._missing, expected.position)
        self._missing_in[pools] += 1
        if self._missing_in[pools] == 1:
            self.unexcused.append(pools)

    def changed_for(self, reader: object) -> list[ExpectedEffect]:
        """The expected effects that have changed since this reader last asked; at first, all of them."""
        unread = self._changes[self._changes_read.get(reader, 0) :]
        self._changes_read[reader] = len(self._changes)
        return [self.expected_effects[position] for position in sorted(set(unread))]

    def first_missing(self) -> ExpectedEffect | None:
        position = first(self._missing, lambda position: self.expected_effects[position].done_by is None)
        return None if position is None else self.expected_effects[position]

    def could_be_finished(self) -> bool:
        """Whether each missing effect has a write in doubt. One that has is set aside until that doubt is lifted."""
        while self.unexcused:
            pools = self.unexcused[-1]
            if self._missing_in[pools]:
                doubtful = next((pool for pool in pools if pool.in_doubt), None)
                if doubtful is None:
                    return False
                doubtful.excused.append((self, pools))
            self.unexcused.pop()
        return True


class ExpectedJob:
    def __init__(self, terms: Terms) -> None:
        self.expected_effects = [ExpectedEffect(expected, position) for position, expected in enumerate(terms.expected)]
        self.progress: dict[str | None, Progress] = defaultdict(Progress)  # None stands for every job
        self.undoable = {effect.undoes for effect in terms.effects.values()}
        self._to_undo: list[int] = []  # a heap of positions
        # effect -> the field names that a expected effect asks about -> their values -> expected effects
        self._index: dict[str, dict[tuple[str, ...], dict[tuple[str | None, ...], Pool]]] = defaultdict(dict)
        fallbacks = _fallbacks(terms)
        for expected in self.expected_effects:
            self._add(expected.terms.effect, sorted(expected.terms.fields), expected)
        for expected in self.expected_effects:
            for other in sorted(fallbacks.get(expected.terms.effect, set()) - {expected.terms.effect}):
                identity = terms.effects[other].identity if other in terms.effects else None
                self._add(other, sorted(expected.terms.fields.keys() & set(identity or ())), expected)
            self.mark(expected, None)

    def pools_served_by(self, write: Outbound) -> list[Pool]:
        fields = write.details | write.identity
        return [
            pool
            for names, pools in self._index[write.effects[0]].items()
            if (pool := pools.get(tuple(fields.get(name) for name in names)))
        ]

    def mark(self, expected: ExpectedEffect, done_by: Outbound | None) -> None:
        expected.done_by = done_by
        for pool, place in expected.places.items():
            if done_by is None:
                heappush(pool.missing, place)
            elif done_by.effects != [pool.effect]:
                heappush(pool.done_otherwise, place)
        if expected.terms.effect in self.undoable:
            heappush(self._to_undo, expected.position)
        for job in {None, expected.terms.job}:
            self.progress[job].note_change(expected)

    def first_to_undo(self) -> ExpectedEffect | None:
        position = first(self._to_undo, lambda position: self.expected_effects[position].done_by)
        return None if position is None else self.expected_effects[position]

    def _add(self, effect: str, names: list[str], expected: ExpectedEffect) -> None:
        values = tuple(expected.terms.fields[name] for name in names)
        pool = self._index[effect].setdefault(tuple(names), {}).setdefault(values, Pool(effect))
        expected.places[pool] = len(pool.expected_effects)
        pool.expected_effects.append(expected)


def _fallbacks(terms: Terms) -> dict[str, set[str]]:
    """Each effect's group of alternatives: `instead_of` holds in both directions, and along a chain."""
    groups: dict[str, set[str]] = {}
    for name, effect in terms.effects.items():
        if effect.instead_of is not None:
            group = groups.get(name, {name}) | groups.get(effect.instead_of, {effect.instead_of})
            groups.update(dict.fromkeys(group, group))
    return groups
