"""The job: the effects it should commit, and which write would serve for which."""

from collections import defaultdict
from dataclasses import dataclass, field

from indoubt.history.events import Outbound, describe_identity
from indoubt.history.record import Expected, Terms


@dataclass(eq=False)
class Duty:
    """One expected effect, and what has become of it."""

    expected: Expected
    done_by: Outbound | None = None
    confirmed: bool = False
    attempts_in_doubt: dict[int, Outbound] = field(default_factory=dict)
    last_attempt: Outbound | None = None

    def __str__(self) -> str:
        return describe_identity(self.expected.effect, self.expected.fields)


class Job:
    def __init__(self, terms: Terms) -> None:
        self.duties = [Duty(expected) for expected in terms.expected]
        # effect -> the field names that a duty asks about -> their values -> duties
        self._index: dict[str, dict[tuple[str, ...], dict[tuple[str | None, ...], list[Duty]]]] = defaultdict(dict)
        fallbacks = _fallbacks(terms)
        for duty in self.duties:
            self._add(duty.expected.effect, sorted(duty.expected.fields), duty)
        for duty in self.duties:
            for other in sorted(fallbacks.get(duty.expected.effect, set()) - {duty.expected.effect}):
                identity = terms.effects[other].identity if other in terms.effects else None
                self._add(other, sorted(duty.expected.fields.keys() & set(identity or ())), duty)

    def duties_served_by(self, write: Outbound) -> list[Duty]:
        fields = write.details | write.identity
        return [
            duty
            for names, duties in self._index[write.effects[0]].items()
            for duty in duties.get(tuple(fields.get(name) for name in names), ())
        ]

    def _add(self, effect: str, names: list[str], duty: Duty) -> None:
        values = tuple(duty.expected.fields[name] for name in names)
        self._index[effect].setdefault(tuple(names), {}).setdefault(values, []).append(duty)


def _fallbacks(terms: Terms) -> dict[str, set[str]]:
    """Each effect's group of alternatives: `instead_of` holds in both directions, and along a chain."""
    groups: dict[str, set[str]] = {}
    for name, effect in terms.effects.items():
        if effect.instead_of is not None:
            group = groups.get(name, {name}) | groups.get(effect.instead_of, {effect.instead_of})
            groups.update(dict.fromkeys(group, group))
    return groups
