"""`[model]`, from the conversations of one run. Each after the first needs a mark that a later run will show too."""

import re
from itertools import product
from typing import Any

import msgspec

from indoubt.tester.boundaries.model.facts import ids_in
from indoubt.tester.boundaries.model.table import OtherConversation, Step
from indoubt.tester.drafting.model_author import Part

MAX_MARKS = 200

_CHANGES_BY_RUN = re.compile(r"[0-9a-f]{8}-|\d{10}|\d\d:\d\d|\d{4}-\d\d-\d\d")


def draft_model(parts: list[Part], secrets: list[str]) -> dict[str, Any]:
    """A prompt may quote one of the `secrets`, and an argument may have been taken from it."""
    for part in parts:
        part.opening = _without(secrets, part.opening)
    main, *others = parts
    table, conversations = _script_of(main), []
    for part in others:
        if marks := _marks(part, [each for each in parts if each is not part]) or _marks(part, [main]):
            conversations.append(marks | _script_of(part))
        else:
            table["script"] += _script_of(part)["script"]
    return dict(_without(secrets, table | ({"conversations": conversations} if conversations else {})))


def _without(secrets: list[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without(secrets, inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without(secrets, inner) for inner in value]
    for secret in secrets if isinstance(value, str) else ():
        value = value.replace(secret, "0")  # no mark is made of a lone digit
    return value


def _marks(part: Part, others: list[Part]) -> dict[str, str]:
    phrases = [each.strip()[:60].strip() for each in re.findall(r"[^\W\d][^\d\n.:;,{}\"]{7,}", part.opening)]
    values = [*ids_in(part.opening), *re.findall(r"[\w.+-]*[\d@][\w.@-]*\w|\w{3,}", part.opening)]
    texts = list(dict.fromkeys([*phrases, *(each for each in values if not _CHANGES_BY_RUN.search(each))]))
    called = [call.tool for step in part.steps for call in step.calls if call.tool]
    tools = list(dict.fromkeys([*called, *sorted(part.tools)]))
    pairs = [*product([None], tools), *product(texts, [None]), *product(texts[:MAX_MARKS], tools)]
    for mentions, offers in pairs:
        wanted = OtherConversation(mentions=mentions, offers=offers, script=[])
        if not any(wanted.matches(other.opening, other.tools) for other in others):
            return {name: value for name, value in (("mentions", mentions), ("offers", offers)) if value}
    return {}


def _script_of(part: Part) -> dict[str, Any]:
    giving_up = {} if part.give_up_output is None else {"give_up_output": part.give_up_output}
    return giving_up | {"script": [_stated(step) for step in part.steps or [Step(say="Done.")]]}


def _stated(step: Step) -> dict[str, Any]:
    fields = msgspec.structs.asdict(step) | {"parallel": [_stated(call) for call in step.parallel]}
    return {name: value for name, value in fields.items() if value or (name == "output" and value is not None)}
