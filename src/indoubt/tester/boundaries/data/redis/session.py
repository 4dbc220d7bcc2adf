"""One client of Redis. Each command is a step, and all of a MULTI is one commit."""

import time
from contextlib import suppress
from typing import Any

from indoubt.history.events import DatabaseCommit, DatabaseQuery
from indoubt.tester.boundaries.base import Accepted
from indoubt.tester.boundaries.data.names import key_pattern
from indoubt.tester.boundaries.data.proxy import ProxyBoundary, Session
from indoubt.tester.boundaries.data.redis import wire
from indoubt.tester.boundaries.data.redis.database import Database
from indoubt.tester.boundaries.data.redis.keys import as_name
from indoubt.tester.net.tls import MaybeTls

_SCRIPTS = (b"EVAL", b"EVALSHA", b"FCALL")
_ON_ALL_KEYS = (b"FLUSHDB", b"FLUSHALL")
_ON_THE_SERVER = (b"CONFIG SET", b"FUNCTION", b"ACL SET", b"SWAPDB", b"CLIENT PAUSE", b"CLIENT KILL", b"SHUTDOWN")
# Where each command that blocks has its timeout.
_TIMEOUTS = dict.fromkeys((b"BLPOP", b"BRPOP", b"BLMOVE", b"BRPOPLPUSH", b"BZPOPMIN", b"BZPOPMAX"), -1)
_TIMEOUTS |= {b"BLMPOP": 1, b"BZMPOP": 1}
_UNITS = {b"EXPIREAT": 1, b"EXAT": 1, b"PEXPIREAT": 1000, b"PXAT": 1000}


