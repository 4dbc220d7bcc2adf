"""The stand-in for a service that has a profile. What the contract declares wins over it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from indoubt.common.durations import parse_duration
from indoubt.history.events import HttpReply, HttpRequest, ServiceKind
from indoubt.history.schedule import as_text
from indoubt.tester.boundaries.effect_store import EffectStore, Write
from indoubt.tester.boundaries.http import batches, listing
from indoubt.tester.boundaries.http.graphql import read_operation
from indoubt.tester.boundaries.http.keys import KeyPlace, declared_place
from indoubt.tester.boundaries.http.profile import Batch, Operation, Profile, Reply
from indoubt.tester.boundaries.http.profile_replies import made_up, respond, respond_with_error
from indoubt.tester.boundaries.http.profile_requests import as_meant, payload_for
from indoubt.tester.boundaries.http.stand_in import HTTP_REQUEST, ServiceStandIn, new_event
from indoubt.tester.boundaries.http.state import SavedReply, ServiceState, StoredObject
from indoubt.tester.boundaries.http.table import Service
from indoubt.tester.boundaries.payload import MISSING, Payload, field_text, field_value
from indoubt.tester.boundaries.templates import fill, fill_if_whole
from indoubt.tester.contract.model import Effect, seconds
from indoubt.tester.contract.routes import match_route
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.net.http_server import Request, Response

_LONGEST_RUN_SECONDS = 3600.0  # keys that last longer expire only by a fault


@dataclass
class Asked:
    """A request for one of the profile's operations."""

    request: Request
    event: HttpRequest
    operation: Operation
    payload: Payload
    write: Write | None = None
    rest_of_batch: Request | None = None  # what was really sent, where `request` is the whole batch that it finishes

    @property
    def fields(self) -> Payload:
        """For templates."""
        file = {"file": self.request.body} if self.operation.is_file else {}
        return self.payload | file | {"request": {"path": self.request.path, "host": self.request.headers.get("host")}}


