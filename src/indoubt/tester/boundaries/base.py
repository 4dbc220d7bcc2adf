"""What a boundary is, and what the runner gives it."""

import socket
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from indoubt.history.events import AnyEvent
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.data.rows import RowChange
from indoubt.tester.boundaries.data.servers import Servers
from indoubt.tester.boundaries.learning import Calibration, Observations
from indoubt.tester.contract.model import Contract, Effect
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.engine.journal import Journal
from indoubt.tester.errors import UnservedError
from indoubt.tester.faults import CallType, Sees
from indoubt.tester.net.endpoints import Endpoint
from indoubt.tester.net.http_server import Client, Request
from indoubt.tester.net.pipes import Pipe
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.runtimes.program import Program
from indoubt.tester.sandbox.dialer import Dialer
from indoubt.tester.sandbox.processes import Process, Processes
from indoubt.tester.sandbox.workspace import Workspace

# Metadata for a field of a boundary's state that only an agent which has written something down can ask about.
# A field that no answer depends on has `compare=False`. Every other field is part of the pruning key.
NEEDS_RECALL = {"needs_recall": True}

Accepted = tuple[socket.socket, int]  # with the client's port
Done = Callable[[Answer | None], None]


class HttpHandler(NamedTuple):
    service: str
    on_request: Callable[[Client, Request], None]


class Caller(Protocol):
    """The agent's end of one call."""

    def deliver(self, response: Any) -> None: ...

    def render(self, call: Call, sees: Sees, fault: Fault) -> AnyEvent | None:
        """Show one of the things that the call's type renders. Returns the reply to record, if it is one."""

    def withhold(self, on_hangup: Callable[[], None]) -> None: ...

    def disconnect(self) -> None: ...

    def reject(self) -> None:
        """The stand-in cannot serve this."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a boundary needs of a check."""

    endpoints: Sequence[Endpoint] = ()
    commands: Sequence[list[str]] = ()  # that it starts in the sandbox
    own_ports: frozenset[int] = frozenset()  # on which those listen
    functions: Sequence[str] = ()
    framework_hooks: Sequence[str] = ()
    stdio_servers: Mapping[str, list[str]] = field(default_factory=dict)
    required_hooks: Mapping[str, str] = field(default_factory=dict)  # each with what to say if it never attaches
    is_always_served: bool = False  # with or without endpoints
    has_storage: bool = False  # in which a worker can leave word for the next, as in a file
    is_self_contained: bool = True  # its state value is all that lasts from one worker to the next
    takes_turns: bool = False  # two runs at once would meet outside their sandboxes
    opened_files: Sequence[str] | None = None  # it runs code of its own on the run's folder, and on these above all


class Clock(Protocol):
    """The run's own."""

    skipped: float

    @property
    def offset(self) -> float: ...

    def now(self) -> float: ...

    def set_timer(self, name: str, seconds: float, then: Callable[[], None] | None = None) -> None: ...

    def remove_timer(self, name: str) -> None: ...


class Rows(Protocol):
    """Makes effects of what any database has committed."""

    def record(self, service: str, changes: Sequence[RowChange], *, is_redis: bool = False) -> None: ...

    def note_sqlite_commit(self, path: str) -> None: ...

    def is_frameworks(self, table: str, others: frozenset[str]) -> bool: ...

    def is_declared_key(self, key: str) -> bool: ...


class Helpers(Protocol):
    """Starts the contract's other programs."""

    processes: Processes
    dialer: Dialer

    def resolve(self, words: list[str]) -> Program: ...

    def start_helper(
        self, words: list[str], descriptors: Sequence[int], variables: dict[str, str], folder: str | None = None
    ) -> Process:
        """In the sandbox. Without a stdout or a stderr among the descriptors, they go to the run's log."""


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """All that a boundary can reach during a run."""

    contract: Contract
    run_id: str
    seed: str
    keeps_payloads: bool
    calibration: Calibration
    observations: Observations
    substitutes: Mapping[str, Any]  # by table, what answers in place of the contract while `init` drafts one
    journal: Journal
    reactor: Reactor
    workspace: Workspace
    helpers: Helpers
    cleanup: ExitStack
    tls: Callable[[], ssl.SSLContext] | None
    unix_time: Callable[[], float]  # as the agent reads it
    site_of: Callable[[int], str | None]  # the user's line behind a client's port
    submit: Callable[[Boundary, str, Caller, Callable[[], Call]], None]
    report_unserved: Callable[[str, str], None]
    report_damage: Callable[[], None]
    answering_calls: Callable[[], AbstractContextManager[None]]  # around a wait for a lock that a worker may hold
    clock: Clock
    servers: Servers
    rows: Callable[[], Rows]
    is_seeding: bool  # this run only makes what the others start from

    def agents_offset(self) -> float:
        """How far the agent's clock is from the real one."""
        return self.clock.offset if self.observations.has_handshake else 0.0


