"""One client of PostgreSQL, and its backend. Each statement is a step, and so is each commit that changes anything."""

import base64
import errno
import os
import select
import signal
import struct
import time
from contextlib import suppress

from indoubt.history.events import AnyEvent, DatabaseCommit, DatabaseQuery
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.base import Accepted
from indoubt.tester.boundaries.data.names import is_frameworks_table
from indoubt.tester.boundaries.data.postgres import wire
from indoubt.tester.boundaries.data.postgres.changes import Transaction
from indoubt.tester.boundaries.data.postgres.database import Database
from indoubt.tester.boundaries.data.postgres.server import OWN_NAME
from indoubt.tester.boundaries.data.proxy import ProxyBoundary, Session
from indoubt.tester.boundaries.data.servers import PATIENCE_SECONDS, hand_over
from indoubt.tester.engine.calls import Call
from indoubt.tester.errors import UnservedError
from indoubt.tester.faults import Sees
from indoubt.tester.net.pipes import Pipe
from indoubt.tester.net.tls import MaybeTls
from indoubt.tester.sandbox.idleness import take_snapshot

_CLOCK = b"indoubt.clock"
_CHANGE, _GATE, _NO_SUCH_TABLE = b"IND01", b"IND02", b"42P01"
_ANSWERED, _ENDS_STEP = b"QSF", b"QSFHXdcf"
_MAX_STARTUP_BYTES = 10_000
_MAX_STEP_BYTES = 2**22
_LOOK_SECONDS = 0.0001
_CONFLICT = wire.error(b"40001", b"could not serialize access due to concurrent update")


