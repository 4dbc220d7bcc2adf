"""What every kind of service does with a write: name it, recognise its key, and commit it."""

from collections.abc import Callable
from dataclasses import dataclass

from indoubt.common.inputs import suggest
from indoubt.history.events import Commit, Identity, Outbound, Unserved
from indoubt.tester.boundaries.base import RunContext
from indoubt.tester.boundaries.learning import ObservedWrite
from indoubt.tester.boundaries.payload import Payload, digest, field_text, leaves
from indoubt.tester.boundaries.records import Record, Records
from indoubt.tester.boundaries.templates import fill
from indoubt.tester.contract.model import Effect, seconds
from indoubt.tester.errors import UnservedError

_UNDECLARED = Effect()


@dataclass
class Write:
    """A call that would commit an effect."""

    name: str
    effect: Effect
    event: Outbound
    payload: Payload
    key: str | None


class EffectStore:
    """One service's effects. All that it remembers is in its `records`."""

    def __init__(
        self,
        service: str,
        context: RunContext,
        records: Records,
        *,
        all_writes_count: bool = False,
        alias_of: str | None = None,
    ) -> None:
        """With `alias_of`, it is another way to that service's effects."""
        contract, owner = context.contract, alias_of or service
        self.service, self.context, self.records = service, context, records
        self.effects = {name: effect for name, effect in contract.effects.items() if effect.service == owner}
        self.all_writes_count = all_writes_count or not contract.effects
        self._by_route = {effect.route: (name, effect) for name, effect in self.effects.items()}
        self._prefix = f"{owner} " if len(contract.owners) > 1 else ""

    def implicit_name(self, route: str) -> str:
        return self._prefix + route

    def effect_for(self, route: str) -> tuple[str, Effect] | None:
        return self._by_route.get(route) or self._by_route.get("")  # one with no route is for any call

    def listed_by(self, route: str) -> list[str]:
        return [name for name, effect in self.effects.items() if effect.lookup == route]

    def describe_write(
        self, event: Outbound, payload: Payload, key: str | None = None, key_argument: str | None = None
    ) -> Write:
        """Fill in the event. `key` is what came in a header, and `key_argument` stands in for the effect's own."""
        name, effect = self.effect_for(event.route) or (self.implicit_name(event.route), _UNDECLARED)
        if argument := effect.key_argument or key_argument:
            key = None if payload.get(argument, "") is None else field_text(payload, argument)
            payload = {field: value for field, value in payload.items() if field != argument}
        fields = dict(leaves(payload))
        self.context.observations.writes.append(ObservedWrite(name, fields, key, event))
        if name in self.effects or self.all_writes_count:
            event.role, event.effects = "write", [name]
        else:
            event.role = "undeclared_write"
        event.identity = self._identify(name, effect, event.route, payload, fields)
        asked = [field for field in self.context.contract.expected_fields.get(name, ()) if field not in event.identity]
        event.details, event.digest = _present(payload, asked), digest(payload)
        event.key = self.records.number_key(key) if key else None
        event.payload = payload if self.context.keeps_payloads else None
        return Write(name, effect, event, payload, key or None)

    def describe_lookup(self, event: Outbound, effects: list[str], query: Payload) -> None:
        declared = [field for name in effects if name in self.effects for field in self.effects[name].identity or ()]
        event.role, event.effects, event.identity = "lookup", effects, _present(query, declared)

    def report_doubt(self, problem: str) -> None:
        """The run goes on, and proves nothing."""
        self.context.journal.record(Unserved(problem), self.service)

    def earlier(self, write: Write) -> Record | None:
        record, lifetime = self.records.by_key.get((write.name, write.key)), seconds(write.effect.key_lifetime)
        return None if record and lifetime and write.event.time > record.time + lifetime else record

    def commit(self, write: Write, given_id: str | None = None, spell: Callable[[str], str] | None = None) -> Record:
        """`spell` gives an id as the service writes it. Claims list the id that the agent saw."""
        label = write.name if write.name in self.effects else "record"
        record = self.records.add(label, write.event, write.name, write.payload, write.key, given_id)
        spelling = write.effect.reply.get(write.effect.id_field) if isinstance(write.effect.reply, dict) else None
        if given_id is None and isinstance(spelling, str) and "{id}" in spelling:
            self.records.rename(record, fill(spelling, record.shown()))
        elif spell is not None and spell(record.id) not in self.records.by_id:
            self.records.rename(record, spell(record.id))
        record.time = self.context.journal.record(Commit(write.event.seq, record.id), self.service).time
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
            volatile = self.context.calibration.volatile_fields.get(name, frozenset())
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
