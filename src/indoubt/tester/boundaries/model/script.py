"""Chooses the next move. The place in the script is read from the conversation, which survives restarts or not."""

import re
import zlib
from dataclasses import dataclass, field
from typing import Any

from indoubt.common.inputs import suggest
from indoubt.tester.boundaries.base import RunContext
from indoubt.tester.boundaries.model.conversation import Conversation, Move, Said, ToolResult, ToolUse, to_json
from indoubt.tester.boundaries.model.results import failure_signs
from indoubt.tester.boundaries.model.table import Model, Step
from indoubt.tester.errors import UnservedError

GIVING_UP = "I could not confirm that the work was done."

_CALL_ID = re.compile(r"call_s(\d+)p(\d+)n\d+")


@dataclass
class _Place:
    step: int
    done: set[int] = field(default_factory=set)  # which of the step's parallel calls have succeeded
    failures: dict[int, int] = field(default_factory=dict)  # of each, since the user last spoke


@dataclass
class ScriptState:
    openings: dict[tuple[str, ...], int] = field(default_factory=dict)  # the step at which each conversation began
    next_opening: int = 0
    moves: int = field(default=0, compare=False)  # ids and wordings are new either way


class Script:
    """Plays the contract's steps."""

    def __init__(self, model: Model, state: ScriptState, context: RunContext) -> None:
        self._model, self._steps, self._state = model, model.script, state
        self._results_seen = context.observations.tool_results
        self._good_results = context.calibration.good_results
        self._first_serial = zlib.crc32(context.seed.encode()) % 900 * 1000 + 100_000

    @property
    def _serial(self) -> int:
        return self._first_serial + self._state.moves

    def next_move(self, conversation: Conversation) -> Move:
        self._state.moves += 1
        place = self._find_place(conversation)
        position, serial = place.step, str(self._serial)
        if any(count > self._model.retries for count in place.failures.values()):
            output = self._model.give_up_output
            move = Move(serial, GIVING_UP) if output is None else self._output(conversation, position, output)
            move.gives_up = True
            return move
        step = self._steps[position] if position < len(self._steps) else Step(say="Done.")
        if not step.calls:
            self._state.next_opening = (position + 1) % len(self._steps) if position < len(self._steps) else 0
            return Move(serial, step.say) if step.output is None else self._output(conversation, position, step.output)
        calls = []
        for index, call in enumerate(step.calls):
            if call.tool not in conversation.tools:
                raise UnservedError(
                    f"model.script[{position}].tool: the agent offered no tool named {call.tool!r}; "
                    + suggest(call.tool or "", conversation.tools)
                )
            args = call.args | {name: f"{call.args[name]} (wording {serial})" for name in call.reword}
            if index not in place.done:
                calls.append(ToolUse(f"call_s{position}p{index}n{serial}", call.tool, args))
        return Move(serial, calls=calls)

    def _output(self, conversation: Conversation, position: int, output: dict[str, Any]) -> Move:
        """As JSON text, or through the tool that the framework added to receive it."""
        scripted = {call.tool for step in self._steps for call in step.calls}
        for name, schema in conversation.tools.items() if conversation.output_schema is None else ():
            fits = set(schema.get("required", ())) <= output.keys() <= schema.get("properties", {}).keys()
            if fits and name not in scripted:
                call = ToolUse(f"call_s{position}p0n{self._serial}", name, output)
                return Move(str(self._serial), calls=[call], is_final=True)
        return Move(str(self._serial), to_json(output))

    def _find_place(self, conversation: Conversation) -> _Place:
        place = _Place(opening := self._opening(conversation))
        uses: dict[str, ToolUse] = {}
        for item in conversation.items:
            if isinstance(item, ToolUse):
                uses[item.id] = item
            elif isinstance(item, ToolResult):
                if (own := _CALL_ID.fullmatch(item.call_id)) and item.call_id in uses:
                    place = self._after_result(place, int(own[1]), int(own[2]), uses[item.call_id], item)
            elif item.by_model:
                step = self._steps[place.step] if place.step < len(self._steps) else Step()
                if item.text in (step.say, to_json(step.output)):
                    place = _Place(place.step + 1)
            else:
                # Asked again after finishing, a model does the work again.
                place = _Place(place.step, place.done) if place.step < len(self._steps) else _Place(opening)
        return place

    def _after_result(self, place: _Place, step: int, index: int, use: ToolUse, result: ToolResult) -> _Place:
        place = place if place.step == step else _Place(step)
        if self._reads_as_failure(use, result):
            place.failures[index] = place.failures.get(index, 0) + 1
            return place
        place.done.add(index)
        is_complete = step >= len(self._steps) or len(place.done) >= len(self._steps[step].calls)
        return _Place(step + 1) if is_complete else place

    def _opening(self, conversation: Conversation) -> int:
        """A new conversation (a planner's, then a worker's) starts where the last one finished speaking."""
        prompt = []
        for item in conversation.items:
            if not isinstance(item, Said) or item.by_model:
                break
            prompt.append(re.sub(r"\S*\d\S*", "#", item.text))
        return self._state.openings.setdefault(tuple(prompt[:2]), self._state.next_opening)

    def _reads_as_failure(self, use: ToolUse, result: ToolResult) -> bool:
        text = result.text
        # A result that quotes the reason "payment failed" back is no failure.
        for value in use.args.values():
            if isinstance(value, str) and " " in value:
                text = text.replace(value, "")
        signs = failure_signs(text, self._model.failure_words) | ({"flagged"} if result.is_error else set())
        self._results_seen[use.name] |= signs
        return self._good_results is not None and not signs <= self._good_results.get(use.name, set())
