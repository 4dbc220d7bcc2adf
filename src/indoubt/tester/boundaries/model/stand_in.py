"""The model's HTTP face."""

from dataclasses import replace
from typing import cast

from indoubt.history.events import ModelReply, ModelRequest
from indoubt.tester.boundaries.model import chat, messages, responses
from indoubt.tester.boundaries.model.conversation import Conversation, Dialect, Move, Schema
from indoubt.tester.boundaries.model.drafts import Draft
from indoubt.tester.boundaries.model.script import Script
from indoubt.tester.contract.model import Model
from indoubt.tester.engine.calls import Answer, Call, Lessons, UnservedError
from indoubt.tester.engine.journal import Journal
from indoubt.tester.net.http_server import Request, Response

_DIALECTS = cast(list[Dialect], [chat, responses, messages])


def dialect_of(request: Request) -> Dialect | None:
    return next((dialect for dialect in _DIALECTS if request.path.endswith(dialect.PATH)), None)


class ModelStandIn:
    def __init__(self, model: Model | None, seed: str, lessons: Lessons, journal: Journal, draft: Draft | None) -> None:
        self.script = None if model is None else Script(model, seed, lessons)
        self.tool_schemas: dict[str, Schema] = {}
        self._draft = draft
        self._journal = journal
        self._past: dict[str, Conversation] = {}  # each reply's conversation, for clients that let the server keep it

    def open(self, request: Request, site: str | None) -> Call:
        if (dialect := dialect_of(request)) is None:
            raise UnservedError(
                f"the model stand-in speaks Chat Completions, Responses and Messages, and got {request.path}. "
                "To serve that, point the client at a service, and give the route an answer in its `replies`"
            )
        try:
            conversation = dialect.read(request.body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UnservedError(f"the model stand-in could not read a request: {type(error).__name__}") from None
        if past := self._past.get(conversation.previous or ""):
            conversation.items[:0] = past.items
            conversation.tools = conversation.tools or past.tools
        self.tool_schemas |= conversation.tools
        event = self._journal.record(ModelRequest(site, conversation.streams))

        def answer() -> Answer:
            move, response = self._move(dialect, request, conversation)
            if conversation.is_kept:
                self._past[move.id] = replace(conversation, items=[*conversation.items, *move.items])
            tools = [] if move.is_final else [call.name for call in move.calls]
            return Answer(
                response, ModelReply(event.seq, "give_up" if move.gives_up else "call" if tools else "say", tools)
            )

        return Call.at_once(event, answer)

    def residue(self, can_recall: bool) -> object:
        return self.script and self.script.residue(), self._past if can_recall else None

    def _move(self, dialect: Dialect, request: Request, conversation: Conversation) -> tuple[Move, Response]:
        if self._draft is not None:
            return self._draft.answer(dialect, request, conversation)
        if self.script is None:
            steps = "".join(f'{{ tool = "{tool}", args = {{}} }}, ' for tool in list(conversation.tools)[:1])
            raise UnservedError(
                "the agent called a model, and the contract has no script for it. `indoubt init` drafts one; or add:\n"
                f'  [model]\n  script = [{steps}{{ say = "Done." }}]'
            )
        move = self.script.next_move(conversation)
        return move, dialect.write(conversation, move)
