"""The service stand-in: commits writes, honours keys where the real one does, and answers lookups."""

import json
import re
from collections.abc import Iterator
from urllib.parse import unquote

from indoubt.common.sdk_retries import find_retrying_sdk
from indoubt.history.events import HttpReply, HttpRequest, ServiceKind
from indoubt.tester.boundaries.effect_store import EffectStore, Write
from indoubt.tester.boundaries.http.graphql import GraphqlOperation, read_operation
from indoubt.tester.boundaries.http.keys import KeyPlace, apparent_place, declared_place
from indoubt.tester.boundaries.http.refusals import refusal_like
from indoubt.tester.boundaries.http.state import ServiceState
from indoubt.tester.boundaries.http.table import Service
from indoubt.tester.boundaries.payload import Payload, read_payload
from indoubt.tester.boundaries.records import Record
from indoubt.tester.boundaries.templates import fill
from indoubt.tester.contract.model import Effect, seconds
from indoubt.tester.contract.routes import SAFE_METHODS, match_route
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.errors import UnservedError
from indoubt.tester.faults import OTHER_ANSWERS, CallType
from indoubt.tester.net.http_server import Request, Response

HTTP_REQUEST = CallType(
    "http.request",
    frozenset({"silence", "disconnect", "error", "garbage", "refusal", "in_flight", *OTHER_ANSWERS}),
    {"after": (500, 504, 503), "before": (503, 429)},
    can_land_late=True,
)

_TOKEN = {"access_token": "stand-in", "token_type": "Bearer", "expires_in": 3600}
_PLAIN_SEGMENT = re.compile(
    r"([a-z]+([A-Z._-][a-z]+)*|([A-Z][a-z]+)+(\.json)?|v\d{1,2}([a-z]+\d?)?|\d{4}-\d\d(-\d\d)?)?"
)
_MAY_BE_SECRET = re.compile(r"hook|token|key|secret|service|session", re.IGNORECASE)
_VERSION = re.compile(r"\d{1,2}(\.\d{1,2})?")


