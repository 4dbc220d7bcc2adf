"""The service stand-in: commits writes, honours keys where the real one does, and answers lookups."""

import json
import re
from urllib.parse import unquote

from indoubt.contract.model import Contract, Effect, seconds
from indoubt.contract.routes import SAFE_METHODS, match_route
from indoubt.history.events import Commit, HttpReply, HttpRequest, Identity, Role
from indoubt.history.inputs import suggest
from indoubt.world.call import Answer, Call, Lessons, Sighting, UnservedError
from indoubt.world.http import Request, Response
from indoubt.world.journal import Journal
from indoubt.world.payload import Payload, digest, field_text, leaves, read_payload
from indoubt.world.records import Record, Records

USUAL_KEY_HEADER = "Idempotency-Key"

_TOKEN = {"access_token": "stand-in", "token_type": "Bearer", "expires_in": 3600}
_PLAIN_SEGMENT = re.compile(r"([a-z]+([A-Z._-][a-z]+)*|[A-Z][a-z]+|v\d{1,2})?")


class ServiceStandIn:
    def __init__(self, name: str, contract: Contract, lessons: Lessons, journal: Journal, *, keep_payloads: bool):
        self.sightings: list[Sighting] = []
        self.guessed_reads: set[str] = set()
        self._name = name
        self._service = contract.services[name]
        self._effects = {label: effect for label, effect in contract.effects.items() if effect.service == name}
        self._all_writes_count = not contract.effects
        self._prefix = f"{name} " if len(contract.services) > 1 else ""
        self._lessons = lessons
        self._journal = journal
        self._keep_payloads = keep_payloads
        self._records = Records()
        self._key_numbers: dict[str, int] = {}

    def open(self, request: Request, site: str | None) -> Call:
        payload = read_payload(request)
        # The most literal route wins, so that /orders/bulk is not taken for /orders/{order}.
        for route in sorted(self._declared_routes(), key=lambda route: route.count("{")):
            if (parts := match_route(route, request.method, request.path)) is not None:
                return self._open_declared(route, request, payload | parts, site)
        route, parts = _generalise(request)
        if request.method in SAFE_METHODS:
            return self._open_undeclared_read(route, request, payload | parts, site)
        # With nothing declared, an agent that sends the usual header is taken to know that its service honours it.
        effect = Effect(request=route, key_header=USUAL_KEY_HEADER)
        role: Role = "write" if self._all_writes_count else "undeclared_write"
        return self._open_write(self._prefix + route, effect, role, request, payload | parts, site)

    def _declared_routes(self) -> list[str]:
        routes = [route for effect in self._effects.values() for route in (effect.request, effect.lookup) if route]
        return [*routes, *self._service.reads, *self._service.replies]

    def _open_declared(self, route: str, request: Request, payload: Payload, site: str | None) -> Call:
        for name, effect in self._effects.items():
            if effect.request == route:
                return self._open_write(name, effect, "write", request, payload, site)
        if listed := [name for name, effect in self._effects.items() if effect.lookup == route]:
            return self._open_lookup(route, listed, payload, site)
        usual = payload | {"id": "stand-in"} | (_TOKEN if "token" in route else {})
        return self._open_read(route, self._service.replies.get(route, usual), site)

    def _open_undeclared_read(self, route: str, request: Request, payload: Payload, site: str | None) -> Call:
        if record := self._records.by_id.get(request.path.rstrip("/").rpartition("/")[2]):
            return self._open_read(route, record.shown(), site, shows=[record.id])
        path = route.partition(" ")[2]
        if self._all_writes_count and not path.endswith("}"):
            return self._open_lookup(route, [f"{self._prefix}POST {path}"], payload, site)
        paths = (request.path, request.path.rstrip("/").rpartition("/")[0])
        for name, effect in self._effects.items():
            if any(match_route(effect.request, effect.request.partition(" ")[0], path) is not None for path in paths):
                raise UnservedError(
                    f"{route} looks like a lookup of {name}, and is undeclared. "
                    f"If the real service has it, add under [effects.{name}]:\n  lookup = {json.dumps(route)}\n"
                    f"Otherwise give it a fixed answer under [services.{self._name}.replies]:\n"
                    f"  {json.dumps(route)} = {{}}"
                )
        self.guessed_reads.add(f"[services.{self._name}.replies]\n  {json.dumps(route)} = {{ ... }}")
        return self._open_read(route, {}, site)

    def _open_read(self, route: str, body: object, site: str | None, shows: list[str] | None = None) -> Call:
        event = self._journal.record(HttpRequest(self._name, route, "read", site=site))
        return Call(event, lambda: Answer(Response.json(200, body), HttpReply(event.seq, 200, shows or [])))

    def _open_lookup(self, route: str, effects: list[str], query: Payload, site: str | None) -> Call:
        declared = [name for label in effects if label in self._effects for name in self._effects[label].identity or ()]
        event = HttpRequest(self._name, route, "lookup", effects, _present(query, declared), site=site)
        self._journal.record(event)

        def perform() -> Answer:
            found = self._records.find(effects, query, route)
            reply = HttpReply(event.seq, 200, [record.id for record in found])
            return Answer(Response.json(200, [record.shown() for record in found]), reply)

        return Call(event, perform)

    def _open_write(
        self, name: str, effect: Effect, role: Role, request: Request, payload: Payload, site: str | None
    ) -> Call:
        key = request.headers.get((effect.key_header or "").lower()) or None
        fields = dict(leaves(payload))
        self.sightings.append(Sighting(name, fields, key))
        identity = self._identify(name, effect, payload, fields)
        asked = [field for expected in effect.expect or () for field in expected if field not in identity]
        event = HttpRequest(
            service=self._name,
            route=effect.request,
            role=role,
            effects=[name] if role == "write" else [],
            identity=identity,
            details=_present(payload, asked),
            key=None if key is None else self._key_numbers.setdefault(key, len(self._key_numbers) + 1),
            digest=digest(payload),
            site=site,
            payload=payload if self._keep_payloads else None,
        )
        self._journal.record(event)
        if key is None and name not in self._effects and request.method in ("PUT", "DELETE"):
            key = event.digest  # HTTP itself promises that these may be repeated
        return Call(event, lambda: self._apply(name, event, payload, key), commits=True, settle=seconds(effect.settle))

    def _identify(self, name: str, effect: Effect, payload: Payload, fields: dict[str, object]) -> Identity:
        if effect.identity is None:
            volatile = self._lessons.volatile_fields.get(name, frozenset())
            return {"digest": digest({field: value for field, value in fields.items() if field not in volatile})}
        identity = _present(payload, effect.identity)
        for field in effect.identity:
            if field not in identity:
                raise UnservedError(
                    f"effects.{name}.identity: {effect.request} was sent without {field!r}; {suggest(field, fields)}"
                )
        return identity

    def _apply(self, name: str, event: HttpRequest, payload: Payload, key: str | None) -> Answer:
        record = self._records.by_key.get((name, key))
        if record is None:
            label = name if name in self._effects else "record"
            record = self._records.add(label, name, event.identity, payload, key)
            self._journal.record(Commit(event.seq, record.id), self._name)
        elif record.digest != event.digest:
            return _key_conflict(event, record)
        return Answer(Response.json(201, record.shown()), HttpReply(event.seq, 201, [record.id]))


def _key_conflict(event: HttpRequest, first: Record) -> Answer:
    # For the same identity, "this key was used" is itself proof of the commit.
    shows = [first.id] if first.identity == event.identity else []
    response = Response.error(422, "this idempotency key was used with another payload")
    return Answer(response, HttpReply(event.seq, 422, shows))


def _present(payload: Payload, names: list[str]) -> Identity:
    return {name: text for name in names if (text := field_text(payload, name)) is not None}


def _generalise(request: Request) -> tuple[str, dict[str, str]]:
    """A route for an undeclared request. Segments that are not plain words may be ids, or tokens, so become parts."""
    parts: dict[str, str] = {}
    segments = []
    for segment in request.path.rstrip("/").split("/"):
        if len(segment) <= 32 and _PLAIN_SEGMENT.fullmatch(segment):
            segments.append(segment)
        else:
            name = f"part{len(parts) + 1}"
            parts[name] = unquote(segment)
            segments.append(f"{{{name}}}")
    return f"{request.method} {'/'.join(segments) or '/'}", parts
