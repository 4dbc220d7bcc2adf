"""The contract's tables. Each field's example is what an error message suggests."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from indoubt.history.durations import parse_duration
from indoubt.history.record import EffectTerms, Expected, Terms
from indoubt.history.schedule import as_text

FAILURE_WORDS = ("error", "exception", "fail", "timed out", "timeout", "unknown", "try again", "denied", "conflict")

Duration = Annotated[str | float | None, Meta(examples=['"30s"'])]
Pattern = Annotated[str | None, Meta(examples=["'^Refunded '"])]


class Agent(Struct, kw_only=True):
    command: Annotated[list[str], Meta(min_length=1, examples=['["python", "agent.py"]'])]
    restarts: Annotated[int, Meta(ge=0, le=100, examples=["2"])] = 2
    redeliver: Annotated[bool, Meta(examples=["true"])] = True
    files: Annotated[list[str], Meta(examples=['["prompts/*"]'])] = []
    env: Annotated[dict[str, str], Meta(examples=['{ MODE = "test" }'])] = {}
    deadline: Duration = None


class Service(Struct, kw_only=True):
    env: Annotated[str, Meta(examples=['"SHOP_URL"'])]
    reads: Annotated[list[str], Meta(examples=['["POST /oauth/token"]'])] = []
    replies: Annotated[dict[str, Any], Meta(examples=['{ "GET /orders/{order}" = { total = 40 } }'])] = {}


class Effect(Struct, kw_only=True):
    service: Annotated[str, Meta(examples=['"shop"'])] = ""
    request: Annotated[str, Meta(examples=['"POST /refunds"'])]
    identity: Annotated[list[str] | None, Meta(examples=['["order"]'])] = None
    key_header: Annotated[str | None, Meta(examples=['"Idempotency-Key"'])] = None
    lookup: Annotated[str | None, Meta(examples=['"GET /refunds"'])] = None
    settle: Duration = None
    max_attempts: Annotated[Annotated[int, Meta(ge=1)] | None, Meta(examples=["3"])] = None
    expect: Annotated[list[dict[str, Any]] | None, Meta(examples=['[{ order = "A-17" }]'])] = None
    instead_of: Annotated[str | None, Meta(examples=['"voucher"'])] = None


class Step(Struct, kw_only=True):
    tool: Annotated[str | None, Meta(examples=['"refund"'])] = None
    args: Annotated[dict[str, Any], Meta(examples=['{ order = "A-17" }'])] = {}
    reword: Annotated[list[str], Meta(examples=['["reason"]'])] = []
    say: Annotated[str | None, Meta(examples=['"Order A-17 is refunded."'])] = None


class Model(Struct, kw_only=True):
    script: Annotated[list[Any], Meta(min_length=1, examples=['[{ tool = "refund" }, { say = "Done." }]'])]
    retries: Annotated[int, Meta(ge=0, le=100, examples=["1"])] = 1
    failure_words: Annotated[list[str], Meta(examples=['["error", "failed"]'])] = field(
        default_factory=lambda: list(FAILURE_WORDS)
    )


class Claims(Struct, kw_only=True):
    """Patterns for stdout lines, tried in this order: "not refunded" must not count as "refunded"."""

    unknown: Pattern = None
    revoked: Pattern = None
    failed: Pattern = None
    committed: Pattern = None


class Network(Struct, kw_only=True):
    allow: Annotated[list[str], Meta(examples=['["localhost:5432"]'])] = []
    ignore: Annotated[list[str], Meta(examples=['["telemetry.example.com"]'])] = []


class Contract(Struct, kw_only=True):
    folder: Path
    path: Path | None = None
    agent: Agent
    services: dict[str, Service]
    effects: dict[str, Effect] = {}  # with none declared, every write is an effect
    model: Model | None = None
    claims: Claims = field(default_factory=Claims)
    network: Network = field(default_factory=Network)

    def terms(self) -> Terms:
        """The terms as declared; a clean run supplies the expected effects that are not."""
        return Terms(
            effects={
                name: EffectTerms(
                    identity=effect.identity,
                    honours_keys=effect.key_header is not None,
                    has_lookup=effect.lookup is not None,
                    settle=seconds(effect.settle),
                    max_attempts=effect.max_attempts,
                    instead_of=effect.instead_of,
                )
                for name, effect in self.effects.items()
            },
            expected=[
                Expected(name, {key: as_text(value) for key, value in fields.items()})
                for name, effect in self.effects.items()
                for fields in effect.expect or ()
            ],
            learned=not self.effects or any(effect.expect is None for effect in self.effects.values()),
            deadline=seconds(self.agent.deadline),
        )


def seconds(duration: Duration) -> float | None:
    return None if duration is None else parse_duration(duration)