class RedisSession(Session):
    def __init__(self, boundary: ProxyBoundary, service: str, accepted: Accepted, database: Database) -> None:
        super().__init__(boundary, service, accepted)
        self._database, self._link = database, database.server.connect()
        self.tls = MaybeTls(self.context.tls)
        self._words: list[bytes] = []
        self._keys: list[bytes] = []
        self._writes = False
        self._number = 0  # of its database
        self._queued: list[tuple[str | None, bool, list[bytes]]] | None = None  # in a MULTI
        self._is_listening = False
        self.is_blocked = False

    def read_next(self) -> bool:
        if self.is_blocked:
            return False
        if self.unread.startswith(b"\x16\x03"):
            self.ask_for_tls()
            return False
        try:
            words, end = wire.read_command(self.unread)
        except wire.IncompleteError:
            return False
        except ValueError:
            self.give_up("something that is not Redis's protocol")
            return False
        del self.unread[:end]
        if words:
            self._words = [words[0].upper(), *words[1:]]
            self.hold(self._describe())
        return True

    def go_on(self) -> bytes | None:
        database, words = self._database, self._words
        database.pass_time()
        if words[0] == b"TIME" and self._queued is None:
            return wire.encode(*divmod(round((time.time() + self.context.agents_offset()) * 1e6), 10**6))
        self._note_command(words)
        timeout = None if self._queued is not None else self._take_timeout(words)
        client = None if timeout is None else self._ask([b"CLIENT", b"ID"])[0]
        self._link.socket.sendall(wire.encode(*self._translate(words)))
        if timeout is None and not self._is_listening:
            reply = self._read_reply()
        else:
            database.server.ask_all([("PING",)])
            database.server.ask_all([("PING",)])  # the first may have been answered in the same round
            reply = self._read_waiting()
        if timeout is not None and not reply:
            self.is_blocked = True
            if timeout:
                self.context.clock.set_timer(self._timer, timeout, lambda: self._time_out(client))
        if self._writes or words[0] == b"PUBLISH":
            database.server.touched.update((self._number, key) for key in self._keys)
            self._spread()
        return reply

    def pass_on_waiting(self) -> None:
        """What another client's command has caused for this one."""
        if (self.is_blocked or self._is_listening) and (data := self._read_waiting()):
            self.context.clock.remove_timer(self._timer)
            self.is_blocked = False
            self.send(data)
            if self.unread:  # not from here, which is inside another client's call
                self.context.clock.set_timer(self._timer, 0, self.read_all)

    def close(self) -> None:
        super().close()
        self.context.clock.remove_timer(self._timer)
        self._link.socket.close()
        if self.is_blocked:  # or it might yet be given a job
            self.is_blocked = False
            self._database.server.ask("PING")

    @property
    def _timer(self) -> str:
        return f"redis {id(self)}"

    def _describe(self) -> DatabaseQuery | DatabaseCommit | None:
        name, server = self._words[0], self._database.server
        keys = server.ask("COMMAND", "GETKEYS", *self._words)
        self._keys = keys if isinstance(keys, list) else []
        self._writes = name in _SCRIPTS or name == b"XGROUP" or b"write" in server.flags_of(name)
        if any(b"\x06\x16" in key for key in self._keys) or (name == b"LPUSH" and b'"delivery_tag"' in self._words[-1]):
            self._database.state.queues.update(key.partition(b"\x06\x16")[0] for key in self._keys)
        # A queue's own bookkeeping has gaps that its users cannot mend, so no fault strikes there.
        own = [key for key in self._keys if not self._database.is_frameworks(key)]
        self.context.observations.has_queue_library |= len(own) < len(self._keys)
        route = f"{as_name(name)} {key_pattern(as_name(own[0]))}" if own else None
        if name == b"MULTI":
            self._queued = []
        elif name in (b"EXEC", b"DISCARD") and self._queued is not None:
            queued, self._queued = self._queued if name == b"EXEC" else [], None
            self._writes = any(writes for _, writes, _ in queued)
            self._keys = [key for _, writes, keys in queued if writes for key in keys]
            route = next((route for route, writes, _ in queued if route and writes == self._writes), None)
        elif self._queued is not None:
            self._queued.append((route, self._writes, self._keys))
            route, self._writes = None, False
        if route is None:
            return None
        if self._writes:
            return DatabaseCommit(self.service, route, is_command=True)
        return DatabaseQuery(self.service, route)

    def _note_command(self, words: list[bytes]) -> None:
        database, start = self._database, b" ".join(words[:2]).upper()
        if words[0] == b"SELECT" and words[-1].isdigit():
            self._number = int(words[-1])
        elif words[0].endswith(b"SUBSCRIBE") or words[0] == b"MONITOR":
            self._is_listening = True
        elif words[0] in _ON_ALL_KEYS:
            database.touch_all()
        elif start == b"SCRIPT LOAD" or (words[0] == b"EVAL" and words[1:]):
            database.state.scripts.add(words[-1] if words[0] == b"SCRIPT" else words[1])
        elif start.startswith(_ON_THE_SERVER):
            database.server.is_spoiled = True

    def _translate(self, words: list[bytes]) -> list[bytes]:
        """Any login is accepted, and a moment on the agent's clock becomes one on the server's."""
        options = [word.upper() if len(word) < 10 else b"" for word in words]
        if words[0] == b"AUTH":
            return [b"AUTH", b"default", b"any"]
        if words[0] == b"HELLO" and b"AUTH" in options:
            return [*words[: options.index(b"AUTH")], *words[options.index(b"AUTH") + 3 :]]
        moments = {2: _UNITS[words[0]]} if words[0] in _UNITS else {}
        if words[0] in (b"SET", b"GETEX"):
            first = 3 if words[0] == b"SET" else 2
            moments = {at + 1: _UNITS[option] for at, option in enumerate(options) if at >= first and option in _UNITS}
        for at, unit in moments.items():
            with suppress(ValueError, IndexError):
                words[at] = b"%d" % round(int(words[at]) - self.context.agents_offset() * unit)
        return words

    def _take_timeout(self, words: list[bytes]) -> float | None:
        """The server waits for ever, and the run's clock ends the wait."""
        at, unit = _TIMEOUTS.get(words[0]), 1.0
        if words[0] in (b"XREAD", b"XREADGROUP") and b"BLOCK" in (options := [word.upper() for word in words]):
            at, unit = options.index(b"BLOCK") + 1, 0.001
        with suppress(ValueError, IndexError):
            if at is not None and (seconds := float(words[at]) * unit) >= 0:
                words[at] = b"0"
                return seconds
        return None

    def _time_out(self, client: Any) -> None:
        with self.boundary.serving(self.service, self):
            self._database.server.ask("CLIENT", "UNBLOCK", client, "TIMEOUT")
            self.send(self._link.read()[1])
            self.is_blocked = False
            self.read_all()

    def _spread(self) -> None:
        self._database.read_changes()
        for session in list(self.boundary.sessions):
            if session is not self:
                session.pass_on_waiting()

    def _ask(self, words: list[bytes]) -> tuple[Any, bytes]:
        self._link.socket.sendall(wire.encode(*words))
        return self._link.read()

    def _read_reply(self) -> bytes:
        """With whatever is pushed before it."""
        value, data = self._link.read()
        while isinstance(value, wire.Push):
            value, more = self._link.read()
            data += more
        return data

    def _read_waiting(self) -> bytes:
        data = b""
        while self._link.has_more():
            data += self._link.read()[1]
        return data
