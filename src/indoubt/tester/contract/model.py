"""The contract's tables. Each field's example is what an error message suggests."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field

from indoubt.common.durations import parse_duration
from indoubt.history.record import EffectTerms, Expected, Terms, WorkflowTerms
from indoubt.history.schedule import as_text

MODEL = "model"
FUNCTIONS = "python"  # the service that every function effect belongs to
FAILURE_WORDS = ("error", "exception", "fail", "timed out", "timeout", "unknown", "try again", "denied", "conflict")

Duration = Annotated[str | float | None, Meta(examples=['"30s"'])]
Pattern = Annotated[str | None, Meta(examples=["'^Refunded '"])]


Command = Annotated[list[str] | None, Meta(examples=['["python", "server.py"]'])]
Host = Annotated[str | None, Meta(examples=['"api.shop.test"'])]


class Trigger(Struct, kw_only=True):
    """What gives a long-lived agent its job."""

    request: Annotated[str | None, Meta(examples=['"POST http://127.0.0.1:8000/tickets"'])] = None
    json: Any = None
    headers: dict[str, str] = {}
    command: Command = None


class Upstream(Struct, kw_only=True):
    command: Command = None
    url: Annotated[str | None, Meta(examples=['"http://127.0.0.1:9000"'])] = None
    reset: Annotated[str | list[str] | None, Meta(examples=['"POST /reset"'])] = None
    list_effects: Command = None
    remote: bool = False


class McpServer(Struct, kw_only=True):
    command: Annotated[list[str], Meta(min_length=1, examples=['["python", "server.py"]'])]
    url: Annotated[str | None, Meta(examples=['"http://127.0.0.1:8000/mcp"'])] = None
    env: Annotated[str | None, Meta(examples=['"SHOP_MCP_URL"'])] = None
    reads: Annotated[list[str], Meta(examples=['["search"]'])] = []
    list_effects: Command = None


class Agent(Struct, kw_only=True):
    command: Annotated[list[str], Meta(min_length=1, examples=['["python", "agent.py"]'])]
    restarts: Annotated[int, Meta(ge=0, le=100, examples=["2"])] = 2
    redeliver: Annotated[bool, Meta(examples=["true"])] = True
    files: Annotated[list[str], Meta(examples=['["prompts/*"]'])] = []
    env: Annotated[dict[str, str], Meta(examples=['{ MODE = "test" }'])] = {}
    deadline: Duration = None
    ready: Annotated[str | None, Meta(examples=['"http://127.0.0.1:8000/health"'])] = None
    trigger: Trigger | None = None


class Service(Struct, kw_only=True):
    env: Annotated[str | None, Meta(examples=['"SHOP_URL"'])] = None
    host: Host = None
    upstream: Upstream | None = None
    reads: Annotated[list[str], Meta(examples=['["POST /oauth/token"]'])] = []
    replies: Annotated[dict[str, Any], Meta(examples=['{ "GET /orders/{order}" = { total = 40 } }'])] = {}


class Effect(Struct, kw_only=True):
    service: Annotated[str, Meta(examples=['"shop"'])] = ""
    request: Annotated[str | None, Meta(examples=['"POST /refunds"'])] = None
    tool: Annotated[str | None, Meta(examples=['"refund"'])] = None
    function: Annotated[str | None, Meta(examples=['"mail.send_receipt"'])] = None
    identity: Annotated[list[str] | None, Meta(examples=['["order"]'])] = None
    key_header: Annotated[str | None, Meta(examples=['"Idempotency-Key"'])] = None
    lookup: Annotated[str | None, Meta(examples=['"GET /refunds"'])] = None
    settle: Duration = None
    max_attempts: Annotated[Annotated[int, Meta(ge=1)] | None, Meta(examples=["3"])] = None
    expect: Annotated[list[dict[str, Any]] | None, Meta(examples=['[{ order = "A-17" }]'])] = None
    instead_of: Annotated[str | None, Meta(examples=['"voucher"'])] = None
    key_argument: Annotated[str | None, Meta(examples=['"idempotency_key"'])] = None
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
        return self.request or self.tool or self.function or ""


class Step(Struct, kw_only=True):
    tool: Annotated[str | None, Meta(examples=['"refund"'])] = None
    args: Annotated[dict[str, Any], Meta(examples=['{ order = "A-17" }'])] = {}
    reword: Annotated[list[str], Meta(examples=['["reason"]'])] = []
    say: Annotated[str | None, Meta(examples=['"Order A-17 is refunded."'])] = None
    output: Annotated[dict[str, Any] | None, Meta(examples=["{ refunded = true }"])] = None
    parallel: "list[Step]" = []

    @property
    def calls(self) -> "list[Step]":
        return [self] if self.tool is not None else self.parallel


class Model(Struct, kw_only=True):
    host: Host = None
    give_up_output: Annotated[dict[str, Any] | None, Meta(examples=["{ refunded = false }"])] = None
    script: Annotated[list[Step], Meta(min_length=1, examples=['[{ tool = "refund" }, { say = "Done." }]'])]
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


Count = Annotated[Annotated[int, Meta(ge=1)] | None, Meta(examples=["3"])]


class Workflow(Struct, kw_only=True):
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


class Job(Struct, kw_only=True):
    expect: Annotated[list[dict[str, Any]], Meta(examples=['[{ effect = "refund", order = "A-17" }]'])]


class Contract(Struct, kw_only=True):
    folder: Path
    path: Path | None = None
    agent: Agent
    services: dict[str, Service] = {}
    mcp: dict[str, McpServer] = {}
    effects: dict[str, Effect] = {}  # with none declared, every write is an effect
    model: Model | None = None
    workflow: Workflow | None = None
    jobs: dict[str, Job] = {}
    claims: Claims = field(default_factory=Claims)
    network: Network = field(default_factory=Network)

    @property
    def hosts(self) -> dict[str, str]:
        """Each fixed host, perhaps with a port, and the name of its stand-in."""
        hosts = {service.host: name for name, service in self.services.items() if service.host}
        return hosts | ({self.model.host: MODEL} if self.model and self.model.host else {})

    @property
    def own_ports(self) -> set[int]:
        """Those that the agent and its MCP servers listen on."""
        trigger = self.agent.trigger.request if self.agent.trigger else None
        urls = [self.agent.ready, trigger and trigger.split()[-1], *(server.url for server in self.mcp.values())]
        return {urlsplit(url).port or 80 for url in urls if url and url.startswith("http://")}

    @property
    def functions(self) -> list[str]:
        """The dotted paths that the probe wraps."""
        effects = [effect for effect in self.effects.values() if effect.function]
        tools = self.workflow.tools if self.workflow and isinstance(self.workflow.tools, list) else []
        return [*(path for effect in effects for path in (effect.function, effect.lookup) if path), *tools]

    @property
    def upstreams(self) -> dict[str, Upstream]:
        return {name: service.upstream for name, service in self.services.items() if service.upstream}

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
