"""The service stand-in: commits writes, honours keys where the real one does, and answers lookups."""

import json
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from indoubt.common.sdk_retries import find_retrying_sdk
from indoubt.history.events import HttpReply, HttpRequest
from indoubt.tester.boundaries.effect_store import EffectStore, Write
from indoubt.tester.boundaries.http.table import Service
from indoubt.tester.boundaries.payload import Payload, fill, read_payload
from indoubt.tester.boundaries.records import Record, Records
from indoubt.tester.contract.model import seconds
from indoubt.tester.contract.routes import SAFE_METHODS, match_route
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.errors import UnservedError
from indoubt.tester.faults import CallType
from indoubt.tester.net.http_server import Request, Response

USUAL_KEY_HEADER = "Idempotency-Key"
HTTP_REQUEST = CallType(
    "http.request",
    frozenset({"silence", "disconnect", "error", "garbage", "refusal", "in_flight", "old_answer"}),
    {"after": (500, 504), "before": (503, 429)},
    can_land_late=True,
)

_TOKEN = {"access_token": "stand-in", "token_type": "Bearer", "expires_in": 3600}
_PLAIN_SEGMENT = re.compile(r"([a-z]+([A-Z._-][a-z]+)*|[A-Z][a-z]+|v\d{1,2})?")


@dataclass
class ServiceState:
    records: Records = field(default_factory=Records)
    last_sent: dict[str, tuple[str | None, int]] = field(default_factory=dict)  # each path's last PUT or DELETE
    changes: dict[str, list[Record]] = field(default_factory=dict)  # the updates and deletes of each path


class ServiceStandIn:
    """Answers as the contract says that the real service would."""

    def __init__(self, service: Service, store: EffectStore, state: ServiceState) -> None:
        self.store, self._service, self._state = store, service, state
        routes = [route for effect in store.effects.values() for route in (effect.request, effect.lookup) if route]
        # The most literal route wins, so that /orders/bulk is not taken for /orders/{order}.
        self._routes = sorted([*routes, *service.reads, *service.replies], key=lambda route: route.count("{"))

    def open(self, request: Request, site: str | None) -> Call:
        store = self.store
        route, parts = self._find_route(request)
        payload = read_payload(request) | parts
        event = HttpRequest(store.service, route, "read", site=site)
        event.sdk = find_retrying_sdk(request.headers.get("user-agent", ""))
        declared = store.effect_for(route)
        if declared is None and (request.method in SAFE_METHODS or route in self._routes):
            listed = store.listed_by(route)
            if store.all_writes_count and route not in self._routes and not route.endswith("}"):
                listed = [store.implicit_name(f"POST {route.partition(' ')[2]}")]
            if listed:
                store.describe_lookup(event, listed, payload)
            return Call(HTTP_REQUEST, event, store.service, (request, payload))
        # With nothing declared, an agent that sends the usual header is taken to know that its service honours it.
        header = declared[1].key_header if declared else USUAL_KEY_HEADER
        write = store.describe_write(event, payload, request.headers.get((header or "").lower()))
        if write.key is None and request.method in ("PUT", "DELETE"):
            # HTTP itself promises that these may be repeated, as long as nothing else came between.
            last_digest, turn = self._state.last_sent.get(request.path, (None, 0))
            self._state.last_sent[request.path] = event.digest, turn + (last_digest != event.digest)
            write.key = repr(self._state.last_sent[request.path])
        settle = seconds(write.effect.settle)
        return Call(HTTP_REQUEST, event, store.service, (request, write), settle, write.effect.max_attempts)

    def answer(self, call: Call) -> Answer:
        request, asked = call.request
        event = call.event
        assert isinstance(event, HttpRequest)
        if isinstance(asked, Write):
            return self.answer_write(asked, request)
        if call.wants_old_answer:
            return _answer(event.seq, _found(self.store.look_up(event, asked, is_stale=True)[0]), [])
        return self.answer_read(event, request, asked)

    def answer_write(self, write: Write, request: Request) -> Answer:
        seq, record = write.event.seq, self.store.earlier(write)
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
        template = write.effect.reply or None
        fields = (target or record).shown()
        usual_status = 201 if request.method == "POST" and target is None and template is None else 200
        response = Response.json(write.effect.status or usual_status, fill(template, fields) if template else fields)
        return _answer(seq, response, [record.id])

    def answer_read(self, event: HttpRequest, request: Request, payload: Payload) -> Answer:
        record, fixed = self._record_at(request), self._service.replies.get(event.route)
        changes = record.changes if record else self._state.changes.get(request.path, [])
        if event.role == "lookup" and not changes:
            body, shows = self.store.look_up(event, payload)
            return _answer(event.seq, _found(body), shows)
        shows = [each.id for each in ([record] if record else []) + changes]
        if any(change.deletes for change in changes):
            return _answer(event.seq, Response.error(404, "it has been deleted"), shows)
        if record is not None:
            body = self.store.render(record)
        elif changes:
            start = fill(fixed, payload) if isinstance(fixed, dict) else {}
            body = start | {name: value for change in changes for name, value in change.payload.items()}
        elif event.route in self._service.reads and fixed is None:
            body = payload | {"id": "stand-in"} | (_TOKEN if "token" in event.route else {})
        else:
            body = self._guess(event.route, request) if fixed is None else fill(fixed, payload)
        return _answer(event.seq, Response.json(200, body), shows)

    def _find_route(self, request: Request) -> tuple[str, dict[str, str]]:
        for route in self._routes:
            if (parts := match_route(route, request.method, request.path)) is not None:
                return route, parts
        return _generalise(request)

    def _record_at(self, request: Request) -> Record | None:
        return self.store.records.by_id.get(request.path.rstrip("/").rpartition("/")[2])

    def _guess(self, route: str, request: Request) -> Payload:
        """The answer to a read that the contract says nothing of."""
        fixed = f"[services.{self.store.service}.replies]\n  {json.dumps(route)} = {{ ... }}"
        paths = (request.path, request.path.rstrip("/").rpartition("/")[0])
        for name, effect in self.store.effects.items():
            if any(match_route(effect.route, effect.route.partition(" ")[0], path) is not None for path in paths):
                raise UnservedError(
                    f"{route} looks like a lookup of {name}, and is undeclared. If the real service has it, add under "
                    f"[effects.{name}]:\n  lookup = {json.dumps(route)}\nOr give it a fixed answer:\n  {fixed}"
                )
        self.store.context.observations.guessed_reads.add(fixed)
        return {}


def _found(body: object) -> Response:
    return Response.error(404, "there is no such record") if body is None else Response.json(200, body)


def _answer(seq: int, response: Response, shows: list[str]) -> Answer:
    return Answer(response, HttpReply(seq, response.status, shows))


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
