"""Writes a commented contract from what one run did."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import tomli_w

from indoubt.history.events import HttpRequest, Outbound
from indoubt.tester.boundaries.model.table import Step
from indoubt.tester.boundaries.registry import BY_TABLE
from indoubt.tester.drafting.discovery import Discovery

_IDENTIFIES = re.compile(
    r"(^|_)(order|charge|payment_intent|invoice|ticket|reference|customer|to|email|channel)(_id)?$"
)
_IS_AN_ID = re.compile(r"(?<!request)(?<!trace)(?<!call)(_id|Id)$|^part\d$")


def first_writes(seen: Discovery) -> list[Outbound]:
    """The first of each kind."""
    calls = [event for event in seen.outcome.events if isinstance(event, Outbound) and event.role == "write"]
    relays = seen.outcome.observations.relays
    firsts = {(call.service, call.route): call for call in reversed(calls) if call.route not in relays}
    return sorted(firsts.values(), key=lambda call: call.seq)


def draft_contract(seen: Discovery) -> str:
    sections = [_agent(seen), *_services(seen), *_effects(seen), _model(seen)]
    heading = "# Drafted by `indoubt init`. Declare only what the real services guarantee."
    return "\n\n".join([heading, *filter(None, ("\n".join(section) for section in sections))]) + "\n"


def _inline(value: object) -> str:
    if isinstance(value, dict):
        pairs = [f"{_key(name)} = {_inline(inner)}" for name, inner in value.items() if inner is not None]
        return f"{{ {', '.join(pairs)} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(_inline(inner) for inner in value if inner is not None)}]"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").strip()


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).rpartition(" = ")[0]


def _agent(seen: Discovery) -> Iterator[str]:
    agent = seen.contract.agent
    yield from ("[agent]", f"command = {_inline(agent.command)}")
    if agent.env:
        yield f"env = {_inline(agent.env)}  # your own variables are not passed on"
    if agent.hide:
        yield f"hide = {_inline(agent.hide)}  # saved state that makes the agent skip work; each run starts without it"
    if agent.trigger is not None:
        yield f"trigger = {_inline({'request': agent.trigger.request, 'json': agent.trigger.json})}"


def _services(seen: Discovery) -> Iterator[list[str]]:
    for name, table in seen.contract.owners.items():
        calls = [event for event in seen.outcome.events if isinstance(event, Outbound) and event.service == name]
        lines = [f"[{table}.{_key(name)}]"]
        lines += [f"{key} = {_inline(value)}" for key, value in seen.tables[table][name].items()]
        if not calls:
            lines[-1] += "  # the agent made no call to it"
        if table == "mcp":
            reads = sorted({call.route for call in calls if call.role == "read"})
            lines.append(f"reads = {_inline(reads)}  # any other tool counts as a write")
        elif table == "services":
            if reads := [call.route for call in first_writes(seen) if call.service == name and _only_reads(call)]:
                lines.append(f"reads = {_inline(reads)}  # they look like writes, and change nothing")
            for route in sorted({call.route for call in calls if call.role != "write"}):
                lines.append(f"# replies.{_key(route)} = {{}}  # if the agent needs data from this read")
        yield lines


def _only_reads(call: Outbound) -> bool:
    return re.search(r"token|oauth|search|query|auth\.test", call.route) is not None


def _effects(seen: Discovery) -> Iterator[list[str]]:
    names: set[str] = set()
    for write in first_writes(seen):
        if _only_reads(write) and isinstance(write, HttpRequest):
            continue
        name = re.findall(r"[A-Za-z]\w*", "write " + re.sub(r"\{\w+\}", "", write.route.rpartition(" ")[2]))[-1]
        if name in names:
            name += str(len(names))
        names.add(name)
        lines = [f"[effects.{_key(name)}]", f"service = {_inline(write.service)}"]
        if key := BY_TABLE[seen.contract.owners[write.service]].EFFECT_KEY:
            lines.append(f"{key} = {_inline(write.route)}")
        fields = write.payload if isinstance(write.payload, dict) else {}
        identity = [field for field in fields if _IDENTIFIES.search(field)] or [
            f for f in fields if _IS_AN_ID.search(f)
        ]
        if identity and _tells_apart(seen, write, identity):
            lines.append(f"identity = {_inline(identity)}  # two commits that agree on these are a duplicate")
        else:
            lines.append(
                f"# identity = {_inline(list(fields)[:8])}  # by default, all that is the same in two clean runs"
            )
        if isinstance(write, HttpRequest):
            lines += _guarantees(seen, write)
        yield lines


def _tells_apart(seen: Discovery, first: Outbound, identity: list[str]) -> bool:
    """Two different messages to one channel are no duplicate."""
    same = [event for event in seen.outcome.events if isinstance(event, Outbound) and event.route == first.route]
    values = {repr([event.payload.get(name) for name in identity]) for event in same if isinstance(event.payload, dict)}
    return len(values) == len({event.digest for event in same})


def _guarantees(seen: Discovery, write: Outbound) -> Iterator[str]:
    if write.key is not None:
        yield 'key_header = "Idempotency-Key"  # the agent sends it; remove this if the real service ignores it'
    else:
        yield '# key_header = "Idempotency-Key"  # if the real service honours one'
    lookup = f"GET {write.route.partition(' ')[2]}"
    is_used = any(isinstance(event, Outbound) and event.route == lookup for event in seen.outcome.events)
    yield f"lookup = {_inline(lookup)}" if is_used else f"# lookup = {_inline(lookup)}  # if the real service has one"


def _model(seen: Discovery) -> Iterator[str]:
    if seen.steps:
        yield "[model]"
        if "model" in seen.tables:
            yield f"host = {_inline(seen.tables['model']['host'])}"
        yield "# What the model does, step by step. Arguments in `reword` differ on every call, as a real model's do."
        yield from ("script = [", *(f"  {_inline(_stated(step))}," for step in seen.steps), "]")


def _stated(step: Step) -> dict[str, Any]:
    fields = msgspec.structs.asdict(step) | {"parallel": [_stated(call) for call in step.parallel]}
    return {name: value for name, value in fields.items() if value or (name == "output" and value is not None)}
