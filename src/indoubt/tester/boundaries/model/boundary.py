"""The model's HTTP face."""

from dataclasses import dataclass, field, replace
from typing import Protocol, cast

from indoubt.history.events import ModelReply, ModelRequest
from indoubt.tester.boundaries.base import NEEDS_RECALL, Accepted, Boundary, Done, Needs, RunContext
from indoubt.tester.boundaries.http.caller import HttpCaller, serve_http
from indoubt.tester.boundaries.model import chat, messages, responses
from indoubt.tester.boundaries.model.conversation import Conversation, Dialect, Move
from indoubt.tester.boundaries.model.script import Script, ScriptState
from indoubt.tester.boundaries.model.table import Model, read_model
from indoubt.tester.contract.model import Contract
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.errors import UnservedError
from indoubt.tester.faults import CallType
from indoubt.tester.net.endpoints import Endpoint, web_addresses
from indoubt.tester.net.http_server import Connection, Request, Response
from indoubt.tester.net.pipes import Pipe

MODEL = "model"

_DIALECTS = cast(list[Dialect], [chat, responses, messages])
_VARIABLES = {
    **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), "http://127.0.0.1:{port}/v1"),
    **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), "http://127.0.0.1:{port}"),
}
# Model SDKs treat 429 and 503 alike, so one will do.
_MODEL_REQUEST = CallType(
    "model.request", frozenset({"silence", "disconnect", "error", "half_answer"}), {"before": (503,)}, can_commit=False
)


class Author(Protocol):
    """Makes up the model's moves while there is no script."""

    def answer(self, dialect: Dialect, request: Request, conversation: Conversation) -> tuple[Move, Response]: ...


@dataclass
class ModelState:
    script: ScriptState = field(default_factory=ScriptState)
    # Each reply's conversation, for clients that let the server keep it.
    past: dict[str, Conversation] = field(default_factory=dict, metadata=NEEDS_RECALL)


def dialect_of(path: str) -> Dialect | None:
    return next((dialect for dialect in _DIALECTS if path.endswith(dialect.PATH)), None)


class ModelBoundary(Boundary):
    """It listens even without a script, so that a call to a model can be told what to add."""

    TABLE = MODEL
    TABLE_TYPE = Model
    CALL_TYPES = (_MODEL_REQUEST,)

    @classmethod
    def read_table(cls, table: object) -> Model:
        return read_model(table)

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        endpoints = [Endpoint("model variables", variables=_VARIABLES)]
        if MODEL in contract.tables and (host := contract.tables[MODEL].host):
            endpoints.append(Endpoint(MODEL, web_addresses(host), has_tls=True, is_chosen=True))
        return Needs(endpoints=endpoints)

    @classmethod
    def new_state(cls) -> ModelState:
        return ModelState()

    def __init__(self, context: RunContext, state: ModelState) -> None:
        super().__init__(context, state)
        model = context.contract.tables.get(MODEL)
        self._script = None if model is None else Script(model, state.script, context)
        self._author: Author | None = context.substitutes.get(MODEL)
        self._past = state.past

    def accept(self, endpoint: str, accepted: Accepted) -> Pipe:
        def on_request(connection: Connection, request: Request) -> None:
            self.submit(MODEL, HttpCaller(connection), lambda: self._open(request))

        return serve_http(self.context, MODEL, accepted, on_request)

    def perform(self, call: Call, done: Done) -> None:
        request, conversation = call.request
        move, response = self._move(_need_dialect(request), request, conversation)
        if conversation.is_kept:
            self._past[move.id] = replace(conversation, items=[*conversation.items, *move.items])
        reply = ModelReply(call.event.seq, "say", [] if move.is_final else [use.name for use in move.calls])
        if move.gives_up:
            reply.action = "give_up"
        elif reply.tools:
            reply.action = "call"
        done(Answer(response, reply))

    def _open(self, request: Request) -> Call:
        dialect = _need_dialect(request)
        try:
            conversation = dialect.read(request.body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UnservedError(f"the model stand-in could not read a request: {type(error).__name__}") from None
        if past := self._past.get(conversation.previous or ""):
            conversation.items[:0] = past.items
            conversation.tools = conversation.tools or past.tools
        self.context.observations.tool_schemas |= conversation.tools
        event = ModelRequest(self.context.site_of(request.client_port), conversation.streams)
        return Call(_MODEL_REQUEST, event, MODEL, (request, conversation))

    def _move(self, dialect: Dialect, request: Request, conversation: Conversation) -> tuple[Move, Response]:
        if self._author is not None:
            return self._author.answer(dialect, request, conversation)
        if self._script is None:
            steps = "".join(f'{{ tool = "{tool}", args = {{}} }}, ' for tool in list(conversation.tools)[:1])
            raise UnservedError(
                "the agent called a model, and the contract has no script for it. `indoubt init` drafts one; or add:\n"
                f'  [model]\n  script = [{steps}{{ say = "Done." }}]'
            )
        move = self._script.next_move(conversation)
        return move, dialect.write(conversation, move)


def _need_dialect(request: Request) -> Dialect:
    if (dialect := dialect_of(request.path)) is None:
        raise UnservedError(
            f"the model stand-in speaks Chat Completions, Responses and Messages, and got {request.path}. "
            "To serve that, point the client at a service, and give the route an answer in its `replies`"
        )
    return dialect
