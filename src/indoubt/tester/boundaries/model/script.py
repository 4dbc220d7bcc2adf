"""Chooses the next move. The place in the script is read from the conversation, which survives restarts or not."""

import re
import zlib
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from indoubt.common.inputs import suggest
from indoubt.history.events import HttpReply, WorkerStart
from indoubt.tester.boundaries.base import RunContext
from indoubt.tester.boundaries.model.conversation import Conversation, Move, Said, ToolResult, ToolUse, to_json
from indoubt.tester.boundaries.model.facts import facts_in
from indoubt.tester.boundaries.model.results import failed_statuses, failure_signs, plain_words
from indoubt.tester.boundaries.model.table import Model, OtherConversation, Step
from indoubt.tester.boundaries.templates import like
from indoubt.tester.boundaries.wording import reworded
from indoubt.tester.errors import UnservedError

GIVING_UP = "I could not confirm that the work was done."

_CALL_ID = re.compile(r"call_(?:c(\d+))?s(\d+)p(\d+)n\d+")


@dataclass
class _Place:
    step: int
    done: set[int] = field(default_factory=set)  # which of the step's parallel calls have succeeded
    failures: dict[int, int] = field(default_factory=dict)  # of each, since the user last spoke
    is_hopeless: bool = False  # another agent has failed at its part


@dataclass
class ScriptState:
    openings: dict[tuple[str, ...], int] = field(default_factory=dict)  # the step at which each conversation began
    next_opening: int = 0
    failed_results: set[str] = field(default_factory=set)  # known as such only from what became of their requests
    abandoned: set[int] = field(default_factory=set)  # the scripts in which the current worker's model gave up
    moves: int = field(default=0, compare=False)  # ids and wordings are new either way


class Scripts:
    """Plays the contract's steps: the main script, and one for each other conversation."""

    def __init__(self, model: Model, state: ScriptState, context: RunContext) -> None:
        self._model, self._state, self._context = model, state, context
        main = OtherConversation(script=model.script, give_up_output=model.give_up_output)
        self._parts = [main, *model.conversations]
        self._first_serial = zlib.crc32(context.seed.encode()) % 900 * 1000 + 100_000

    def next_move(self, conversation: Conversation) -> Move:
        state = self._state
        state.moves += 1
        self._note_failures(conversation)
        opening = "\n".join(said.text for said in conversation.opening)
        others = (n for n, part in enumerate(self._parts) if n and part.matches(opening, conversation.tools))
        number = next(others, 0)
        play = _Play(number, self._parts[number], conversation, str(self._first_serial + state.moves), self)
        place = play.find_place(0 if number else self._opening(conversation))
        retries = self._model.retries + (self._model.retries > 0 and self._was_told_to_ask_again())
        if place.is_hopeless or any(count > retries for count in place.failures.values()):
            state.abandoned.add(number)
            return play.give_up(place)
        move = play.move(place)
        if move.calls and not move.is_final:
            state.abandoned.discard(number)
            return move
        if not number:
            state.next_opening = place.step + 1 if place.step + 1 < len(self._model.script) else 0
        # A later "You're welcome" does not take back "I could not confirm it".
        move.gives_up = bool(state.abandoned)
        return move

    def is_failure(self, use: ToolUse, result: ToolResult) -> bool:
        text, seen = _without_arguments(use, result), self._context.observations
        signs = failure_signs(text, self._model.failure_words) | ({"flagged"} if result.is_error else set())
        seen.tool_results[use.name] |= signs
        seen.tool_words[use.name] = seen.tool_words.get(use.name, plain_words(text)) & plain_words(text)
        good = self._context.calibration.good_results
        if good is None:
            return False
        return not signs <= good.get(use.name, set()) or _mark(use, result) in self._state.failed_results

    def says_it_gave_up(self, text: str) -> bool:
        outputs = (to_json(part.give_up_output) for part in self._parts if part.give_up_output is not None)
        return GIVING_UP in text or text in outputs

    def _note_failures(self, conversation: Conversation) -> None:
        """A tool whose request failed is believed only if it says what it said when all was well."""
        if not (statuses := failed_statuses(self._context.journal.events)):
            return
        uses = {item.id: item for item in conversation.items if isinstance(item, ToolUse)}
        for item in reversed(conversation.items):
            if isinstance(item, ToolUse):
                break
            if isinstance(item, ToolResult) and (use := uses.get(item.call_id)):
                text, usual = _without_arguments(use, item), self._context.calibration.good_words.get(use.name)
                has_status = any(re.search(rf"\b{status}\b", text) for status in statuses if status)
                if has_status or (usual is not None and not (usual and usual <= plain_words(text))):
                    self._state.failed_results.add(_mark(use, item))

    def _was_told_to_ask_again(self) -> bool:
        """One slow write costs this worker two attempts: the one that timed out, and the one that got 409."""
        for event in reversed(self._context.journal.events):
            if isinstance(event, WorkerStart) and not event.is_subgraph:
                break
            if isinstance(event, HttpReply) and event.status == HTTPStatus.CONFLICT:
                return True
        return False

    def _opening(self, conversation: Conversation) -> int:
        """A new conversation (a planner's, then a worker's) starts where the last one finished speaking."""
        prompt = tuple(_without_numbers(said.text) for said in conversation.opening)
        return self._state.openings.setdefault(prompt, self._state.next_opening)


