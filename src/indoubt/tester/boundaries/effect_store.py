"""What every kind of service does with a write: name it, recognise its key, and commit it."""

from typing import TypeVar

from indoubt.common.inputs import suggest
from indoubt.history.events import Commit, HttpRequest, Identity, Outbound, Role, ToolCall
from indoubt.tester.boundaries.payload import Payload, digest, field_text, fill, leaves
from indoubt.tester.boundaries.records import Record, Records
from indoubt.tester.contract.model import Contract, Effect, seconds
from indoubt.tester.engine.calls import Lessons, Sighting, UnservedError
from indoubt.tester.engine.journal import Journal

Recorded = TypeVar("Recorded", HttpRequest, ToolCall)


class Write:
    def __init__(self, name: str, effect: Effect, event: Outbound, payload: Payload, key: str | None) -> None:
        self.name, self.effect, self.event, self.payload, self.key = name, effect, event, payload, key


class Desk:
    def __init__(self, service: str, contract: Contract, lessons: Lessons, journal: Journal, keep_payloads: bool):
        self.service = service
        self.effects = {name: effect for name, effect in contract.effects.items() if effect.service == service}
        self.all_writes_count = not contract.effects
        self.records = Records()
        self.sightings: list[Sighting] = []
        self.journal = journal
        self.lessons = lessons
        self._prefix = f"{service} " if len(contract.services) + len(contract.mcp) > 1 else ""
        self._keep_payloads = keep_payloads
        self._expected_fields: dict[str, dict[str, str]] = {}
        for expected in contract.terms().expected:
            self._expected_fields.setdefault(expected.effect, {}).update(expected.fields)
        self._key_numbers: dict[str, int] = {}

    def implicit_name(self, route: str) -> str:
        return self._prefix + route

    def effect_for(self, route: str) -> tuple[str, Effect] | None:
        return next(((name, effect) for name, effect in self.effects.items() if effect.route == route), None)

    def listed_by(self, route: str) -> list[str]:
        return [name for name, effect in self.effects.items() if effect.lookup == route]

    def open_write(self, event: Recorded, payload: Payload, key: str | None) -> Write:
        """Fill in the event and record it. `key` is what came in a header."""
        name, effect = self.effect_for(event.route) or (self.implicit_name(event.route), Effect())
        role: Role = "write" if name in self.effects or self.all_writes_count else "undeclared_write"
        if effect.key_argument is not None:
            key = None if payload.get(effect.key_argument, "") is None else field_text(payload, effect.key_argument)
            payload = {field: value for field, value in payload.items() if field != effect.key_argument}
        fields = dict(leaves(payload))
        self.sightings.append(Sighting(name, fields, key))
        event.role, event.effects = role, [name] * (role == "write")
        event.identity = self._identify(name, effect, event.route, payload, fields)
        asked = [field for field in self._expected_fields.get(name, ()) if field not in event.identity]
        event.details, event.digest = _present(payload, asked), digest(payload)
        event.key = self._key_numbers.setdefault(key, len(self._key_numbers) + 1) if key else None
        event.payload = payload if self._keep_payloads else None
        self.journal.record(event)
        return Write(name, effect, event, payload, key or None)

    def open_lookup(self, event: Recorded, effects: list[str], query: Payload) -> None:
        declared = [field for name in effects if name in self.effects for field in self.effects[name].identity or ()]
        event.role, event.effects, event.identity = "lookup", effects, _present(query, declared)
        self.journal.record(event)

    def earlier(self, write: Write) -> Record | None:
        record, lifetime = self.records.by_key.get((write.name, write.key)), seconds(write.effect.key_lifetime)
        return None if record and lifetime and write.event.time > record.time + lifetime else record

    def commit(self, write: Write, given_id: str | None = None) -> Record:
        label = write.name if write.name in self.effects else "record"
        record = self.records.add(label, write.event, write.name, write.payload, write.key, given_id)
        spelling = write.effect.reply.get(write.effect.id_field) if isinstance(write.effect.reply, dict) else None
        if given_id is None and isinstance(spelling, str) and "{id}" in spelling:
            self.records.rename(record, fill(spelling, record.shown()))  # claims list the id that the agent saw
        record.time = self.journal.record(Commit(write.event.seq, record.id), self.service).time
        return record

    def render(self, record: Record) -> object:
        effect = self.effects.get(record.effect)
        return record.shown() if effect is None or effect.reply is None else fill(effect.reply, record.shown())

    def look_up(self, event: Outbound, query: Payload, *, is_stale: bool = False) -> tuple[object, list[str]]:
        """A lookup's answer, and the commits that it shows. A deleted record shows its deletion by being absent."""
        found = [] if is_stale else self.records.find(event.effects, query, event.route)
        listed = [self.render(record) for record in found if not record.is_deleted]
        templates = (self.effects[name].lookup_reply for name in event.effects if name in self.effects)
        template = next((template for template in templates if template is not None), "{records}")
        shows = [each.id for record in found for each in (record, *record.changes)]
        return fill(template, query | {"records": listed, "record": listed[-1] if listed else None}), shows

    def _identify(self, name: str, effect: Effect, route: str, payload: Payload, fields: dict[str, object]) -> Identity:
        if effect.identity is None:
            volatile = self.lessons.volatile_fields.get(name, frozenset())
            return {"digest": digest({field: value for field, value in fields.items() if field not in volatile})}
        identity = _present(payload, effect.identity)
        for field in effect.identity:
            if field not in identity:
                raise UnservedError(
                    f"effects.{name}.identity: {route} was sent without {field!r}; {suggest(field, fields)}"
                )
        return identity


def _present(payload: Payload, names: list[str]) -> Identity:
    return {name: text for name in names if (text := field_text(payload, name)) is not None}
