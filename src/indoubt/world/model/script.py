"""Chooses the next move. The place in the script is read from the conversation, which survives restarts or not."""

import re
import zlib
from collections import defaultdict

from indoubt.contract.model import Model, Step
from indoubt.history.inputs import suggest
from indoubt.world.call import Lessons, UnservedError
from indoubt.world.model.conversation import Conversation, Move, Said, ToolCall, ToolResult
from indoubt.world.model.results import failure_signs

GIVING_UP = "I could not confirm that the work was done."

_CALL_ID = re.compile(r"call_s(\d+)n\d+")


class Script:
    def __init__(self, model: Model, seed: str, lessons: Lessons) -> None:
        self.results_seen: dict[str, set[str]] = defaultdict(set)
        self._model = model
        self._steps: list[Step] = model.script
        self._good_results = lessons.good_results
        self._serial = zlib.crc32(seed.encode()) % 900 * 1000 + 100_000
        self._openings: dict[tuple[str, ...], int] = {}
        self._next_opening = 0

    def next_move(self, conversation: Conversation) -> Move:
        self._serial += 1
        position, failures = self._find_place(conversation)
        if failures > self._model.retries:
            return Move(str(self._serial), GIVING_UP, gives_up=True)
        step = self._steps[position] if position < len(self._steps) else Step(say="Done.")
        if step.tool is None:
            self._next_opening = (position + 1) % len(self._steps) if position < len(self._steps) else 0
            return Move(str(self._serial), step.say)
        if step.tool not in conversation.tools:
            raise UnservedError(
                f"model.script[{position}].tool: the agent offered no tool named {step.tool!r}; "
                + suggest(step.tool, conversation.tools)
            )
        args = step.args | {name: f"{step.args[name]} (wording {self._serial})" for name in step.reword}
        return Move(str(self._serial), calls=[ToolCall(f"call_s{position}n{self._serial}", step.tool, args)])

    def _find_place(self, conversation: Conversation) -> tuple[int, int]:
        """The step that is due, and how often it has failed since the user last spoke."""
        opening = position = self._opening(conversation)
        failures = 0
        calls: dict[str, ToolCall] = {}
        for item in conversation.items:
            if isinstance(item, ToolCall):
                calls[item.id] = item
            elif isinstance(item, ToolResult):
                if (own := _CALL_ID.fullmatch(item.call_id)) and item.call_id in calls:
                    failed = self._reads_as_failure(calls[item.call_id], item.text)
                    position, failures = (int(own[1]), failures + 1) if failed else (int(own[1]) + 1, 0)
            elif item.by_model:
                if position < len(self._steps) and self._steps[position].say == item.text:
                    position += 1
            else:
                failures = 0
                # Asked again after finishing, a model does the work again.
                position = position if position < len(self._steps) else opening
        return position, failures

    def _opening(self, conversation: Conversation) -> int:
        """A new conversation (a planner's, then a worker's) starts where the last one finished speaking."""
        prompt = []
        for item in conversation.items:
            if not isinstance(item, Said) or item.by_model:
                break
            prompt.append(re.sub(r"\S*\d\S*", "#", item.text))
        return self._openings.setdefault(tuple(prompt[:2]), self._next_opening)

    def _reads_as_failure(self, call: ToolCall, text: str) -> bool:
        # A result that quotes the reason "payment failed" back is no failure.
        for value in call.args.values():
            if isinstance(value, str) and " " in value:
                text = text.replace(value, "")
        signs = failure_signs(text, self._model.failure_words)
        self.results_seen[call.name] |= signs
        return self._good_results is not None and not signs <= self._good_results.get(call.name, set())
