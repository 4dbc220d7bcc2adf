"""What the boundaries of PostgreSQL and Redis have in common: where they are found, and a client's connection."""

import re
import ssl
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlsplit

from indoubt.history.events import AnyEvent, DatabaseCommit, DatabaseQuery
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.base import Accepted, Boundary, Done, Needs, RunContext
from indoubt.tester.boundaries.data.server_table import DatabaseServer, normalise_server
from indoubt.tester.boundaries.repeats import Repeats
from indoubt.tester.contract.model import Contract
from indoubt.tester.contract.values import read_named
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.faults import CallType, Sees
from indoubt.tester.net.endpoints import Endpoint
from indoubt.tester.net.pipes import MAX_MESSAGE_BYTES, Pipe
from indoubt.tester.net.tls import MaybeTls

# Neither gets silence: libpq has no read timeout to set, so every program would be accused of waiting for ever.
QUERY = CallType("database.query", frozenset({"disconnect"}), can_commit=False)
COMMIT = CallType("database.commit", frozenset({"disconnect", "conflict"}))


def own_host(table: str, number: int) -> str:
    """Where our own commands find a server, whatever address the agent has for it."""
    return f"{table}{number}.indoubt.test"


class ProxyBoundary(Boundary):
    """The first server of a kind also answers at that kind's usual port, on any host, and at its usual sockets."""

    NAMES_SERVICES = True
    SERVER: ClassVar[type[DatabaseServer]]
    SCHEME: ClassVar[re.Pattern[str]]  # of its URLs
    URL: ClassVar[str]
    PORTS: ClassVar[tuple[int, ...]]  # the usual one comes first
    SOCKETS: ClassVar[str]
    DATABASE: ClassVar[Any]  # one for each service of a run
    STATE: ClassVar[Any]  # of a database
    SESSION: ClassVar[Any]  # one for each connection

    @classmethod
    def read_table(cls, table: object, folder: Path) -> dict[str, DatabaseServer]:
        servers = read_named(cls.SERVER, cls.TABLE, table)
        return {name: normalise_server(server, f"{cls.TABLE}.{name}") for name, server in servers.items()}

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        endpoints = []
        for number, (name, server) in enumerate(contract.tables.get(cls.TABLE, {}).items()):
            addresses = [*filter(None, [server.address(cls.PORTS[0])]), (own_host(cls.TABLE, number), cls.PORTS[0])]
            sockets = [*filter(None, [server.socket])]
            if number == 0:
                addresses.append(("*", cls.PORTS[0]))
                sockets.append(cls.SOCKETS)
            variables = {} if server.env is None else {server.env: cls.usual_url(server.scheme, "{port}")}
            endpoints += [
                Endpoint(f"{cls.TABLE}.{name}", tuple(addresses), variables, has_tls=server.tls, is_chosen=True),
                Endpoint(f"{cls.TABLE}-{number}", is_for_probe=True, socket_files=tuple(sockets)),
            ]
        return Needs(endpoints=endpoints, has_storage=bool(endpoints))

    @classmethod
    def usual_url(cls, scheme: str | None, port: str | None = None) -> str:
        usual_scheme, _, rest = cls.URL.partition("://")
        return f"{scheme or usual_scheme}://{rest.format(port=port or cls.PORTS[0])}"

    @classmethod
    def entry_for_address(cls, host: str, port: int) -> dict[str, Any] | None:
        return {"host": f"{host}:{port}"} if port in cls.PORTS else None

    @classmethod
    def entry_for_socket(cls, path: str) -> dict[str, Any] | None:
        return {"socket": path} if fnmatchcase(path, cls.SOCKETS) else None

    @classmethod
    def entry_for_url(cls, url: str) -> dict[str, Any] | None:
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
        except ValueError:
            return None
        if not cls.SCHEME.fullmatch(parts.scheme):
            return None
        keys: dict[str, Any] = {"scheme": parts.scheme}
        if host and re.fullmatch(r"[\w.-]+", host):
            keys["host"] = f"{host}:{port or cls.PORTS[0]}"
        if parts.scheme == "rediss" or re.search(r"ssl(mode)?=(true|require|verify)", parts.query):
            keys["tls"] = True
        return keys

    def __init__(self, context: RunContext, state: Any) -> None:
        super().__init__(context, state)
        self.sessions: list[Any] = []
        self._repeats, self._is_polled = Repeats(context), False
        self.databases = {
            name: self.DATABASE(context, name, state.setdefault(name, self.STATE()))
            for name in context.contract.tables[self.TABLE]
        }

    def accept(self, endpoint: str, accepted: Accepted) -> Pipe:
        service = self._service_at(endpoint)
        session: Session = self.SESSION(self, service, accepted, self.databases[service])
        return session.pipe

    def keep_as_seed(self) -> Any:
        return {name: database.keep_as_seed() for name, database in self.databases.items()}

    def _service_at(self, endpoint: str) -> str:
        if endpoint.startswith(f"{self.TABLE}."):
            return endpoint.removeprefix(f"{self.TABLE}.")
        return str(list(self.context.contract.tables[self.TABLE])[int(endpoint.rpartition("-")[2])])

    def offer(self, session: Session, event: DatabaseQuery | DatabaseCommit | None) -> None:
        """Let the session's next step go on. With an event, it is a point at which a fault can strike."""
        is_point = event is not None and self._repeats.is_point(event.route)
        if event is not None:
            self._is_polled = not is_point
        if event is None or not is_point:
            with self.serving(session.service, session):
                if (response := session.go_on()) is not None:
                    session.deliver(response)
            return
        call_type = COMMIT if isinstance(event, DatabaseCommit) else QUERY
        self.submit(session.service, session, lambda: Call(call_type, event, session.service, session))

    def perform(self, call: Call, done: Done) -> None:
        response = None if call.request.pipe.is_closed else call.request.go_on()
        done(None if response is None else Answer(response))

    def is_polled_for_work(self) -> bool:
        return self._is_polled and self.context.contract.agent.enqueue is not None

    def end_worker(self) -> None:
        self._is_polled = False
        for session in list(self.sessions):
            if session.pipe.is_closed:
                session.close()

    def end_run(self) -> None:
        for session in list(self.sessions):
            session.close()

    def prepare_savepoint(self) -> bool:
        return not self.sessions  # of a helper, which outlives the workers