class Boundary:
    """One kind of effect. The class describes it, and an instance serves it for one run."""

    TABLE: ClassVar[str]  # its name, and that of its table in the contract
    TABLE_TYPE: ClassVar[Any] = None  # None if it has no table of its own
    NAMES_SERVICES: ClassVar[bool] = False  # its table is one of named services, such as [services.NAME]
    EFFECT_KEY: ClassVar[str | None] = None  # by which an effect chooses among its calls; None if it has one sort
    CALL_TYPES: ClassVar[tuple[CallType, ...]] = ()

    @classmethod
    def read_table(cls, table: object, folder: Path) -> Any:
        """Raises InputError."""
        raise NotImplementedError

    @classmethod
    def read_effect(cls, effect: Effect, place: str) -> Effect:
        """Raises InputError."""
        return effect

    @classmethod
    def complete_effect(cls, effect: Effect, contract: Contract) -> Effect:
        """With what its service's table, or its profile, says of it."""
        return effect

    @classmethod
    def read_routes(cls, contract: Contract) -> dict[tuple[str, str], str]:
        """The service and route of each call that its table says is no write, with the place that says so."""
        return {}

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        """`struck_events` are those that a written schedule names."""
        raise NotImplementedError

    @classmethod
    def entry_for_address(cls, host: str, port: int) -> dict[str, Any] | None:
        """The keys of a service that would stand in for this address, if it looks like one of this kind."""
        return None

    @classmethod
    def entry_for_socket(cls, path: str) -> dict[str, Any] | None:
        return None

    @classmethod
    def entries_for_variables(cls, names: list[str], already_set: dict[str, str]) -> dict[str, dict[str, Any]]:
        """Services for the variables that an agent's source names. Its own .env file has some set already."""
        return {}

    @classmethod
    def new_state(cls) -> Any:
        """Plain data. A savepoint is a copy of it, and the pruning key a digest."""
        return {}

    def __init__(self, context: RunContext, state: Any) -> None:
        self.context = context

    def http_handler(self, endpoint: str) -> HttpHandler | None:
        """For an endpoint that needs only each request, and not its connection. A recorded worker can call that."""
        return None

    def accept(self, endpoint: str, accepted: Accepted) -> Pipe | None:
        """A pipe that it returns is cut when the worker ends."""
        raise NotImplementedError

    def perform(self, call: Call, done: Done) -> None:
        """Apply the call. A stand-in is done at once, and a real server when it has answered."""
        raise NotImplementedError

    def find_problem(self) -> str | None:
        """A reason to stop the run."""
        return None

    def owes_reply(self) -> bool:
        """Whether a server outside the sandbox is at work for a caller, who is then not idle."""
        return False

    def has_blocked_caller(self) -> bool:
        """Whether a lock is the likely reason for a worker to be asleep."""
        return False

    def is_polled_for_work(self) -> bool:
        """Whether a worker is waiting for a queue to give it a job."""
        return False

    def find_redelivery(self) -> float | None:
        """In how many seconds a queue will have taken back the jobs that it gave out, if any are not done."""
        return None

    def has_failed_job(self) -> bool:
        """Whether a queue has a record of one."""
        return False

    def prepare_savepoint(self) -> bool:
        """Bring the state up to date. False if it cannot hold all that there is."""
        return True

    def keep_as_seed(self) -> Any:
        """At the end of a run that seeds. Returns the state with which the later runs start."""
        return self.new_state()

    def end_worker(self) -> None:
        pass

    def end_run(self) -> None:
        pass

    def submit(self, service: str, caller: Caller, open_call: Callable[[], Call]) -> None:
        """Hand a call to the engine. `open_call` runs only if the worker is still alive."""
        self.context.submit(self, service, caller, open_call)

    @contextmanager
    def serving(self, service: str, caller: Caller | None = None) -> Iterator[None]:
        try:
            yield
        except UnservedError as error:
            self.context.report_unserved(service, str(error))
            if caller is not None:
                caller.reject()
