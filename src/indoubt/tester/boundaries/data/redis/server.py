"""One Redis server of a check's own. It lives from run to run, and the keys that a run has changed are put back."""

import shutil
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from indoubt.tester.boundaries.data.redis import wire
from indoubt.tester.boundaries.data.servers import PATIENCE_SECONDS, ServerProcess, Servers
from indoubt.tester.errors import CannotStartError, UnservedError

Key = tuple[int, bytes]  # with the number of its database

_HOW_TO_INSTALL = "Redis's server is not installed. On Debian or Ubuntu, run: sudo apt-get install redis-server"
_OPTIONS = ("--port", "0", "--unixsocket", "socket", "--save", "", "--notify-keyspace-events", "KA")
_COMMANDS_AT_ONCE = 500
_READ_KEY = """
local kind = redis.call('TYPE', KEYS[1]).ok
local read = ({string = {'GET'}, hash = {'HGETALL'}, list = {'LRANGE', 0, -1}, set = {'SMEMBERS'},
    zset = {'ZRANGE', 0, -1, 'WITHSCORES'}, stream = {'XRANGE', '-', '+'}})[kind]
local content = read and redis.call(read[1], KEYS[1], unpack(read, 2))
return {kind, redis.call('DUMP', KEYS[1]), redis.call('PTTL', KEYS[1]), content or false}
"""
# What a stream's consumers hold has been idle for that much longer.
_AGE_STREAM = """
for _, group in ipairs(redis.call('XINFO', 'GROUPS', KEYS[1])) do
    for _, held in ipairs(redis.call('XPENDING', KEYS[1], group[2], '-', '+', 1000000)) do
        redis.call('XCLAIM', KEYS[1], group[2], held[2], 0, held[1], 'IDLE', held[3] + ARGV[1], 'JUSTID')
    end
end
"""


@dataclass(frozen=True)
class Value:
    dump: bytes
    kind: bytes = field(compare=False)
    content: Any = field(compare=False)
    expires: float | None = field(compare=False)  # on the run's clock
    expiry_second: int | None = None


class Link:
    """A connection on which we wait for each reply."""

    def __init__(self, path: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE_SECONDS)
        self._unread = bytearray()
        try:
            self.socket.connect(path)
        except OSError:
            self.socket.close()
            raise

    def read(self) -> tuple[Any, bytes]:
        """The next value, and its bytes."""
        while True:
            try:
                value, end = wire.read_value(self._unread)
            except wire.IncompleteError:
                self._wait()
            else:
                raw = bytes(self._unread[:end])
                del self._unread[:end]
                return value, raw

    def has_more(self) -> bool:
        self.socket.setblocking(False)
        with suppress(OSError):
            while data := self.socket.recv(1 << 20):
                self._unread += data
        self.socket.settimeout(PATIENCE_SECONDS)
        return bool(self._unread)

    def _wait(self) -> None:
        data = b""
        with suppress(OSError):
            data = self.socket.recv(1 << 20)
        if not data:
            raise UnservedError("Redis stopped answering")
        self._unread += data
        if len(self._unread) > 1 << 16:  # or a long value would be parsed again for each of its parts
            self.has_more()


class Redis:
    def __init__(self, servers: Servers, service: str) -> None:
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if program is None:
            raise CannotStartError(_HOW_TO_INSTALL)
        self.is_spoiled = False
        self.process = ServerProcess(servers.new_folder())
        self.process.start([program, *_OPTIONS])
        self.process.wait_until(self._connect_control)
        self.touched: set[Key] = set()  # since they were last read
        self.stale: set[Key] = set(servers.seeds.get(service, ()))  # not as the seed has them
        self._flags: dict[bytes, list[bytes]] = {}
        self.ask_all([("HELLO", 3), ("PSUBSCRIBE", "__keyspace@*__:*"), ("PING",)], replies=2)

    def connect(self) -> Link:
        return Link(str(self.process.folder / "socket"))

    def ask(self, *words: bytes | str | int) -> Any:
        return self.ask_all([words])[0]

    def ask_all(self, commands: list[tuple[bytes | str | int, ...]], replies: int | None = None) -> list[Any]:
        """Once it returns, the server has sent all that earlier commands, on any connection, have caused."""
        answers: list[Any] = []
        for start in range(0, len(commands), _COMMANDS_AT_ONCE):
            part = commands[start : start + _COMMANDS_AT_ONCE]
            self._control.socket.sendall(b"".join(wire.encode(*words) for words in part))
            while len(answers) < (replies or start + len(part)):
                value, _ = self._control.read()
                if not isinstance(value, wire.Push):
                    answers.append(value)
                elif value[0] == b"pmessage":
                    database, _, name = value[2].removeprefix(b"__keyspace@").partition(b"__:")
                    self.touched.add((int(database), name))
        return answers

    def flags_of(self, name: bytes) -> list[bytes]:
        if name not in self._flags:
            described = self.ask("COMMAND", "INFO", name)[0]
            self._flags[name] = described[2] if described else []
        return self._flags[name]

    def read_keys(self, keys: list[Key], now: float) -> list[Value | None]:
        values: list[Value | None] = []
        for kind, dump, milliseconds, content in self._on_each(keys, lambda key: ("EVAL", _READ_KEY, 1, key[1])):
            expires = now + milliseconds / 1000 if milliseconds >= 0 else None
            values.append(dump and Value(dump, kind, content, expires, expires and round(expires)))
        return values

    def write_keys(self, values: dict[Key, Value | None], now: float) -> None:
        def restore(key: Key) -> tuple[bytes | str | int, ...]:
            value = values[key]
            if value is None or (value.expires is not None and value.expires <= now):
                return "DEL", key[1]
            return "RESTORE", key[1], _milliseconds_left(value, now), value.dump, "REPLACE"

        self._on_each(values, restore)

    def pass_time(self, values: dict[Key, Value], now: float, seconds: float) -> None:
        """For the keys that expire, and the streams."""
        expiring = [key for key, value in values.items() if value.expires is not None]
        self._on_each(expiring, lambda key: ("PEXPIRE", key[1], _milliseconds_left(values[key], now, least=0)))
        streams = [key for key, value in values.items() if value.kind == b"stream"]
        self._on_each(streams, lambda key: ("EVAL", _AGE_STREAM, 1, key[1], round(seconds * 1000)))

    def _on_each(self, keys: Iterable[Key], command: Any) -> list[Any]:
        return self.ask_all([each for key in keys for each in (("SELECT", key[0]), command(key))])[1::2]

    def _connect_control(self) -> bool:
        with suppress(FileNotFoundError, ConnectionRefusedError):
            self._control = self.connect()
            return True
        return False


def _milliseconds_left(value: Value, now: float, least: int = 1) -> int:
    return 0 if value.expires is None else max(least, round((value.expires - now) * 1000))
