"""`[model]` in the contract."""

from collections.abc import Collection
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from indoubt.common.inputs import InputError, at, convert_table, suggest
from indoubt.tester.contract.values import normalise_host

FAILURE_WORDS = ("error", "exception", "fail", "timed out", "timeout", "unknown", "try again", "denied", "conflict")


class Step(Struct, frozen=True, kw_only=True):
    tool: Annotated[str | None, Meta(examples=['"refund"'])] = None
    args: Annotated[dict[str, Any], Meta(examples=['{ order = "A-17" }'])] = {}
    reword: Annotated[list[str], Meta(examples=['["reason"]'])] = []
    reuse: Annotated[dict[str, str], Meta(examples=['{ customer = "customer_id" }'])] = {}
    say: Annotated[str | None, Meta(examples=['"Order A-17 is refunded."'])] = None
    output: Annotated[dict[str, Any] | None, Meta(examples=["{ refunded = true }"])] = None
    parallel: list[Step] = []

    @property
    def calls(self) -> list[Step]:
        return [self] if self.tool is not None else self.parallel


Steps = Annotated[list[Step], Meta(min_length=1, examples=['[{ tool = "refund" }, { say = "Done." }]'])]
Output = Annotated[dict[str, Any] | None, Meta(examples=["{ refunded = false }"])]


class OtherConversation(Struct, frozen=True, kw_only=True):
    """Such as a sub-agent's, or that of the next item in a batch."""

    mentions: Annotated[str | None, Meta(examples=['"You handle billing"'])] = None
    offers: Annotated[str | None, Meta(examples=['"refund"'])] = None
    give_up_output: Output = None
    script: Steps

    def matches(self, opening: str, tools: Collection[str]) -> bool:
        return (self.mentions or "") in opening and (self.offers is None or self.offers in tools)


class Model(Struct, frozen=True, kw_only=True):
    host: Annotated[str | list[str] | None, Meta(examples=['"llm.vendor.test"'])] = None
    env: Annotated[list[str], Meta(examples=['["LLM_BASE_URL"]'])] = []
    give_up_output: Output = None
    script: Steps
    conversations: list[OtherConversation] = []
    retries: Annotated[int, Meta(ge=0, le=100, examples=["1"])] = 1
    failure_words: Annotated[list[str], Meta(examples=['["error", "failed"]'])] = field(
        default_factory=lambda: list(FAILURE_WORDS)
    )

    @property
    def hosts(self) -> list[str]:
        return [self.host] if isinstance(self.host, str) else self.host or []


def read_model(table: object) -> Model:
    model = convert_table(Model, table, "model")
    for index, step in enumerate(model.script):
        _check_step(step, f"model.script[{index}]")
    for number, other in enumerate(model.conversations):
        if not (other.mentions or other.offers):
            raise InputError(f"model.conversations[{number}]: say how it is known, with `mentions` or `offers`")
        for index, step in enumerate(other.script):
            _check_step(step, f"model.conversations[{number}].script[{index}]")
    with at("model.host"):
        return replace(model, host=[normalise_host(host) or "" for host in model.hosts])


def _check_step(step: Step, place: str) -> None:
    kinds = [step.tool is not None, step.say is not None, step.output is not None, bool(step.parallel)]
    if sum(kinds) != 1 or (step.args and step.tool is None) or any(call.tool is None for call in step.parallel):
        raise InputError(
            f'{place}: a step is one of {{ tool = "refund", args = {{...}} }}, {{ parallel = [tool steps] }}, '
            '{ say = "Done." } and { output = {...} }'
        )
    for call in step.calls:
        texts = [name for name, value in call.args.items() if isinstance(value, str)]
        for name in call.reword:
            if name not in texts:
                raise InputError(f"{place}.reword: {name!r} is not a text argument; {suggest(name, texts)}")
