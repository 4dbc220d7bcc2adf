"""The contract, and the tables that no one boundary owns. Each field's example is what an error message suggests."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from indoubt.common.durations import parse_duration
from indoubt.history.record import EffectTerms, Expected, Terms, WorkflowTerms
from indoubt.history.schedule import as_text

MAX_STDIN_BYTES = 2**20  # the most that a pipe can be made to hold
MAX_STEPS = 100

Duration = Annotated[str | float | None, Meta(examples=['"30s"'])]
Pattern = Annotated[str | None, Meta(examples=["'^Refunded '"])]


Command = Annotated[list[str] | None, Meta(examples=['["python", "server.py"]'])]
Host = Annotated[str | None, Meta(examples=['"api.shop.test"'])]


class Trigger(Struct, frozen=True, kw_only=True):
    """What gives a long-lived agent its job."""

    request: Annotated[str | None, Meta(examples=['"POST http://127.0.0.1:8000/tickets"'])] = None
    json: Any = None
    headers: dict[str, str] = {}
    command: Command = None


class Agent(Struct, frozen=True, kw_only=True):
    command: Annotated[list[str], Meta(min_length=1, examples=['["python", "agent.py"]'])]
    then: Annotated[list[Annotated[list[str], Meta(min_length=1)]], Meta(examples=['[["python", "approve.py"]]'])] = []
    stdin: Annotated[str | None, Meta(examples=['"Refund order A-17\\n"'])] = None
    restarts: Annotated[int, Meta(ge=0, le=100, examples=["2"])] = 2
    redeliver: Annotated[bool, Meta(examples=["true"])] = True
    overlap: Annotated[bool, Meta(examples=["false"])] = True
    machine_loss: Annotated[bool, Meta(examples=["true"])] = False
    files: Annotated[list[str], Meta(examples=['["prompts/*"]'])] = []
    hide: Annotated[list[str], Meta(examples=['["state.json"]'])] = []
    ignore_writes: Annotated[list[str], Meta(examples=['["/var/log/agent/*"]'])] = []
    env: Annotated[dict[str, str], Meta(examples=['{ MODE = "test" }'])] = {}
    deadline: Duration = None
    ready: Annotated[str | None, Meta(examples=['"http://127.0.0.1:8000/health"'])] = None
    trigger: Trigger | None = None
    enqueue: Annotated[list[str] | None, Meta(examples=['["python", "enqueue.py"]'])] = None


class Effect(Struct, frozen=True, kw_only=True):
    service: Annotated[str, Meta(examples=['"shop"'])] = ""
    request: Annotated[str | None, Meta(examples=['"POST /refunds"'])] = None
    tool: Annotated[str | None, Meta(examples=['"refund"'])] = None
    function: Annotated[str | None, Meta(examples=['"mail.send_receipt"'])] = None
    table: Annotated[str | None, Meta(examples=['"refunds"'])] = None
    redis_key: Annotated[str | None, Meta(examples=['"outbox:*"'])] = None
    identity: Annotated[list[str] | None, Meta(examples=['["order"]'])] = None
    noise: Annotated[list[str], Meta(examples=['["note"]'])] = []
    key_header: Annotated[str | None, Meta(examples=['"Idempotency-Key"'])] = None
    lookup: Annotated[str | None, Meta(examples=['"GET /refunds"'])] = None
    settle: Duration = None
    max_attempts: Annotated[Annotated[int, Meta(ge=1)] | None, Meta(examples=["3"])] = None
    expect: Annotated[list[dict[str, Any]] | None, Meta(examples=['[{ order = "A-17" }]'])] = None
    instead_of: Annotated[str | None, Meta(examples=['"voucher"'])] = None
    key_argument: Annotated[str | None, Meta(examples=['"idempotency_key"'])] = None
    unconfirmed_key: Annotated[bool, Meta(examples=["true"])] = False
    status: Annotated[Annotated[int, Meta(ge=200, le=299)] | None, Meta(examples=["200"])] = None
    reply: Any = None
    lookup_reply: Any = None
    id_field: Annotated[str, Meta(examples=['"id"'])] = "id"
    stub: Annotated[bool, Meta(examples=["true"])] = True
    undoes: Annotated[str | None, Meta(examples=['"reservation"'])] = None
    key_lifetime: Duration = None
    raises: Annotated[str | None, Meta(examples=['"smtplib.SMTPServerDisconnected"'])] = None

    @property
    def route(self) -> str:
        return self.request or self.tool or self.function or self.table or self.redis_key or ""


class Claims(Struct, frozen=True, kw_only=True):
    """Patterns for stdout lines, tried in this order: "not refunded" must not count as "refunded"."""

    unknown: Pattern = None
    revoked: Pattern = None
    failed: Pattern = None
    committed: Pattern = None


class Network(Struct, frozen=True, kw_only=True):
    allow: Annotated[list[str], Meta(examples=['["localhost:5432"]'])] = []
    ignore: Annotated[list[str], Meta(examples=['["telemetry.example.com"]'])] = []


Count = Annotated[Annotated[int, Meta(ge=1)] | None, Meta(examples=["3"])]


class Workflow(Struct, frozen=True, kw_only=True):
    """Each key turns on the faults and the rules that need it."""

    tools: Annotated[bool | list[str], Meta(examples=['true, or ["agent.search"]'])] = False
    retry: list[Literal["denial", "timeout", "error", "invalid_output"]] | None = None
    tool_attempts: Count = None
    max_calls: Count = None
    checkpoints: Annotated[Literal["langgraph"] | list[str], Meta(examples=['"langgraph", or ["state.json"]'])] = []
    memory: Annotated[list[str], Meta(examples=['["scratch/*"]'])] = []
    join: Literal["all_required", "best_effort", "compensate"] | None = None
    ledger: Annotated[str | None, Meta(examples=['"effects.db"'])] = None
    faults: list[Literal["revocation", "overlap", "outage", "exhaustion", "misleading_reply", "stale_read"]] = []
    require: list[Literal["reasons", "uncertainty", "reconciliation", "delayed_notice", "framework"]] = []
    route: Annotated[list[str], Meta(examples=['["coordinator", "investigator"]'])] = []
    setup: Command = None
    teardown: Command = None

    @property
    def state_files(self) -> list[str]:
        return self.checkpoints if isinstance(self.checkpoints, list) else []


class DeclaredJob(Struct, frozen=True, kw_only=True):
    expect: Annotated[list[dict[str, Any]], Meta(examples=['[{ effect = "refund", order = "A-17" }]'])]


@dataclass(frozen=True, kw_only=True)
class Contract:
    """An indoubt.toml that is known to make sense."""

    folder: Path
    path: Path | None = None
    agent: Agent
    tables: dict[str, Any] = field(default_factory=dict)  # each boundary's own, which only it reads
    owners: dict[str, str] = field(default_factory=dict)  # for each named service, the table that it is in
    effects: dict[str, Effect] = field(default_factory=dict)  # with none declared, every write is an effect
    workflow: Workflow | None = None
    jobs: dict[str, DeclaredJob] = field(default_factory=dict)
    claims: Claims = field(default_factory=Claims)
    network: Network = field(default_factory=Network)

    @cached_property
    def longest_key_lifetime(self) -> float:
        return max((seconds(effect.key_lifetime) or 0.0 for effect in self.effects.values()), default=0.0)

    @cached_property
    def expected_fields(self) -> dict[str, dict[str, str]]:
        """For each effect, the fields that any `expect` names."""
        fields: dict[str, dict[str, str]] = {}
        for expected in self._expected():
            fields.setdefault(expected.effect, {}).update(expected.fields)
        return fields

    def terms(self) -> Terms:
        """The terms as declared; a clean run supplies the expected effects that are not."""
        return Terms(
            effects={
                name: EffectTerms(
                    identity=effect.identity,
                    honours_keys=bool(effect.key_header or effect.key_argument),
                    has_lookup=effect.lookup is not None,
                    settle=seconds(effect.settle),
                    max_attempts=effect.max_attempts,
                    instead_of=effect.instead_of,
                    undoes=effect.undoes,
                )
                for name, effect in self.effects.items()
            },
            expected=list(self._expected()),
            learned=not self.jobs and (not self.effects or any(each.expect is None for each in self.effects.values())),
            deadline=seconds(self.agent.deadline),
            jobs=list(self.jobs),
            workflow=self._workflow_terms(),
        )

    def _expected(self) -> Iterator[Expected]:
        for name, effect in self.effects.items():
            for fields in effect.expect or ():
                yield Expected(name, {key: as_text(value) for key, value in fields.items()})
        for name, job in self.jobs.items():
            for fields in job.expect:
                yield Expected(fields["effect"], {key: as_text(fields[key]) for key in fields if key != "effect"}, name)

    def _workflow_terms(self) -> WorkflowTerms | None:
        if self.workflow is None:
            return None
        names = ("retry", "tool_attempts", "max_calls", "join", "require", "route")
        shared = {name: getattr(self.workflow, name) for name in names}
        return WorkflowTerms(has_ledger=self.workflow.ledger is not None, **shared)


def seconds(duration: Duration) -> float | None:
    return None if duration is None else parse_duration(duration)