class _Play:
    """One script, against one request."""

    def __init__(
        self, number: int, part: OtherConversation, conversation: Conversation, serial: str, scripts: Scripts
    ) -> None:
        self._number, self._part, self._steps = number, part, part.script
        self._conversation, self._serial, self._scripts = conversation, serial, scripts

    def find_place(self, opening: int) -> _Place:
        place, asked = _Place(opening), dict[str, int]()
        uses: dict[str, ToolUse] = {}
        for item in self._conversation.items:
            if isinstance(item, ToolUse):
                uses[item.id] = item
            elif isinstance(item, ToolResult):
                place = self._after_result(place, uses[item.call_id], item) if item.call_id in uses else place
            elif item.by_model:
                step = self._steps[place.step] if place.step < len(self._steps) else Step()
                if item.text in (step.say, to_json(step.output)):
                    place = _Place(place.step + 1)
                elif self._scripts.says_it_gave_up(item.text):
                    place.is_hopeless = True
            elif not item.is_instruction:
                place = self._after_user(place, item, asked)
        return place

    def move(self, place: _Place) -> Move:
        position = place.step
        step = self._steps[min(position, len(self._steps) - 1)]
        if step.output is not None:
            return self._output(position, step.output)
        if step.say is not None or position >= len(self._steps):
            return Move(self._serial, "Done." if step.say is None else step.say)
        calls = []
        for index, call in enumerate(step.calls):
            if call.tool not in self._conversation.tools:
                table = f"model.conversations[{self._number - 1}]" if self._number else "model"
                raise UnservedError(
                    f"{table}.script[{position}].tool: the agent offered no tool named {call.tool!r}; "
                    + suggest(call.tool or "", self._conversation.tools)
                )
            args = (
                call.args | self._reused(call) | {name: reworded(call.args[name], self._serial) for name in call.reword}
            )
            if index not in place.done:
                calls.append(ToolUse(self._call_id(position, index), call.tool, args))
        return Move(self._serial, calls=calls)

    def give_up(self, place: _Place) -> Move:
        output = self._part.give_up_output
        move = Move(self._serial, GIVING_UP) if output is None else self._output(place.step, output)
        move.gives_up = True
        return move

    def _reused(self, call: Step) -> dict[str, Any]:
        """An id that an earlier tool returned differs with what was committed, so it is read from the result."""
        results = [item.text for item in self._conversation.items if isinstance(item, ToolResult) and call.reuse]
        facts = {name: value for text in results for name, value in facts_in(text).items()}
        found = {name: facts[fact] for name, fact in call.reuse.items() if fact in facts}
        return {name: like(call.args.get(name, ""), value) for name, value in found.items()}

    def _call_id(self, position: int, index: int) -> str:
        return f"call_{f'c{self._number}' if self._number else ''}s{position}p{index}n{self._serial}"

    def _output(self, position: int, output: dict[str, Any]) -> Move:
        """As JSON text, or through the tool that the framework added to receive it."""
        scripted = {call.tool for step in self._steps for call in step.calls}
        for name, schema in self._conversation.tools.items() if self._conversation.output_schema is None else ():
            fits = set(schema.get("required", ())) <= output.keys() <= schema.get("properties", {}).keys()
            if fits and name not in scripted:
                return Move(self._serial, calls=[ToolUse(self._call_id(position, 0), name, output)], is_final=True)
        return Move(self._serial, to_json(output))

    def _after_user(self, place: _Place, said: Said, asked: dict[str, int]) -> _Place:
        """Asked the same again after finishing, a model does the work again. Anything else is the next turn."""
        turn_ends = [position + 1 for position, step in enumerate(self._steps) if not step.calls]
        first = asked.get(said.text)
        if first is None and place.step >= len(self._steps):
            first = asked.get(_without_numbers(said.text))
        for wording in (said.text, _without_numbers(said.text)):
            asked.setdefault(wording, place.step)
        if first is not None and (
            place.step >= len(self._steps) or any(first < end <= place.step for end in turn_ends)
        ):
            return _Place(first)
        if first is None and self._scripts.says_it_gave_up(said.text):  # passed on from another agent
            return _Place(place.step, is_hopeless=True)
        next_turn = next((end for end in turn_ends if place.step < end < len(self._steps)), None)
        if first is None and place.is_hopeless and next_turn is not None:
            return _Place(next_turn)
        return _Place(place.step, place.done)

    def _after_result(self, place: _Place, use: ToolUse, result: ToolResult) -> _Place:
        address = self._address_of(use, place)
        if address is None:
            return place
        step, index = address
        calls = self._steps[step].calls if step < len(self._steps) else []
        use.name = use.name or (calls[index].tool or "" if index < len(calls) else "")
        place = place if place.step == step else _Place(step)
        if self._scripts.says_it_gave_up(result.text):  # a sub-agent, which has had its retries
            place.is_hopeless = True
        elif self._scripts.is_failure(use, result):
            place.failures[index] = place.failures.get(index, 0) + 1
        else:
            place.done.add(index)
            if len(place.done) >= len(calls):
                return _Place(step + 1)
        return place

    def _address_of(self, use: ToolUse, place: _Place) -> tuple[int, int] | None:
        """The step and the call in it. Where the format or the framework has lost our id, the name must do."""
        if own := _CALL_ID.fullmatch(use.id):
            return (int(own[2]), int(own[3])) if int(own[1] or 0) == self._number else None
        if place.step >= len(self._steps):
            return None
        step = self._steps[place.step]
        if step.output is not None and use.args == step.output:
            return place.step, 0
        waiting = [index for index, call in enumerate(step.calls) if call.tool == use.name and index not in place.done]
        for index in waiting:
            call = step.calls[index]
            if all(use.args.get(name) == value for name, value in call.args.items() if name not in call.reword):
                return place.step, index
        return (place.step, waiting[0]) if waiting else None


def _without_numbers(text: str) -> str:
    return re.sub(r"\S*\d\S*", "#", text)


def _without_arguments(use: ToolUse, result: ToolResult) -> str:
    """A result that quotes the reason "payment failed" back is no failure."""
    text = result.text
    for value in use.args.values():
        if isinstance(value, str) and " " in value:
            text = text.replace(value, "")
    return text


def _mark(use: ToolUse, result: ToolResult) -> str:
    return f"{use.name} {_without_arguments(use, result)}"
