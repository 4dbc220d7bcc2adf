"""The service stand-in: commits writes, honours keys where the real one does, and answers lookups."""

import json
import re
from urllib.parse import unquote

from indoubt.history.events import HttpReply, HttpRequest
from indoubt.tester.boundaries.effect_store import Desk, Write
from indoubt.tester.boundaries.payload import Payload, fill, read_payload
from indoubt.tester.boundaries.records import Record
from indoubt.tester.contract.model import Service, seconds
from indoubt.tester.contract.routes import SAFE_METHODS, match_route
from indoubt.tester.engine.calls import Answer, Call, UnservedError
from indoubt.tester.net.http_server import Request, Response

USUAL_KEY_HEADER = "Idempotency-Key"
# Slack's SDK takes anything else for an error.
SLACK_REPLY = {"ok": True, "channel": "{channel}", "ts": "{id}"}

_TOKEN = {"access_token": "stand-in", "token_type": "Bearer", "expires_in": 3600}
_PLAIN_SEGMENT = re.compile(r"([a-z]+([A-Z._-][a-z]+)*|[A-Z][a-z]+|v\d{1,2})?")


class ServiceStandIn:
    def __init__(self, service: Service, desk: Desk) -> None:
        self.desk = desk
        self.guessed_reads: set[str] = set()
        self._service = service
        self._last_sent: dict[str, tuple[str | None, int]] = {}
        self._changes: dict[str, list[Record]] = {}  # the updates and deletes of each path

    def open(self, request: Request, site: str | None) -> Call:
        desk = self.desk
        route, parts = self._find_route(request)
        payload = read_payload(request) | parts
        event = HttpRequest(desk.service, route, "read", site=site)
        declared = desk.effect_for(route)
        is_read = request.method in SAFE_METHODS or route in self._declared_routes()
        if declared is None and is_read:
            listed = desk.listed_by(route)
            if desk.all_writes_count and route not in self._declared_routes() and not route.endswith("}"):
                listed = [desk.implicit_name(f"POST {route.partition(' ')[2]}")]
            desk.open_lookup(event, listed, payload) if listed else desk.journal.record(event)
            call = Call.at_once(event, lambda: self.answer_read(event, request, payload))
            call.stale = lambda: _answer(event.seq, _found(desk.look_up(event, payload, is_stale=True)[0]), [])
            return call
        # With nothing declared, an agent that sends the usual header is taken to know that its service honours it.
        header = declared[1].key_header if declared else USUAL_KEY_HEADER
        write = desk.open_write(event, payload, request.headers.get((header or "").lower()))
        if write.key is None and request.method in ("PUT", "DELETE"):
            # HTTP itself promises that these may be repeated, as long as nothing else came between.
            last_digest, turn = self._last_sent.get(request.path, (None, 0))
            self._last_sent[request.path] = event.digest, turn + (last_digest != event.digest)
            write.key = repr(self._last_sent[request.path])
        return Call(
            event,
            lambda done: done(self.answer_write(write, request)),
            seconds(write.effect.settle),
            write.effect.max_attempts,
        )

    def residue(self) -> object:
        return self._last_sent, {path: [each.id for each in changes] for path, changes in self._changes.items()}

    def answer_write(self, write: Write, request: Request) -> Answer:
        seq, record = write.event.seq, self.desk.earlier(write)
        if record is not None and record.digest != write.event.digest:
            # For the same identity, "this key was used" is itself proof of the commit.
            shows = [record.id] if record.identity == write.event.identity else []
            return _answer(seq, Response.error(422, "this idempotency key was used with another payload"), shows)
        if record is not None and request.method == "DELETE" and write.event.key is None:
            return _answer(seq, Response.error(404, "it has already been deleted"), [record.id])
        target = self._record_at(request)
        if record is None:
            record = self.desk.commit(write)
            record.deletes = request.method == "DELETE"
            if target is not None or request.method != "POST":
                (target.changes if target else self._changes.setdefault(request.path, [])).append(record)
        template = write.effect.reply or (SLACK_REPLY if self._service.host == "slack.com" else None)
        fields = (target or record).shown()
        usual_status = 201 if request.method == "POST" and target is None and template is None else 200
        response = Response.json(write.effect.status or usual_status, fill(template, fields) if template else fields)
        return _answer(seq, response, [record.id])

    def answer_read(self, event: HttpRequest, request: Request, payload: Payload) -> Answer:
        record, fixed = self._record_at(request), self._service.replies.get(event.route)
        changes = record.changes if record else self._changes.get(request.path, [])
        if event.role == "lookup" and not changes:
            body, shows = self.desk.look_up(event, payload)
            return _answer(event.seq, _found(body), shows)
        shows = [each.id for each in ([record] if record else []) + changes]
        if any(change.deletes for change in changes):
            return _answer(event.seq, Response.error(404, "it has been deleted"), shows)
        if record is not None:
            body = self.desk.render(record)
        elif changes:
            start = fill(fixed, payload) if isinstance(fixed, dict) else {}
            body = start | {name: value for change in changes for name, value in change.payload.items()}
        elif event.route in self._service.reads and fixed is None:
            body = payload | {"id": "stand-in"} | (_TOKEN if "token" in event.route else {})
        else:
            body = self._guess(event.route, request) if fixed is None else fill(fixed, payload)
        return _answer(event.seq, Response.json(200, body), shows)

    def _declared_routes(self) -> list[str]:
        routes = [route for effect in self.desk.effects.values() for route in (effect.request, effect.lookup) if route]
        return [*routes, *self._service.reads, *self._service.replies]

    def _find_route(self, request: Request) -> tuple[str, dict[str, str]]:
        # The most literal route wins, so that /orders/bulk is not taken for /orders/{order}.
        for route in sorted(self._declared_routes(), key=lambda route: route.count("{")):
            if (parts := match_route(route, request.method, request.path)) is not None:
                return route, parts
        return _generalise(request)

    def _record_at(self, request: Request) -> Record | None:
        return self.desk.records.by_id.get(request.path.rstrip("/").rpartition("/")[2])

    def _guess(self, route: str, request: Request) -> Payload:
        """The answer to a read that the contract says nothing of."""
        fixed = f"[services.{self.desk.service}.replies]\n  {json.dumps(route)} = {{ ... }}"
        paths = (request.path, request.path.rstrip("/").rpartition("/")[0])
        for name, effect in self.desk.effects.items():
            if any(match_route(effect.route, effect.route.partition(" ")[0], path) is not None for path in paths):
                raise UnservedError(
                    f"{route} looks like a lookup of {name}, and is undeclared. If the real service has it, add under "
                    f"[effects.{name}]:\n  lookup = {json.dumps(route)}\nOr give it a fixed answer:\n  {fixed}"
                )
        self.guessed_reads.add(fixed)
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