class ServiceStandIn:
    """Answers as the contract says that the real service would."""

    def __init__(self, service: Service, store: EffectStore, state: ServiceState) -> None:
        self.store, self._service, self._state = store, service, state
        routes = [route for effect in store.effects.values() for route in (effect.request, effect.lookup) if route]
        # The most literal route wins, so that /orders/bulk is not taken for /orders/{order}.
        self._routes = sorted([*routes, *service.reads, *service.replies], key=lambda route: route.count("{"))
        self._unconfirmed: dict[str, KeyPlace] = {}  # by route

    def error(self, status: int, message: str) -> Response:
        return Response.error(status, message)

    def note_error(self, call: Call, status: int) -> None:
        """A fault has answered the call with this status."""

    def end_worker(self) -> None:
        pass

    def find_wait(self, request: Request) -> float | None:
        """For a poll of a queue that has nothing to give, the seconds until it is answered."""
        return None

    def open(self, request: Request, site: str | None) -> Call:
        store, graphql = self.store, read_operation(request)
        route, parts = self._find_route(request, graphql)
        payload = read_payload(request) | parts
        event = new_event(store.service, route, request, site)
        declared = store.effect_for(route)
        if graphql is not None and not graphql.is_mutation and not store.listed_by(route):
            return Call(HTTP_REQUEST, event, store.service, (request, payload))
        is_read = request.method in SAFE_METHODS or route in self._routes
        if declared is None and is_read and not (graphql and graphql.is_mutation and route not in self._service.reads):
            listed = store.listed_by(route)
            if store.all_writes_count and route not in self._routes and not route.endswith("}"):
                listed = [store.implicit_name(f"POST {route.partition(' ')[2]}")]
            if listed:
                store.describe_lookup(event, listed, payload)
            return Call(HTTP_REQUEST, event, store.service, (request, payload))
        place = self.key_place(request, payload, declared and declared[1])
        write = store.describe_write(event, payload, request.headers.get((place.header or "").lower()), place.argument)
        observed = store.context.observations.writes[-1]
        observed.path = request.path
        if not place.is_confirmed:
            observed.unconfirmed_key = place.header, place.argument
            self._unconfirmed[route] = place
        if write.key is None and request.method in ("PUT", "DELETE"):
            # HTTP itself promises that these may be repeated, as long as nothing else came between.
            last_digest, turn = self._state.last_sent.get(request.path, (None, 0))
            self._state.last_sent[request.path] = event.digest, turn + (last_digest != event.digest)
            write.key = repr(self._state.last_sent[request.path])
        return self.call_for(write, (request, write))

    def refusal(self, call: Call) -> Response | None:
        """What the service sends when it refuses this write inside a 200, if it is known to do so."""
        event = call.event
        assert isinstance(event, HttpRequest)
        declared = self.store.effect_for(event.route)
        return refusal_like(self._service.replies.get(event.route, declared and declared[1].reply))

    def possible_faults(self, call: Call, request: Request) -> Iterator[ServiceKind]:
        event = call.event
        assert isinstance(event, HttpRequest)
        if not call.commits:
            return
        if self.refusal(call) is not None:
            yield "refusal"
        declared = self.store.effect_for(event.route)
        place = self.key_place(request, {}, declared and declared[1])
        if event.key is not None and place.is_confirmed and (place.header or "").lower() in request.headers:
            yield "slow_write"

    def key_place(self, request: Request, payload: Payload, effect: Effect | None) -> KeyPlace:
        if (place := declared_place(self._service, effect)) is not None:
            return place
        # An effect that is declared with no word of a key has none.
        return apparent_place(request.headers, payload) if effect is None or effect.unconfirmed_key else KeyPlace()

    def call_for(self, write: Write, asked: object) -> Call:
        effect, event = write.effect, write.event
        assert isinstance(event, HttpRequest)
        return Call(HTTP_REQUEST, event, self.store.service, asked, seconds(effect.settle), effect.max_attempts)

    def note_guess(self, route: str) -> str:
        """Returns the lines that would give the read a real answer."""
        lines = f"[services.{self.store.service}.replies]\n  {json.dumps(route)} = {{ ... }}"
        self.store.context.observations.guessed_reads.add(lines)
        return lines

    def answer(self, call: Call) -> Answer:
        request, asked = call.request
        event = call.event
        assert isinstance(event, HttpRequest)
        if isinstance(asked, Write):
            return self.answer_write(asked, request)
        if call.wants == "old_answer":
            return _answer(event.seq, _found(self.store.look_up(event, asked, is_stale=True)[0]), [])
        return self.answer_read(event, request, asked)

    def answer_write(self, write: Write, request: Request) -> Answer:
        seq, record = write.event.seq, self.store.earlier(write)
        if record is not None and write.event.key is not None and (place := self._unconfirmed.get(write.event.route)):
            has_file = self.store.context.contract.path is not None
            self.store.report_doubt(place.describe_doubt(self.store.service, has_file=has_file))
        if record is not None and record.digest != write.event.digest:
            # For the same identity, "this key was used" is itself proof of the commit.
            shows = [record.id] if record.identity == write.event.identity else []
            return _answer(seq, Response.error(422, "this idempotency key was used with another payload"), shows)
        if record is not None and request.method == "DELETE" and write.event.key is None:
            return _answer(seq, Response.error(404, "it has already been deleted"), [record.id])
        target = self._record_at(request)
        if record is None:
            record = self.store.commit(write)
            record.deletes = request.method == "DELETE"
            if target is not None or request.method != "POST":
                (target.changes if target else self._state.changes.setdefault(request.path, [])).append(record)
        template = self._service.replies.get(write.event.route, write.effect.reply) or None
        if template is None and (graphql := read_operation(request)):
            return _answer(seq, Response.json(200, graphql.answer(record, [])[0]), [record.id])
        fields = (target or record).shown()
        usual_status = 201 if request.method == "POST" and target is None and template is None else 200
        response = Response.json(write.effect.status or usual_status, fill(template, fields) if template else fields)
        return _answer(seq, response, [record.id])

    def answer_read(self, event: HttpRequest, request: Request, payload: Payload) -> Answer:
        record, fixed = self._record_at(request), self._service.replies.get(event.route)
        changes = record.changes if record else self._state.changes.get(request.path, [])
        if event.role != "lookup" and (graphql := read_operation(request)):
            return self._answer_query(event, graphql, payload)
        if event.role == "lookup" and not changes and fixed is None:
            body, shows = self.store.look_up(event, payload)
            if not shows and event.route not in self._routes:
                self.note_guess(event.route)
            return _answer(event.seq, _found(body), shows)
        shows = [each.id for each in ([record] if record else []) + changes]
        if fixed is not None and not changes:
            return _answer(
                event.seq, Response.json(200, fill(fixed, (record.shown() if record else {}) | payload)), shows
            )
        if any(change.deletes for change in changes):
            return _answer(event.seq, Response.error(404, "it has been deleted"), shows)
        if record is not None and fixed is None:
            body = self.store.render(record)
        elif changes:
            start = fill(fixed, payload) if isinstance(fixed, dict) else {}
            body = start | {name: value for change in changes for name, value in change.payload.items()}
        elif event.route in self._service.reads:
            body = payload | {"id": "stand-in"} | (_TOKEN if "token" in event.route else {})
        else:
            body = self._guess(event.route, request)
        return _answer(event.seq, Response.json(200, body), shows)

    def _answer_query(self, event: HttpRequest, graphql: GraphqlOperation, payload: Payload) -> Answer:
        """An effect that is declared for the whole endpoint has one reply, for queries too."""
        declared = self.store.effect_for(event.route)
        if (fixed := self._service.replies.get(event.route, declared and declared[1].reply)) is not None:
            return _answer(event.seq, Response.json(200, fill(fixed, payload)), [])
        self.note_guess(event.route)
        effects, records = self.store.effects, self.store.records.by_id.values()
        earlier = [(effects[each.effect].route if each.effect in effects else each.effect, each) for each in records]
        body, shows = graphql.answer(None, earlier)
        return _answer(event.seq, Response.json(200, body), shows)

    def _find_route(self, request: Request, graphql: GraphqlOperation | None) -> tuple[str, dict[str, str]]:
        """A GraphQL operation's route ends in its outermost fields, unless the contract names only the endpoint."""
        ending = f"/{'+'.join(graphql.names)}" if graphql else ""
        for path in dict.fromkeys([request.path.rstrip("/") + ending, request.path]):
            for route in self._routes:
                if (parts := match_route(route, request.method, path)) is not None:
                    return route, parts
        route, parts = _generalise(request)
        return route.rstrip("/") + ending if ending else route, parts

    def _record_at(self, request: Request) -> Record | None:
        return self.store.records.by_id.get(request.path.rstrip("/").rpartition("/")[2])

    def _guess(self, route: str, request: Request) -> Payload:
        """The answer to a read that the contract says nothing of."""
        fixed = self.note_guess(route)
        paths = (request.path, request.path.rstrip("/").rpartition("/")[0])
        for name, effect in self.store.effects.items():
            if any(match_route(effect.route, effect.route.partition(" ")[0], path) is not None for path in paths):
                raise UnservedError(
                    f"{route} looks like a lookup of {name}, and is undeclared. If the real service has it, add under "
                    f"[effects.{name}]:\n  lookup = {json.dumps(route)}\nOr give it a fixed answer:\n  {fixed}"
                )
        return {}


