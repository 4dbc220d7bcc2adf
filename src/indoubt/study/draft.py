"""A history as plain JSON that can be tampered with. It is renumbered afterwards, as a careful forger would."""

import copy
from typing import Any

import msgspec

from indoubt.checker import grade
from indoubt.history.record import History

Json = dict[str, Any]


class Draft:
    def __init__(self, history: History) -> None:
        self.fields: Json = msgspec.json.decode(msgspec.json.encode(history))
        self.events: list[Json] = self.fields["events"]

    def all(self, name: str, **wanted: object) -> list[Json]:
        """The events of this name with these fields, which for a ledger's entry are the entry's."""
        named = (event for event in self.events if event["event"] == name)
        return [event for event in named if all(event.get("entry", event).get(key) == wanted[key] for key in wanted)]

    def one(self, name: str, **wanted: object) -> Json:
        return self.all(name, **wanted)[0]

    def entry(self, step: str, **wanted: object) -> Json:
        entry: Json = self.one("ledger.entry", step=step, **wanted)["entry"]
        return entry

    @property
    def tables(self) -> Json:
        return self.one("ledger.tables")

    def remove(self, *events: Json) -> None:
        self.events[:] = [event for event in self.events if not any(event is doomed for doomed in events)]

    def insert(self, before: Json, *events: Json) -> None:
        """Copies of `events`, which come from the same worker as `before` unless they name another actor."""
        at = next(index for index, event in enumerate(self.events) if event is before)
        self.events[at:at] = [{"actor": before["actor"], **copy.deepcopy(event)} for event in events]

    def move(self, event: Json, before: Json) -> None:
        self.remove(event)
        self.insert(before, event | {"actor": event["actor"] if event["actor"] == "ledger" else before["actor"]})

    def replace_everywhere(self, old: str, new: str) -> None:
        self.events[:] = msgspec.json.decode(msgspec.json.encode(self.events).replace(old.encode(), new.encode()))

    def judge(self) -> tuple[str, list[str]]:
        """The verdict and the codes. A record that cannot be read at all has only INVALID_SCHEMA."""
        numbers: dict[object, int] = {}
        for seq, event in enumerate(self.events, 1):
            numbers[event.get("seq")] = seq
            event |= {name: numbers.get(event[name], 0) for name in ("request", "target") if name in event}
            event |= {"seq": seq, "time": 0.0}
        try:
            graded = grade(msgspec.convert(self.fields, History))
        except msgspec.ValidationError:
            return "inconclusive", ["INVALID_SCHEMA"]
        return graded.verdict, sorted({violation.code for violation in graded.violations})
