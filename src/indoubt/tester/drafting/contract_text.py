"""Writes a commented contract from what one run did."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import tomli_w

from indoubt.history.events import AnyEvent, Outbound, ToolCall
from indoubt.tester.contract.model import Contract, Step

_IDENTIFIES = re.compile(
    r"(^|_)(order|charge|payment_intent|invoice|ticket|reference|customer|to|email|channel)(_id)?$"
)
_IS_AN_ID = re.compile(r"(?<!request)(?<!trace)(?<!call)(_id|Id)$|^part\d$")


@dataclass
class Observation:
    contract: Contract
    events: Sequence[AnyEvent]
    steps: list[Step]
    relays: frozenset[str]
    model_host: str | None

    @property
    def writes(self) -> list[Outbound]:
        """The first of each kind."""
        calls = [event for event in self.events if isinstance(event, Outbound) and event.role == "write"]
        firsts = {(call.service, call.route): call for call in reversed(calls) if call.route not in self.relays}
        return sorted(firsts.values(), key=lambda call: call.seq)


def draft_contract(seen: Observation) -> str:
    sections = [_agent(seen), *_services(seen), *_effects(seen), _model(seen)]
    heading = "# Drafted by `indoubt init` from one run. Declare only what the real services guarantee."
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


def _agent(seen: Observation) -> Iterator[str]:
    agent = seen.contract.agent
    yield from ("[agent]", f"command = {_inline(agent.command)}")
    if agent.env:
        yield f"env = {_inline(agent.env)}  # your own variables are not passed on"
    if agent.trigger is not None:
        yield f"trigger = {_inline({'request': agent.trigger.request, 'json': agent.trigger.json})}"


def _services(seen: Observation) -> Iterator[Iterator[str] | list[str]]:
    calls = [event for event in seen.events if isinstance(event, Outbound)]
    for name, service in seen.contract.services.items():
        is_used = any(call.service == name for call in calls)
        where = f"env = {_inline(service.env)}" if service.env else f"host = {_inline(service.host)}"
        lines = [f"[services.{_key(name)}]", where + ("" if is_used else "  # named in the source, and not called")]
        if reads := [call.route for call in seen.writes if call.service == name and _only_reads(call)]:
            lines.append(f"reads = {_inline(reads)}  # they look like writes, and change nothing")
        for route in sorted({call.route for call in calls if call.service == name and call.role != "write"}):
            lines.append(f"# replies.{_key(route)} = {{}}  # if the agent needs data from this read")
        yield lines
    for name, server in seen.contract.mcp.items():
        reads = sorted({call.route for call in calls if call.service == name and call.role == "read"})
        yield [
            f"[mcp.{_key(name)}]",
            f"command = {_inline(server.command)}",
            f"reads = {_inline(reads)}  # any other tool counts as a write",
        ]


def _only_reads(call: Outbound) -> bool:
    return re.search(r"token|oauth|search|query|auth\.test", call.route) is not None


def _effects(seen: Observation) -> Iterator[list[str]]:
    names: set[str] = set()
    for write in seen.writes:
        if _only_reads(write) and not isinstance(write, ToolCall):
            continue
        name = re.findall(r"[A-Za-z]\w*", "write " + re.sub(r"\{\w+\}", "", write.route.rpartition(" ")[2]))[-1]
        name += str(len(names)) * (name in names)
        names.add(name)
        is_tool = isinstance(write, ToolCall)
        lines = [f"[effects.{_key(name)}]", f"service = {_inline(write.service)}"]
        lines.append(f"{'tool' if is_tool else 'request'} = {_inline(write.route)}")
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
        yield lines + ([] if is_tool else list(_guarantees(seen, write)))


def _tells_apart(seen: Observation, first: Outbound, identity: list[str]) -> bool:
    """Two different messages to one channel are no duplicate."""
    same = [event for event in seen.events if isinstance(event, Outbound) and event.route == first.route]
    values = {repr([event.payload.get(name) for name in identity]) for event in same if isinstance(event.payload, dict)}
    return len(values) == len({event.digest for event in same})


def _guarantees(seen: Observation, write: Outbound) -> Iterator[str]:
    if write.key is not None:
        yield 'key_header = "Idempotency-Key"  # the agent sends it; remove this if the real service ignores it'
    else:
        yield '# key_header = "Idempotency-Key"  # if the real service honours one'
    lookup = f"GET {write.route.partition(' ')[2]}"
    is_used = any(isinstance(event, Outbound) and event.route == lookup for event in seen.events)
    yield f"lookup = {_inline(lookup)}" if is_used else f"# lookup = {_inline(lookup)}  # if the real service has one"


def _model(seen: Observation) -> Iterator[str]:
    if seen.steps:
        yield "[model]"
        yield from [f"host = {_inline(seen.model_host)}"] if seen.model_host else []
        yield "# What the model does, step by step. Arguments in `reword` differ on every call, as a real model's do."
        yield from ("script = [", *(f"  {_inline(_stated(step))}," for step in seen.steps), "]")


def _stated(step: Step) -> dict[str, Any]:
    fields = msgspec.structs.asdict(step) | {"parallel": [_stated(call) for call in step.parallel]}
    return {name: value for name, value in fields.items() if value or (name == "output" and value is not None)}
