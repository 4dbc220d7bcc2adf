"""The model's HTTP face."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from indoubt.history.events import ModelReply, ModelRequest
from indoubt.tester.boundaries.base import NEEDS_RECALL, Boundary, Done, HttpHandler, Needs, RunContext
from indoubt.tester.boundaries.http.caller import HttpCaller
from indoubt.tester.boundaries.model import dialects
from indoubt.tester.boundaries.model.conversation import Conversation, Dialect, Move, Said, ToolResult, ToolUse
from indoubt.tester.boundaries.model.plain_answers import answer_plainly
from indoubt.tester.boundaries.model.script import Scripts, ScriptState
from indoubt.tester.boundaries.model.table import Model, read_model
from indoubt.tester.contract.model import Contract
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.errors import UnservedError
from indoubt.tester.faults import CallType
from indoubt.tester.net.endpoints import Endpoint, web_addresses
from indoubt.tester.net.http_server import Client, Request, Response

MODEL = "model"

_VARIABLES = {
    **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), "http://127.0.0.1:{port}/v1"),
    **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), "http://127.0.0.1:{port}"),
    # Google's clients then find credentials, and never look for the cloud's own metadata server.
    **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), "127.0.0.1:{port}"),
}
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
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


class ModelBoundary(Boundary):
    """It listens even without a script, so that a call to a model can be told what to add."""

    TABLE = MODEL
    TABLE_TYPE = Model
    CALL_TYPES = (_MODEL_REQUEST,)

    @classmethod
    def read_table(cls, table: object, folder: Path) -> Model:
        return read_model(table)

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        endpoints = [Endpoint("model variables", variables=_VARIABLES)]
        if (model := contract.tables.get(MODEL)) is not None:
            addresses = tuple(address for host in model.hosts for address in web_addresses(host))
            variables = dict.fromkeys(model.env, "http://127.0.0.1:{port}")
            endpoints.append(Endpoint("model hosts", dialects.USUAL_ADDRESSES, has_tls=True, is_usual=True))
            endpoints.append(Endpoint(MODEL, addresses, variables, has_tls=True, is_chosen=True))
        return Needs(endpoints=endpoints)

    @classmethod
    def new_state(cls) -> ModelState:
        return ModelState()

    def __init__(self, context: RunContext, state: ModelState) -> None:
        super().__init__(context, state)
        model = context.contract.tables.get(MODEL)
        self._script = None if model is None else Scripts(model, state.script, context)
        self._author: Author | None = context.substitutes.get(MODEL)
        self._state = state

    def http_handler(self, endpoint: str) -> HttpHandler:
        def on_request(connection: Client, request: Request) -> None:
            self.context.observations.has_asked_model |= "metadata-flavor" not in request.headers
            if (dialect := dialects.dialect_of(request.path)) is not None:
                self.submit(MODEL, HttpCaller(connection, dialect.error), lambda: self._open(dialect, request))
                return
            with self.serving(MODEL, HttpCaller(connection)):
                connection.respond(_answer_plainly(request))

        return HttpHandler(MODEL, on_request)

    def perform(self, call: Call, done: Done) -> None:
        dialect, request, conversation = call.request
        if refusal := dialect.find_refusal(conversation):
            done(Answer(dialect.error(400, refusal), ModelReply(call.event.seq, "refuse")))
            return
        move, response = self._move(dialect, request, conversation)
        if conversation.is_kept:
            self._state.past[move.id] = replace(conversation, items=[*conversation.items, *move.items])
        reply = ModelReply(call.event.seq, "say", [] if move.is_final else [use.name for use in move.calls])
        if move.gives_up:
            reply.action = "give_up"
        elif reply.tools:
            reply.action = "call"
        done(Answer(response, reply))

    def end_worker(self) -> None:
        self._state.script.abandoned.clear()

    def _open(self, dialect: Dialect, request: Request) -> Call:
        try:
            conversation = dialect.read(request)
        except _UNREADABLE as error:
            raise _unreadable(error) from None
        if past := self._state.past.get(conversation.previous or ""):
            has_own = any(isinstance(item, Said) and item.is_instruction for item in conversation.items)
            kept = (item for item in past.items if not (has_own and isinstance(item, Said) and item.is_instruction))
            conversation.items[:0] = kept
            conversation.tools = conversation.tools or past.tools
        seen = self.context.observations
        seen.tool_schemas |= conversation.tools
        names = {item.id: item.name for item in conversation.items if isinstance(item, ToolUse)}
        for item in conversation.items:
            if isinstance(item, ToolResult) and item.call_id in names:
                seen.last_results[names[item.call_id]] = item.text, item.is_error
        event = ModelRequest(request.site, conversation.streams)
        return Call(_MODEL_REQUEST, event, MODEL, (dialect, request, conversation))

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


def _answer_plainly(request: Request) -> Response:
    try:
        response = answer_plainly(request)
    except _UNREADABLE as error:
        raise _unreadable(error) from None
    if response is None:
        raise UnservedError(
            f"the model stand-in speaks {dialects.NAMES}, and got {request.path}. "
            "To serve that, point the client at a service, and give the route an answer in its `replies`"
        )
    return response


def _unreadable(error: Exception) -> UnservedError:
    return UnservedError(f"the model stand-in could not read a request: {type(error).__name__}")