class Session:
    """One client's connection. It is the caller of each of its own steps, and takes them one at a time."""

    def __init__(self, boundary: ProxyBoundary, service: str, accepted: Accepted) -> None:
        self.boundary, self.context, self.service = boundary, boundary.context, service
        self.pipe = Pipe.over(self.context.reactor, accepted[0], self._receive)
        self.unread = bytearray()
        self.is_held = False  # a step is waiting for the engine
        self.tls = MaybeTls(None)
        self._is_reading = False
        boundary.sessions.append(self)

    def read_next(self) -> bool:
        """Take one step from `unread`. False if there is none yet."""
        raise NotImplementedError

    def go_on(self) -> bytes | None:
        """Have the server do the step that is held. Returns what the client is to get, or None if the session died."""
        raise NotImplementedError

    def close(self) -> None:
        self.pipe.close(reset=True)
        if self in self.boundary.sessions:
            self.boundary.sessions.remove(self)

    def hold(self, event: DatabaseQuery | DatabaseCommit | None) -> None:
        self.is_held = True
        self.boundary.offer(self, event)

    def send(self, data: bytes) -> None:
        self.pipe.send(self.tls.encode(data))

    def deliver(self, response: bytes) -> None:
        self.send(response)
        self.is_held = False
        self.read_all()

    def render(self, call: Call, sees: Sees, fault: Fault) -> AnyEvent | None:
        """For a conflict, which only a server with transactions has."""
        raise NotImplementedError

    def withhold(self, on_hangup: object) -> None:
        pass

    def disconnect(self) -> None:
        self.close()

    def reject(self) -> None:
        self.close()

    def give_up(self, what: str) -> None:
        self.context.report_unserved(self.service, f"the agent sent {self.service} {what}")
        self.close()

    def ask_for_tls(self) -> None:
        self.context.observations.wants_tls.add(self.service)
        self.give_up(f"a request for TLS. Add under [{self.boundary.TABLE}.{self.service}]:\n  tls = true")

    def read_all(self) -> None:
        if self._is_reading:  # a step that is answered at once comes back here
            return
        self._is_reading = True
        try:
            with self.boundary.serving(self.service, self):
                while not self.is_held and not self.pipe.is_closed and self.read_next():
                    pass
        finally:
            self._is_reading = False

    def note_hangup(self) -> None:
        self.close()

    def _receive(self, data: bytes) -> None:
        if not data:
            self.note_hangup()
            return
        try:
            self.unread += self.tls.decode(data)
            self.send(b"")
        except ssl.SSLError as error:
            self.give_up(f"a TLS handshake that failed ({error.reason}); it must trust the CA in SSL_CERT_FILE")
            return
        self.read_all()
        if len(self.unread) > MAX_MESSAGE_BYTES:
            self.give_up(f"a message over the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
