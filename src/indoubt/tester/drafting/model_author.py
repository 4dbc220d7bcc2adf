"""Writes the scripts while the agent runs: guessed from its tools' schemas, or recorded from a real model."""

import re
from dataclasses import dataclass, field
from typing import Any

from indoubt.tester.boundaries.model.conversation import (
    Conversation,
    Dialect,
    Move,
    Said,
    ToolResult,
    ToolUse,
    from_json,
    to_json,
)
from indoubt.tester.boundaries.model.table import Step
from indoubt.tester.boundaries.schema_example import resolve
from indoubt.tester.drafting.arguments import Guesser, is_free_text, words_of
from indoubt.tester.drafting.recording import Recording
from indoubt.tester.net.http_server import Request, Response

_HANDS_OFF = re.compile(r"(?i)^(transfer|hand_?off)_?(back_?)?to")


@dataclass
class Part:
    """What the model does in one conversation."""

    opening: str
    tools: frozenset[str]
    steps: list[Step] = field(default_factory=list)
    give_up_output: dict[str, Any] | None = None


class ModelAuthor:
    """Answers one run's model calls, and keeps each answer as a step."""

    def __init__(self, recording: Recording | None, background: str, hand_off: int) -> None:
        """`background` is the job's input. `hand_off` says which agent to hand the job to, likeliest first."""
        self.parts: dict[object, Part] = {}
        self.hand_offs = 0  # how many the first agent could choose from
        self._recording, self._background, self._hand_off = recording, background, hand_off
        self._made: dict[str, Part] = {}  # each call so far, and where
        self._moves = 0

    def answer(self, dialect: Dialect, request: Request, conversation: Conversation) -> tuple[Move, Response]:
        part, guesser = self._part_for(conversation), self._guesser(conversation)
        self._moves += 1
        if self._recording is None:
            move = self._guess(conversation, part, guesser)
            response = dialect.write(conversation, move)
        else:
            move, response = self._recording.ask(dialect, request, conversation)
            move.is_final = [call.name for call in move.calls] == [_output_tool(conversation)]
        step = _as_step(conversation, move, guesser.reused)
        part.steps.append(step)
        if step.output is not None:
            schema = conversation.tools[move.calls[0].name] if move.is_final else conversation.output_schema
            part.give_up_output = guesser.answer(schema, is_success=False) if schema else {"status": "unknown"}
        return move, response

    def _part_for(self, conversation: Conversation) -> Part:
        """Instructions may change from one turn to the next, so they count only where there are no tools."""
        opening, tools = conversation.opening, frozenset(conversation.tools)
        key = tools, *(said.text for said in opening if not (tools and said.is_instruction))
        part = self.parts.setdefault(key, Part("\n".join(said.text for said in opening), tools))
        if len(conversation.items) <= len(opening):  # it begins again
            part.steps.clear()
        return part

    def _guesser(self, conversation: Conversation) -> Guesser:
        told = [item for item in conversation.items if isinstance(item, Said) and not item.by_model]
        texts = [said.text for said in sorted(told, key=lambda said: said.is_instruction)] or [""]
        results = [item.text for item in conversation.items if isinstance(item, ToolResult)]
        return Guesser(texts[0], "\n".join([*texts[1:], self._background]), results)

    def _guess(self, conversation: Conversation, part: Part, guesser: Guesser) -> Move:
        """Call each tool once, then hand the job on or finish."""
        serial, output_tool = str(self._moves), _output_tool(conversation)
        used = {call.tool for step in part.steps for call in step.calls}
        own = [name for name in conversation.tools if name != output_tool and not _HANDS_OFF.search(name)]
        waiting: list[tuple[str, dict[str, str]]] = [(name, {}) for name in own if name not in used]
        is_first = part is next(iter(self.parts.values()))
        if (is_first or not own) and not any(_HANDS_OFF.search(name or "") for name in used):
            waiting += self._hand_offs(conversation, part, is_first=is_first)
        for name, chosen in waiting:
            call = ToolUse(f"call_{serial}", name, guesser.arguments(conversation.tools[name]) | chosen)
            # A chat without a memory shows the model each line alone, and "Thanks" is no reason to act again.
            what = {key: value for key, value in call.args.items() if not (self._background and is_free_text(key))}
            if self._made.setdefault(to_json([name, what]), part) is part:
                return Move(serial, calls=[call])
        guesser.reused = {}
        if output_tool is not None:
            answer = guesser.answer(conversation.tools[output_tool], is_success=True)
            return Move(serial, calls=[ToolUse(f"call_{serial}", output_tool, answer)], is_final=True)
        schema = conversation.output_schema
        return Move(serial, "Done." if schema is None else to_json(guesser.answer(schema, is_success=True)))

    def _hand_offs(self, conversation: Conversation, part: Part, *, is_first: bool) -> list[tuple[str, dict[str, str]]]:
        choices: list[tuple[str, dict[str, str]]] = []
        for name in (name for name in conversation.tools if _HANDS_OFF.search(name) and "back" not in name.lower()):
            schema = conversation.tools[name]
            if (target := schema.get("properties", {}).get("agent_name")) is None:
                choices.append((name, {}))
            else:  # one tool for all of them, as in Google's ADK
                agents = resolve(target, schema).get("enum") or re.findall(r"Agent name: (\w+)", part.opening)
                choices += [(name, {"agent_name": agent}) for agent in agents]
        asked = set(words_of(" ".join(said.text for said in conversation.opening if not said.is_instruction)))
        choices.sort(key=lambda choice: -len(asked & set(words_of(choice[1].get("agent_name", choice[0]))) - {"to"}))
        if is_first:
            self.hand_offs = len(choices)
        return choices[self._hand_off :][:1] if is_first else choices


def _output_tool(conversation: Conversation) -> str | None:
    """Most frameworks name it final_result or the like, and LangChain and Strands after the schema's class."""
    named = (name for name in conversation.tools if name.startswith(("final_result", "final_answer", "set_model_resp")))
    classes = (name for name in conversation.tools if conversation.must_call and name[:1].isupper())
    return next(named, None) or next(classes, None)


def _as_step(conversation: Conversation, move: Move, reused: dict[str, str]) -> Step:
    if move.is_final:
        return Step(output=move.calls[0].args)
    if not move.calls:
        is_json = conversation.output_schema is not None and (move.text or "").startswith("{")
        return Step(output=from_json(move.text)) if is_json else Step(say=move.text or "Done.")
    calls = []
    for call in move.calls:
        fields = conversation.tools.get(call.name, {}).get("properties", {})
        texts = [name for name, value in call.args.items() if isinstance(value, str) and is_free_text(name)]
        free = [name for name in texts if {"enum", "$ref", "maxLength", "pattern"}.isdisjoint(fields.get(name, ()))]
        calls.append(Step(tool=call.name, args=call.args, reword=free, reuse=reused))
    return calls[0] if len(calls) == 1 else Step(parallel=calls)
