"""HTTP services: stand-ins, or the user's own test servers."""

import re
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from indoubt.common.inputs import InputError, at
from indoubt.history.events import HttpReply, HttpRequest
from indoubt.tester.boundaries.base import Boundary, Done, HttpHandler, Needs, RunContext
from indoubt.tester.boundaries.commit_observer import CommitObserver, ObserverState
from indoubt.tester.boundaries.effect_store import EffectStore
from indoubt.tester.boundaries.http.caller import HttpCaller
from indoubt.tester.boundaries.http.dynamodb import DynamoStandIn
from indoubt.tester.boundaries.http.keys import declared_place
from indoubt.tester.boundaries.http.profile import Profile
from indoubt.tester.boundaries.http.profile_choice import possible_profiles, profile_for_request
from indoubt.tester.boundaries.http.profile_stand_in import ProfileStandIn
from indoubt.tester.boundaries.http.sqs import SqsStandIn
from indoubt.tester.boundaries.http.stand_in import HTTP_REQUEST, ServiceStandIn
from indoubt.tester.boundaries.http.state import Queue, ServiceState
from indoubt.tester.boundaries.http.table import Service, normalise_service
from indoubt.tester.boundaries.http.tokens import Tokens
from indoubt.tester.boundaries.http.upstream import UpstreamStandIn
from indoubt.tester.boundaries.http.upstream_server import fresh_upstream
from indoubt.tester.boundaries.outside_commands import run_command
from indoubt.tester.boundaries.repeats import Repeats
from indoubt.tester.contract.model import Contract, Effect
from indoubt.tester.contract.routes import normalise_route
from indoubt.tester.contract.values import name_for_host, read_named
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.net.endpoints import Endpoint, web_addresses
from indoubt.tester.net.http_server import Client, Request

_ENGINES = {None: ProfileStandIn, "dynamodb": DynamoStandIn, "sqs": SqsStandIn}
_QUICKEST_POLL_SECONDS = 0.02  # a round trip, so that a loop with no pause does not spin
_WEB_PORTS = (80, 443, 3000, 8000, 8080, 8443)
_URL_VARIABLE = re.compile(r".+_(URL|URI|ENDPOINT|BASE)")


def services_of(contract: Contract) -> dict[str, Service]:
    services: dict[str, Service] = contract.tables.get(HttpBoundary.TABLE, {})
    return services


