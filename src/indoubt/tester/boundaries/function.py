"""Python functions as effects or tools. The probe announces each call, and does as it is told."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from indoubt.common.inputs import InputError
from indoubt.history.events import AnyEvent, ToolCall, ToolReply
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.base import Accepted, Boundary, Done, Needs, RunContext
from indoubt.tester.boundaries.effect_store import EffectStore, Write
from indoubt.tester.boundaries.payload import Payload, digest
from indoubt.tester.boundaries.probe_caller import ProbeCaller
from indoubt.tester.boundaries.records import Records
from indoubt.tester.boundaries.templates import fill
from indoubt.tester.contract.model import Contract, Effect, Workflow, seconds
from indoubt.tester.contract.values import DOTTED_PATH
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.faults import CallType, Sees
from indoubt.tester.net.endpoints import Endpoint
from indoubt.tester.probe.protocol import FunctionCalled, FunctionEnded, Proceed, Raise, Return

SERVICE = "python"  # that every function belongs to

_REAL = CallType(
    "tool.call",
    frozenset({"silence", "error", "denial", "garbage"}),
    {"after": (None,), "before": (None,)},
    via="function",
)
_STUBBED = replace(_REAL, can_land_late=True)


@dataclass
class _Request:
    arguments: Payload
    write: Write | None = None


class FunctionBoundary(Boundary):
    """A stubbed function's body never runs. Any other's runs in the worker, when the call is performed."""

    TABLE = SERVICE
    EFFECT_KEY = "function"
    CALL_TYPES = (_REAL, _STUBBED)

    @classmethod
    def read_effect(cls, effect: Effect, place: str) -> Effect:
        for key in ("function", "lookup"):
            if (path := getattr(effect, key)) is not None and not DOTTED_PATH.fullmatch(path):
                raise InputError(f'{place}.{key}: expected a module and a name, like "mail.send_receipt"')
        return effect

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        effects = {name: effect for name, effect in contract.effects.items() if effect.function}
        tools = (contract.workflow or Workflow()).tools
        paths = [path for effect in effects.values() for path in (effect.function, effect.lookup) if path]
        places = {effect.route: f"effects.{name}.function" for name, effect in effects.items()}
        if isinstance(tools, list):
            paths += tools
            places |= dict.fromkeys(tools, "workflow.tools")
        required = {
            path: f"{place}: the agent never loaded {path}. Give the module's full name"
            for path, place in places.items()
        }
        if tools is True:
            required["tools"] = (
                "workflow.tools: the agent made no LangChain or PydanticAI tool. "
                'Name its tools by their dotted paths, as in tools = ["agent.search"], or remove the key'
            )
        # A portable schedule needs no contract keys.
        has_other_tools = bool(paths) or "mcp" in contract.owners.values()
        hooks = ["tools"] if tools is True or ("tool.call" in struck_events and not has_other_tools) else []
        return Needs(
            endpoints=[Endpoint("function", is_for_probe=True)] if paths or hooks else [],
            functions=paths,
            framework_hooks=hooks,
            required_hooks=required,
            is_self_contained=all(effect.stub for effect in effects.values()),
        )

    @classmethod
    def new_state(cls) -> Records:
        return Records()

    def __init__(self, context: RunContext, state: Records) -> None:
        super().__init__(context, state)
        self._store = EffectStore(SERVICE, context, state)
        self._callers: dict[Call, _FunctionCaller] = {}  # of the calls whose body has yet to run

    def accept(self, endpoint: str, accepted: Accepted) -> None:
        def on_call(called: FunctionCalled) -> None:
            self.submit(SERVICE, caller, lambda: self._open(called, caller))

        caller: _FunctionCaller = _FunctionCaller(self.context.reactor, accepted[0], on_call)

    def perform(self, call: Call, done: Done) -> None:
        request: _Request = call.request
        event = call.event
        assert isinstance(event, ToolCall)
        if call.type is _REAL:
            self._callers.pop(call).ask(Proceed(), lambda ended: done(self._judge(event, request.write, ended)))
        elif request.write is None:
            done(self._list(event, request.arguments))
        else:
            done(self._stub(request.write))

    def _open(self, called: FunctionCalled, caller: _FunctionCaller) -> Call:
        store, request = self._store, _Request(called.arguments)
        site = called.site and self.context.workspace.describe(called.site)
        event = ToolCall(SERVICE, called.function, "read", site=site)
        call = Call(_REAL, event, SERVICE, request)
        if listed := store.listed_by(event.route):
            store.describe_lookup(event, listed, called.arguments)
            call.type = _STUBBED if store.effects[listed[0]].stub else _REAL
        elif store.effect_for(event.route) is None:  # one of the workflow's tools, which runs as it is
            event.role, event.route, event.digest = "relay", event.route.rpartition(".")[2], digest(called.arguments)
        else:
            request.write = store.describe_write(event, called.arguments)
            caller.raises = request.write.effect.raises
            if request.write.effect.stub:
                call.type, call.settle = _STUBBED, seconds(request.write.effect.settle)
        if call.type is _REAL:
            self._callers[call] = caller
        return call

    def _list(self, event: ToolCall, arguments: Payload) -> Answer:
        # Its other arguments, such as a connection, filter nothing.
        known = {name for record in self._store.records.by_id.values() for name in record.payload}
        body, shows = self._store.look_up(event, {name: arguments[name] for name in arguments.keys() & known})
        return Answer(Return(body), ToolReply(event.seq, 200, shows))

    def _stub(self, write: Write) -> Answer:
        record = self._store.earlier(write) or self._store.commit(write)
        value = fill(write.effect.reply, record.shown()) if write.effect.reply is not None else record.id
        shows = [record.id] if record.identity == write.event.identity else []
        return Answer(Return(value), ToolReply(write.event.seq, 200 if shows else 422, shows))

    def _judge(self, event: ToolCall, write: Write | None, ended: FunctionEnded | None) -> Answer | None:
        if ended is None:
            if write is not None:
                self.context.report_unserved(SERVICE, f"the worker died inside {event.route}, which is not stubbed")
            return None
        shows = []
        if ended.has_returned and write is not None:
            shows = [(self._store.earlier(write) or self._store.commit(write)).id]
        elif ended.has_returned and ended.is_true and event.role == "lookup":
            shows = self._store.look_up(event, dict(event.identity))[1]
        return Answer(Proceed(), ToolReply(event.seq, 200 if ended.has_returned else 500, shows))


class _FunctionCaller(ProbeCaller):
    raises: str | None = None  # as the contract says

    def render(self, call: Call, sees: Sees, fault: Fault) -> AnyEvent:
        if sees == "garbage":
            # That the function returned at all shows what it would have shown anyway.
            self.deliver(Return("\x00 <invalid output"))
            return ToolReply(call.event.seq, 502, call.shows)
        if sees == "denial":
            self.deliver(Raise("builtins.PermissionError"))
        else:
            self.deliver(Raise(self.raises or "builtins.ConnectionError", prefers_librarys=self.raises is None))
        # Any other exception does not tell whether the work was done.
        return ToolReply(call.event.seq, 403 if sees == "denial" else 500)

    def withhold(self, on_hangup: Callable[[], Any]) -> None:
        # The function's own timeout is in the body that is not running, so it is over at once.
        on_hangup()
        super().withhold(on_hangup)