def new_event(service: str, route: str, request: Request, site: str | None) -> HttpRequest:
    return HttpRequest(service, route, "read", site=site, sdk=find_retrying_sdk(request.headers.get("user-agent", "")))


def _found(body: object) -> Response:
    return Response.error(404, "there is no such record") if body is None else Response.json(200, body)


def _answer(seq: int, response: Response, shows: list[str]) -> Answer:
    return Answer(response, HttpReply(seq, response.status, shows))


def _generalise(request: Request) -> tuple[str, dict[str, str]]:
    """A route for an undeclared request. Segments that are not plain words may be ids, or tokens, so become parts."""
    parts: dict[str, str] = {}
    segments: list[str] = []
    for segment in request.path.rstrip("/").split("/"):
        is_version = _VERSION.fullmatch(segment) and (len(segments) == 1 or segments[-1] in ("api", "rest"))
        if is_version or (len(segment) <= 32 and _PLAIN_SEGMENT.fullmatch(segment)):
            segments.append(segment)
            continue
        # After a plural it is that thing's id, as in /orders/A-17. Elsewhere it may be a secret.
        name = re.sub(r"ies$", "ys", segments[-1]).removesuffix("s") if segments[-1].endswith("s") else ""
        is_named = name.isidentifier() and name not in parts and not _MAY_BE_SECRET.search(name)
        parts[name := name if is_named else f"part{len(parts) + 1}"] = unquote(segment)
        segments.append(f"{{{name}}}")
    return f"{request.method} {'/'.join(segments) or '/'}", parts