class HttpBoundary(Boundary):
    """Each service has one endpoint, for its variable and its fixed host alike."""

    TABLE = "services"
    TABLE_TYPE = dict[str, Service]
    NAMES_SERVICES = True
    EFFECT_KEY = "request"
    CALL_TYPES = (HTTP_REQUEST,)

    @classmethod
    def read_table(cls, table: object, folder: Path) -> dict[str, Service]:
        services = read_named(Service, cls.TABLE, table)
        services = {name: normalise_service(each, f"services.{name}", folder) for name, each in services.items()}
        for name, service in services.items():
            with at(f"services.{name}.openapi"):
                possible_profiles(service)
        return services

    @classmethod
    def read_effect(cls, effect: Effect, place: str) -> Effect:
        with at(f"{place}.request"):
            request = normalise_route(effect.route)
        with at(f"{place}.lookup"):
            lookup = None if effect.lookup is None else normalise_route(effect.lookup)
        if effect.key_header is not None and not re.fullmatch(r"[\w-]+", effect.key_header):
            raise InputError(f'{place}.key_header: expected the name of a header, like "Idempotency-Key"')
        return replace(effect, request=request, lookup=lookup)

    @classmethod
    def complete_effect(cls, effect: Effect, contract: Contract) -> Effect:
        service = services_of(contract)[effect.service]
        if (place := declared_place(service, effect)) is not None:
            return replace(effect, key_header=place.header, key_argument=place.argument)
        for profile in possible_profiles(service):
            if effect.route.partition(" ")[0] in profile.keys.methods:
                return replace(effect, key_header=profile.keys.header)
        return effect

    @classmethod
    def read_routes(cls, contract: Contract) -> dict[tuple[str, str], str]:
        services = services_of(contract).items()
        return {(name, route): f"services.{name}.reads" for name, service in services for route in service.reads}

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        services = services_of(contract)
        endpoints = [
            Endpoint(
                f"services.{name}",
                web_addresses(service.host),
                {} if service.env is None else {service.env: "http://127.0.0.1:{port}"},
                has_tls=service.host is not None,
                is_chosen=True,
            )
            for name, service in services.items()
        ]
        upstreams = [service.upstream for service in services.values() if service.upstream]
        takes_turns = any(upstream.url for upstream in upstreams)
        return Needs(endpoints=endpoints, is_self_contained=not upstreams, takes_turns=takes_turns)

    @classmethod
    def entry_for_address(cls, host: str, port: int) -> dict[str, Any] | None:
        if name_for_host(host) is None or port not in _WEB_PORTS:
            return None
        return {"host": host if port in (80, 443) else f"{host}:{port}"}

    @classmethod
    def entries_for_variables(cls, names: list[str], already_set: dict[str, str]) -> dict[str, dict[str, Any]]:
        """One that .env sets is left alone, and its service is found by its host."""
        free = (name for name in names if _URL_VARIABLE.fullmatch(name) and not already_set.get(name))
        return {name_for_variable(name): {"env": name} for name in free}

    def __init__(self, context: RunContext, state: dict[str, ServiceState]) -> None:
        super().__init__(context, state)
        self._stand_ins: dict[str, ServiceStandIn] = {}
        for number, (name, service) in enumerate(services_of(context.contract).items()):
            self._stand_ins[name] = self._make_stand_in(number, name, service, state.setdefault(name, ServiceState()))
        self._state = state
        self._with_profiles: dict[tuple[str, str], ServiceStandIn] = {}
        self._serving: WeakKeyDictionary[Call, tuple[ServiceStandIn, Request]] = WeakKeyDictionary()
        self._tokens = Tokens()
        self._repeats, self._is_polled = Repeats(context), False

    def http_handler(self, endpoint: str) -> HttpHandler:
        name = endpoint.removeprefix("services.")

        def on_request(connection: Client, request: Request) -> None:
            profile = profile_for_request(services_of(self.context.contract)[name], request)
            stand_in = self._stand_ins[name] if profile is None else self._with_profile(name, profile)

            caller = HttpCaller(connection, stand_in.error, stand_in.note_error)

            def open_call() -> Call:
                call = stand_in.open(request, request.site)
                self._serving[call] = stand_in, request
                assert isinstance(call.event, HttpRequest)
                call.event.could_meet = list(stand_in.possible_faults(call, request))
                if "refusal" in call.event.could_meet:
                    caller.refusal = stand_in.refusal(call)
                if self._tokens.sent_with(request):
                    call.event.could_meet.append("token_expiry")
                return call

            def answer_poll() -> None:
                """An empty one is a point for a fault only the first few times."""
                self.context.reactor.owner = owner
                if connection.is_gone:
                    return
                if stand_in.find_wait(request) is None or self._repeats.is_point("POST /ReceiveMessage"):
                    self.submit(name, caller, open_call)
                else:
                    caller.deliver(stand_in.answer(open_call()).response)

            owner, wait = self.context.reactor.owner, stand_in.find_wait(request)
            self._is_polled = wait is not None
            if wait is None:
                self.submit(name, caller, open_call)
            else:
                self.context.clock.set_timer(f"poll {id(connection)}", max(wait, _QUICKEST_POLL_SECONDS), answer_poll)

        return HttpHandler(name, on_request)

    def perform(self, call: Call, done: Done) -> None:
        stand_in, request = self._serving[call]
        if call.wants == "expired_token":
            self._tokens.expire(request)
        if self._tokens.has_expired(request):
            response = stand_in.error(401, "the access token has expired")
            response.headers["WWW-Authenticate"] = 'Bearer error="invalid_token"'
            done(Answer(response, HttpReply(call.event.seq, response.status)))
            return
        answer = stand_in.answer(call)
        self._tokens.hand_out(request, answer.response)
        done(answer)

    def is_polled_for_work(self) -> bool:
        return self._is_polled

    def find_redelivery(self) -> float | None:
        taken = [message for queue in self._queues() for message in queue.messages if message.receives]
        return max((max(0.0, message.visible_at - self.context.clock.now()) for message in taken), default=None)

    def has_failed_job(self) -> bool:
        return any(queue.dead_letters for queue in self._queues())

    def keep_as_seed(self) -> dict[str, ServiceState]:
        return {name: ServiceState(queues=state.queues) for name, state in self._state.items()}

    def _queues(self) -> list[Queue]:
        return [queue for state in self._state.values() for queue in state.queues.values()]

    def end_worker(self) -> None:
        self._is_polled = False
        self._tokens = Tokens()  # a restart comes later, and may rightly trust the lifetime of a token that it stored
        for name, service in services_of(self.context.contract).items():
            for profile in possible_profiles(service) if self._state[name].saved else ():
                self._with_profile(name, profile).end_worker()

    def _with_profile(self, name: str, profile: Profile) -> ServiceStandIn:
        if (name, profile.name) not in self._with_profiles:
            kind = _ENGINES[profile.engine]
            service, store = services_of(self.context.contract)[name], self._stand_ins[name].store
            self._with_profiles[name, profile.name] = kind(service, store, self._state[name], profile)
        return self._with_profiles[name, profile.name]

    def end_run(self) -> None:
        for stand_in in self._stand_ins.values():
            if isinstance(stand_in, UpstreamStandIn):
                with self.serving("runner"):
                    stand_in.observer.catch_up()

    def _make_stand_in(self, number: int, name: str, service: Service, state: ServiceState) -> ServiceStandIn:
        context = self.context
        store = EffectStore(name, context, state.records)
        if service.upstream is None:
            return ServiceStandIn(service, store, state)
        folder = Path(context.workspace.our_path(context.workspace.temporary), f"upstream-{number}")
        url = context.cleanup.enter_context(fresh_upstream(context, service.upstream, folder))
        words = service.upstream.list_effects
        lister = partial(run_command, context.helpers.resolve(words).command, folder, url) if words else None
        return UpstreamStandIn(service, store, state, url, CommitObserver(store, ObserverState(), lister))


def name_for_variable(variable: str) -> str:
    return re.sub(r"(_api|_base|_url|_uri|_endpoint)+$", "", variable.lower())