class PostgresSession(Session):
    def __init__(self, boundary: ProxyBoundary, service: str, accepted: Accepted, database: Database) -> None:
        super().__init__(boundary, service, accepted)
        self._database, self._name = database, OWN_NAME
        self._server: Pipe | None = None
        self._backend: int | None = None
        self._replies = bytearray()
        self._was_refused_tls = False
        self._step: list[bytes] = []
        self._statements: dict[bytes, bytes] = {}
        self._owed = 0  # how many times the server has yet to say that it is ready
        self._is_asked = self._is_listening = False
        self._is_idle = True  # outside any transaction
        self._clock: bytes | None = None
        self._is_setting_clock = False
        self._transaction = Transaction()
        self._is_at_gate = self._is_conflicting = False
        self._commit_event: DatabaseCommit | None = None  # until the engine is told of it
        self._is_committing = False  # from then, until the client may hear the outcome

    @property
    def is_blocked(self) -> bool:
        return self._is_asked and not self._is_at_gate and not self.is_working

    @property
    def is_working(self) -> bool:
        """Whether a reply is on its way. A backend that waits for a lock sleeps with no timeout."""
        if not (self._is_asked or self._is_listening) or self._is_at_gate:
            return False
        return self._backend is None or take_snapshot(self._backend) is None

    def read_next(self) -> bool:
        if self._server is None:
            return self._read_opening()
        end, ends = 0, []
        while (found := wire.find_end(self.unread, end)) is not None:
            kind, end = self.unread[end], found
            ends.append(end)
            if kind in _ENDS_STEP or end > _MAX_STEP_BYTES:
                self._take_step(ends)
                return True
        return False

    def go_on(self) -> bytes | None:
        if self._is_committing:
            return self._commit()
        assert self._server is not None
        clock = self._read_clock()
        if self._is_idle and self._owed == 0 and clock != self._clock:
            self._clock, self._is_setting_clock = clock, True
            self._server.send(wire.set_config(_CLOCK, clock))
        self._owed += self._step[-1][0] in _ANSWERED
        self._is_asked, self._is_idle = True, False
        self._server.send(b"".join(self._step))
        return b""

    def deliver(self, response: bytes) -> None:
        self.is_held = self._is_committing = False
        self._pass_replies_on()
        self.read_all()

    def render(self, call: Call, sees: Sees, fault: Fault) -> AnyEvent | None:
        self._is_conflicting = True
        self._answer_gate(b"no\n")
        self.deliver(b"")
        return None

    def note_hangup(self) -> None:
        if self._was_refused_tls and self._server is None and not self.unread:
            self.ask_for_tls()
        self.close()

    def close(self) -> None:
        """Its locks are free when this returns, as they would be a moment after a real client died."""
        super().close()
        if self._server is None:
            return
        if self._backend is not None and not self._server.is_closed:
            with suppress(ProcessLookupError):
                os.kill(self._backend, signal.SIGTERM)
            if self._is_at_gate:
                self._answer_gate(b"no\n")
            while self._receive_now():
                self._end_if_at_gate()
        self._database.server.gate_of(self._backend or 0).unlink(missing_ok=True)
        self._server.close()

    def _read_opening(self) -> bool:
        if self.unread.startswith(b"\x16"):
            self.ask_for_tls()
            return False
        size = int.from_bytes(self.unread[:4])
        if len(self.unread) >= 4 and not 8 <= size <= _MAX_STARTUP_BYTES:
            self.give_up("something that is not PostgreSQL's protocol")
        if self.pipe.is_closed or len(self.unread) < max(size, 8):
            return False
        packet, code = bytes(self.unread[:size]), int.from_bytes(self.unread[4:8])
        del self.unread[:size]
        if code == wire.TLS_REQUEST and self._database.has_tls:
            self.send(b"S")
            self.tls = MaybeTls(self.context.tls)
        elif code in (wire.TLS_REQUEST, wire.GSS_REQUEST):
            self._was_refused_tls = code == wire.TLS_REQUEST
            self.send(b"N")
        elif code == wire.CANCEL_REQUEST:
            with self._database.server.connect() as connection:
                connection.sendall(packet)
                connection.recv(1)
            self.pipe.close()
        else:
            self._connect(code, wire.read_parameters(packet[8:]))
        return True

    def _connect(self, version: int, parameters: dict[bytes, bytes]) -> None:
        self._name = self._database.choose(parameters.get(b"database") or parameters.get(b"user", b""))
        self._clock = self._read_clock()
        parameters |= {b"user": OWN_NAME, b"database": self._name, _CLOCK: self._clock}
        if self.context.is_seeding:
            parameters[b"indoubt.is_seeding"] = b"on"
        connection = self._database.server.connect()
        self._descriptor = connection.fileno()
        self._server = Pipe.over(self.context.reactor, connection, self._receive_replies)
        self._server.send(wire.startup(version, parameters))
        self._owed, self._is_asked = 1, True

    def _read_clock(self) -> bytes:
        return b"%f seconds" % self.context.agents_offset()

    def _take_step(self, ends: list[int]) -> None:
        step, named = [], None
        for start, end in zip([0, *ends], ends, strict=False):
            kind, body = bytes(self.unread[start : start + 1]), bytes(self.unread[start + 5 : end])
            if kind == b"Q":
                named, body = wire.name_statement(body), wire.with_run_clock(body)
            elif kind == b"P" and body.count(b"\0") >= 2:
                name, sql, rest = body.split(b"\0", 2)
                self._statements[name], body = sql, b"\0".join([name, wire.with_run_clock(sql), rest])
            elif kind == b"B" and body.count(b"\0") >= 2:
                named = named or wire.name_statement(self._statements.get(body.split(b"\0", 2)[1], b""))
            step.append(wire.message(kind, body))
        del self.unread[: ends[-1]]
        self._step = step
        is_point = named is not None and not is_frameworks_table(named[1], frozenset())
        self.hold(DatabaseQuery(self.service, " ".join(named)) if named and is_point else None)

    def _receive_replies(self, data: bytes) -> None:
        self._replies += data
        if not self._is_committing:
            self._pass_replies_on()
        if not data:
            self._is_asked = self._is_listening = False
            self.pipe.send(then_close=True)

    def _pass_replies_on(self) -> None:
        passed, start = bytearray(), 0
        while not self._is_at_gate and (end := wire.find_end(self._replies, start)) is not None:
            passed += self._look_at(self._replies[start:end])
            start = end
        del self._replies[:start]
        self.send(bytes(passed))
        self._offer_commit()

    def _offer_commit(self) -> None:
        """A client may have sent its next statement ahead. That goes first, since the engine has been told of it."""
        if self._is_at_gate and self._commit_event is not None and not self.is_held:
            event, self._commit_event, self._is_committing = self._commit_event, None, True
            self.hold(event)

    def _look_at(self, reply: bytearray) -> bytes | bytearray:
        """Returns what the client is to get of it."""
        kind = bytes(reply[0:1])
        if self._is_setting_clock and kind in (b"V", b"Z"):
            self._is_setting_clock = kind != b"Z"
            return b""
        if kind == b"Z":
            self._owed -= 1
            self._is_asked, self._is_idle = self._owed > 0, reply[5:6] == b"I"
        elif kind == b"K":
            (self._backend,) = struct.unpack_from("!I", reply, 5)
            gate = self._database.server.gate_of(self._backend or 0)
            gate.unlink(missing_ok=True)
            os.mkfifo(gate, 0o600)
            hand_over(gate)
        elif kind == b"C" and reply[5:].startswith((b"RESET", b"DISCARD")):
            self._clock = None
        elif kind == b"C" and reply[5:].startswith(b"LISTEN"):
            self._is_listening = True
        elif kind == b"C" and reply[5:].startswith((b"CREATE DATABASE", b"DROP DATABASE")):
            self._database.note_other_databases()
        elif kind in (b"N", b"E"):
            return self._look_at_notice(reply, wire.read_fields(bytes(reply[5:])))
        return reply

    def _look_at_notice(self, reply: bytearray, fields: dict[bytes, bytes]) -> bytes | bytearray:
        code = fields.get(b"C")
        if code == _CHANGE:
            self._transaction.add(base64.b64decode(fields[b"M"]))
            return b""
        if code == _GATE:
            route = ", ".join(self._transaction.tables) or "the schema"
            self._is_at_gate = True
            self._commit_event = DatabaseCommit(self.service, route, can_conflict=not fields[b"M"].startswith(b"read"))
            return b""
        if reply[0:1] == b"N":
            return reply
        self._transaction = Transaction()
        if code == _NO_SUCH_TABLE:
            self.context.observations.lacks_tables.add(self.service)
        is_ours, self._is_conflicting = self._is_conflicting, False
        return _CONFLICT if is_ours else reply

    def _commit(self) -> bytes | None:
        """The replies wait until they are delivered."""
        transaction = self._transaction
        self._answer_gate(b"")
        while wire.find_end(self._replies) is None:
            if not self._receive_now():
                raise UnservedError("PostgreSQL stopped in the middle of a commit")
        if self._replies[0:1] != b"E":  # as a real conflict would be
            self._database.note_commit(transaction, self._name)
        return b""

    def _answer_gate(self, answer: bytes) -> None:
        self._is_at_gate, self._transaction = False, Transaction()
        while True:
            try:
                gate = os.open(self._database.server.gate_of(self._backend or 0), os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                # The backend has yet to open it, or has been cancelled and says so.
                if self._replies or self._wait_for_replies(0):
                    return
                time.sleep(_LOOK_SECONDS)
            else:
                with suppress(BrokenPipeError), open(gate, "wb") as pipe:
                    pipe.write(answer)
                return

    def _end_if_at_gate(self) -> None:
        is_there = _GATE in self._replies
        self._replies.clear()
        if is_there:
            self._answer_gate(b"no\n")

    def _receive_now(self) -> bool:
        """False at the end."""
        data = b""
        with suppress(ConnectionError):
            data = os.read(self._descriptor, 1 << 18) if self._wait_for_replies(PATIENCE_SECONDS) else b""
        self._replies += data
        return bool(data)

    def _wait_for_replies(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        return bool(poller.poll(seconds * 1000))