class ProfileStandIn(ServiceStandIn):
    """A request that the profile does not know is answered as any other service's would be."""

    def __init__(self, service: Service, store: EffectStore, state: ServiceState, profile: Profile) -> None:
        super().__init__(service, store, state)
        self._profile = profile
        self._key_seconds = parse_duration(profile.keys.lifetime) if profile.keys.lifetime else None

    def error(self, status: int, message: str) -> Response:
        return self._error(str(status), status, message, {})

    def open(self, request: Request, site: str | None) -> Call:
        store, meant = self.store, as_meant(self._profile, request)
        found = self._profile.find(meant.method, meant.path)
        if found is None or read_operation(meant) is not None:
            return super().open(meant, site)
        route, operation, parts = found
        sent, unfinished = meant, self._state.unfinished.get(meant.path)
        if unfinished is not None and operation.batch is not None:
            meant = batches.as_whole_batch(sent, unfinished, operation.batch.entries) or sent
        payload = payload_for(self._profile, operation, meant) | parts
        for declared in self._routes:
            matches = (match_route(declared, each.method, each.path) for each in (meant, request))
            if (own_parts := next((each for each in matches if each is not None), None)) is not None:
                route, payload = declared, payload | own_parts
                break
        asked = Asked(meant, new_event(store.service, route, request, site), operation, payload)
        asked.rest_of_batch = None if meant is sent else sent
        store.context.observations.profiles[store.service] = self._profile.name
        if store.effect_for(route) or (operation.is_write and route not in self._service.reads):
            return self._open_write(asked)
        if listed := store.listed_by(route) or (self._effects_listed_by(operation) if operation.does == "list" else []):
            store.describe_lookup(asked.event, listed, payload)
        return Call(HTTP_REQUEST, asked.event, store.service, asked)

    def answer(self, call: Call) -> Answer:
        if not isinstance(asked := call.request, Asked):
            return super().answer(call)
        if asked.write is not None and asked.operation.batch is not None:
            return self._answer_batch(asked, asked.write, asked.operation.batch, fails=call.wants == "partial_batch")
        if asked.write is not None:
            return self._answer_write(asked, asked.write)
        event, effects = asked.event, [self.store.effects.get(name) for name in asked.event.effects]
        if event.route in self._service.replies or any(each and each.lookup_reply is not None for each in effects):
            return self.answer_read(event, asked.request, asked.payload)
        if asked.operation.does == "list":
            if call.wants == "long_list":
                self._state.long_lists.add(asked.request.path)
            return self._list(asked, is_stale=call.wants == "old_answer")
        return self._show(asked)

    def refusal(self, call: Call) -> Response | None:
        name = "refusal" if isinstance(call.request, Asked) else "graphql_refusal"
        is_known = isinstance(call.request, Asked) or read_operation(call.request[0]) is not None
        if is_known and name in self._profile.errors:
            return self._error(name, 200, "the request was refused", {})
        return None if isinstance(call.request, Asked) else super().refusal(call)

    def possible_faults(self, call: Call, request: Request) -> Iterator[ServiceKind]:
        yield from super().possible_faults(call, request)
        if not isinstance(asked := call.request, Asked):
            return
        operation = asked.operation
        if operation.batch is not None and asked.rest_of_batch is None and asked.write is not None:
            is_new = asked.write.key not in self._state.saved and asked.request.path not in self._state.unfinished
            if is_new and batches.count_entries(batches.entries_of(asked.request, operation.batch.entries)) > 1:
                yield "batch_failure"
        found = self._find(asked) if asked.event.role == "lookup" else []
        if operation.search is not None and self._profile.paging.search_lag and any(map(self._is_recent, found)):
            yield "stale_read"
        if found and operation.oldest_first and "since" not in asked.payload:
            yield "older_pages"

    def note_error(self, call: Call, status: int) -> None:
        for saved in self._state.saved.values() if status in self._profile.keys.saves_errors else ():
            if saved.request == call.event.seq:
                saved.status, saved.response = status, self.error(status, "the service could not handle the request")

    def end_worker(self) -> None:
        if self._key_seconds is not None and self._key_seconds < _LONGEST_RUN_SECONDS:
            for saved in self._state.saved.values():
                saved.age = round((self.store.context.journal.now() - saved.time) / 10)

    def key_place(self, request: Request, payload: Payload, effect: Effect | None) -> KeyPlace:
        keys = self._profile.keys
        return declared_place(self._service, effect) or KeyPlace(
            keys.header if request.method in keys.methods else None
        )

    def _open_write(self, asked: Asked) -> Call:
        operation, payload, declared = asked.operation, asked.payload, self.store.effect_for(asked.event.route)
        place = self.key_place(asked.request, payload, declared and declared[1])
        key = asked.request.headers.get((place.header or "").lower())
        applies = all(fnmatchcase(field_text(payload, name) or "", want) for name, want in operation.key_if.items())
        if operation.key is not None and applies and self._service.key_header is not False:
            key = key or fill_if_whole(operation.key, payload | {"header": asked.request.headers})
        write = asked.write = self.store.describe_write(asked.event, payload, key, place.argument)
        observed = self.store.context.observations.writes[-1]
        observed.name, observed.identity = operation.name, operation.identity
        observed.is_repeatable = self._is_repeatable(asked)
        return self.call_for(write, asked)

    def _is_repeatable(self, asked: Asked) -> bool:
        return asked.operation.does != "create" and asked.operation.repeat != "again"

    def _answer_write(self, asked: Asked, write: Write) -> Answer:
        event, saved = asked.event, self._state.saved.get(write.key or "")
        lifetime = seconds(write.effect.key_lifetime) or self._key_seconds
        if saved is not None and (lifetime is None or event.time <= saved.time + lifetime):
            return self._replay(asked, saved)
        response, shows, was_applied = self.apply(asked, write)
        if write.key is not None and was_applied:
            saved = SavedReply(event.route, event.digest, shows[0], response.status, 0, response, event.time, event.seq)
            self._state.saved[write.key] = saved
        return Answer(response, HttpReply(event.seq, response.status, shows, response.status < 300 and not was_applied))

    def _answer_batch(self, asked: Asked, write: Write, batch: Batch, *, fails: bool) -> Answer:
        path = asked.request.path
        entries = batches.entries_of(asked.rest_of_batch or asked.request, batch.entries)
        if fails:
            self._state.unfinished[path] = batches.UnfinishedBatch(write.event.digest, asked.request, write)
            done, failed = batches.split_off_last(entries)
            return Answer(self._respond_to_batch(batch, done, failed), HttpReply(write.event.seq, 200, refuses=True))
        unfinished = self._state.unfinished.get(path)
        if unfinished is not None and unfinished.digest == write.event.digest:
            del self._state.unfinished[path]
            # The entries that had succeeded are now sent a second time.
            if asked.rest_of_batch is None and write.key is None and not self._is_repeatable(asked):
                self.store.commit(unfinished.write)
        answer = self._answer_write(asked, write)
        if asked.rest_of_batch is not None and answer.response.status < 300:
            answer.response = self._respond_to_batch(batch, entries, type(entries)())
        return answer

    def _respond_to_batch(self, batch: Batch, done: object, failed: object) -> Response:
        return respond(
            self._profile, Reply(reply=batch.reply), self._made_up("batch") | {"done": done, "failed": failed}
        )

    def _replay(self, asked: Asked, saved: SavedReply) -> Answer:
        event, keys = asked.event, self._profile.keys
        # For the same effect, "this key was used" is itself proof of the commit.
        is_same_effect = (
            saved.route == event.route and self.store.records.by_id[saved.commit].identity == event.identity
        )
        if keys.compares_payload and (saved.route, saved.digest) != (event.route, event.digest):
            response = self._error("key_reused", 422, "this idempotency key was used for another request", {})
            return Answer(response, HttpReply(event.seq, response.status, [saved.commit] if is_same_effect else []))
        response = replace(saved.response, headers=saved.response.headers | keys.replay_headers)
        if not keys.compares_payload and saved.status < 300:  # a checksum in the reply is of what was just sent
            own = self._state.objects[self._state.repeatable[saved.commit]].fields
            response = self._respond(asked, own | asked.fields)
        return Answer(response, HttpReply(event.seq, response.status, [saved.commit] if saved.status < 300 else []))

    def apply(self, asked: Asked, write: Write) -> tuple[Response, list[str], bool]:
        """The response, the commits that it shows, and whether the write was taken."""
        operation, fields = asked.operation, asked.fields
        if operation.does == "create":
            used_up = f"once {fill(operation.once, fields)}"
            if operation.repeat is not None and (earlier := self._state.repeatable.get(used_up)):
                return self._error(operation.repeat, 400, "it cannot be done again", fields), [earlier], False
            record = self.store.commit(write, spell=lambda seed: as_text(fill(operation.id, self._made_up(seed))))
            fields |= self._made_up(record.bare_id or record.id)
            fields["id"] = as_text(fill(operation.id, fields))
            if write.effect.reply is not None and record.id != fields["id"]:
                fields["id"] = record.bare_id or record.id  # a reply of the contract's own spells the id its own way
            address = as_text(fill(operation.address or "{request.path}/{id}", fields))
            self._state.objects[address] = stored = StoredObject(operation.kind, {})
            self._state.repeatable[record.id], commit = address, record.id
            if operation.once and field_value(asked.payload, operation.repeat_is_refused_unless or "") is MISSING:
                self._state.repeatable[used_up] = commit
        else:
            stored = self._state.objects.get(address := self._address(asked)) or StoredObject(operation.kind, {})
            if refusal := self._refusal(asked, stored, address):
                return self._error(refusal, 400, "it cannot be done again", fields), stored.commits, False
            commit = self.commit_once(asked, write, address)
            self._state.objects[address] = stored
            fields = self._made_up(address) | ({} if operation.does == "put" else stored.fields) | fields
        stored.fields, stored.is_deleted = fields | fill(operation.sets, fields), operation.does == "delete"
        stored.note_write(asked.event.digest, commit)
        return self._respond(asked, stored.fields), [commit], True

    def commit_once(self, asked: Asked, write: Write, address: str) -> str:
        """Setting the same thing again is no second effect."""
        mark = self._mark(asked, address)
        if mark not in self._state.repeatable or not self._is_repeatable(asked):
            self._state.repeatable[mark] = self.store.commit(write).id
        return self._state.repeatable[mark]

    def _mark(self, asked: Asked, address: str) -> str:
        return repr((asked.event.route, sorted(asked.event.identity.items()), address))

    def _refusal(self, asked: Asked, stored: StoredObject, address: str) -> str | None:
        operation, given = asked.operation, asked.payload | {"header": asked.request.headers}
        if stored.is_deleted:
            return None if operation.does == "put" else operation.missing
        is_repeat = stored.commits if operation.does == "put" else self._mark(asked, address) in self._state.repeatable
        needed, excusing = operation.repeat_is_refused_if, operation.repeat_is_refused_unless
        if not is_repeat or operation.repeat == "again" or (needed and field_value(given, needed) is MISSING):
            return None
        return None if excusing and field_value(given, excusing) is not MISSING else operation.repeat

    def _show(self, asked: Asked) -> Answer:
        """What the run has not written is taken to have been there before, unless the profile says otherwise."""
        stored, operation = self._state.objects.get(address := self._address(asked)), asked.operation
        if (stored.is_deleted if stored else operation.missing is not None) and not operation.is_write:
            response = self._error(operation.missing or "404", 404, "there is no such object", asked.fields)
            if stored is None:
                self.note_guess(asked.event.route)
        else:
            fields = self._made_up(address) | asked.fields | (stored.fields if stored else {})
            response = self._respond(asked, fields)
        if operation.reply is None and operation.status is None and not operation.headers:
            self.note_guess(asked.event.route)
        return Answer(response, HttpReply(asked.event.seq, response.status, list(stored.commits) if stored else []))

    def _list(self, asked: Asked, *, is_stale: bool) -> Answer:
        operation, paging, kind = asked.operation, self._profile.paging, asked.operation.kind or ""
        found = [each for each in self._find(asked) if not (is_stale and self._is_recent(each))]
        present = [each for each in found if not each.is_deleted]
        present[:0] = self._existing(asked, kind)
        if asked.request.path in self._state.long_lists:
            older = (self._made_up(f"older {number}") for number in range(paging.largest_size))
            present[:0] = (StoredObject(kind, asked.fields | each | {"id": each["new"]["number"]}) for each in older)
        if not present:
            self.note_guess(asked.event.route)
            self.store.context.observations.empty_lists.append(
                (self.store.service, kind, "name" in self._profile.objects.get(kind, ()))
            )
        shown, page = listing.page_of(present, asked.payload, asked.request, operation, paging)
        records = [fill(self._profile.objects.get(kind), each.fields) for each in shown]
        response = self._respond(asked, self._made_up(kind) | asked.fields | {"records": records, "page": page})
        shows = [commit for each in (*shown, *(gone for gone in found if gone.is_deleted)) for commit in each.commits]
        return Answer(response, HttpReply(asked.event.seq, response.status, shows))

    def _find(self, asked: Asked) -> list[StoredObject]:
        operation, paging = asked.operation, self._profile.paging
        of_kind = (each for each in self._state.objects.values() if each.kind == (operation.kind or ""))
        return [each for each in of_kind if listing.matches(each.fields, asked.payload, operation, paging)]

    def _is_recent(self, stored: StoredObject) -> bool:
        """Whether a lookup that lags could still miss it."""
        lag, records = seconds(self._profile.paging.search_lag), self.store.records.by_id
        return lag is None or any(
            self.store.context.journal.now() < records[each].time + lag for each in stored.commits
        )

    def _existing(self, asked: Asked, kind: str) -> Iterator[StoredObject]:
        """Those that the contract says were there before the run."""
        makers = (each for each in self._profile.routes.values() if each.kind == kind and each.is_write)
        maker = next(makers, asked.operation)
        for number, given in enumerate(self._service.existing.get(kind, ())):
            fields = self._made_up(f"{kind} {number}") | asked.fields
            fields |= {"id": as_text(fill(maker.id, fields))}
            if listing.matches(given, asked.payload, asked.operation, self._profile.paging) or not given:
                yield StoredObject(
                    kind, fields | ({"id": fill(maker.sets["id"], fields)} if "id" in maker.sets else {}) | given
                )

    def _effects_listed_by(self, operation: Operation) -> list[str]:
        routes = {name: effect.route for name, effect in self.store.effects.items()}
        if self.store.all_writes_count:
            routes = {self.store.implicit_name(route): route for route in self._profile.routes}
        makers = {name: self._profile.operation_for(route) for name, route in routes.items()}
        return [name for name, maker in makers.items() if maker and maker.is_write and maker.kind == operation.kind]

    def _address(self, asked: Asked) -> str:
        return as_text(fill(asked.operation.address or "{request.path}", asked.fields)).rstrip("/")

    def _respond(self, asked: Asked, fields: Payload) -> Response:
        operation, effect = asked.operation, asked.write.effect if asked.write else Effect()
        own = self._service.replies.get(asked.event.route, effect.reply)
        template = operation.reply if own is None else own
        if template is None and operation.kind is not None and operation.status not in (202, 204):
            template = "{records}" if operation.does == "list" else self._profile.objects.get(operation.kind)
        if template is None and not operation.is_write and not operation.headers:
            template = {}
        reply = Reply(status=effect.status or operation.status, reply=template, headers=operation.headers)
        return respond(self._profile, reply, fields)

    def _error(self, name: str, status: int, message: str, fields: Payload) -> Response:
        return respond_with_error(self._profile, name, status, message, self._made_up(name) | fields)

    def _made_up(self, seed: str) -> Payload:
        return made_up(seed, self.store.context.unix_time())
