"""The model's HTTP face."""

import msgspec

from indoubt.contract.model import Model
from indoubt.history.events import ModelReply, ModelRequest
from indoubt.world.call import Answer, Call, Lessons, UnservedError
from indoubt.world.http import Request
from indoubt.world.journal import Journal
from indoubt.world.model import chat
from indoubt.world.model.script import Script


class ModelStandIn:
    def __init__(self, model: Model | None, seed: str, lessons: Lessons, journal: Journal) -> None:
        self.script = None if model is None else Script(model, seed, lessons)
        self._journal = journal

    def open(self, request: Request, site: str | None) -> Call:
        if not request.path.endswith(chat.PATH):
            raise UnservedError(f"the model stand-in speaks only Chat Completions, and got {request.path}")
        try:
            conversation = chat.read(request.body)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UnservedError(f"the model stand-in could not read a request: {error}") from None
        if (script := self.script) is None:
            steps = "".join(f'{{ tool = "{tool}", args = {{}} }}, ' for tool in conversation.tools[:1])
            raise UnservedError(
                "the agent called a model, and the contract has no script for it. Add:\n"
                f'  [model]\n  script = [{steps}{{ say = "Done." }}]'
            )
        event = self._journal.record(ModelRequest(site))

        def perform() -> Answer:
            move = script.next_move(conversation)
            tools = [call.name for call in move.calls]
            reply = ModelReply(event.seq, "give_up" if move.gives_up else "call" if tools else "say", tools)
            return Answer(chat.write(conversation, move), reply)

        return Call(event, perform)
