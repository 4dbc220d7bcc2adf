"""One of the contract's Redis services, during one run: its keys, their expiry on the run's clock, and its queues."""

from dataclasses import dataclass, field
from functools import cached_property, partial

from indoubt.tester.boundaries.base import RunContext
from indoubt.tester.boundaries.data.names import is_frameworks_key
from indoubt.tester.boundaries.data.redis.keys import as_name, find_changes
from indoubt.tester.boundaries.data.redis.server import Key, Redis, Value
from indoubt.tester.boundaries.data.rows import RowChange

_FAILURES = (b"rq:failed:", b"arq:failed")
_TAKEN_JOBS = b"rq:wip:"  # each scored with the time at which RQ gives its worker up for dead


@dataclass
class DatabaseState:
    changed: dict[Key, Value | None] = field(default_factory=dict)  # from the seed
    scripts: set[bytes] = field(default_factory=set)
    queues: set[bytes] = field(default_factory=set)  # Celery's, whatever their names


class Database:
    def __init__(self, context: RunContext, service: str, state: DatabaseState) -> None:
        self._context, self._service, self.state = context, service, state
        self._seed: dict[Key, Value] = context.servers.seeds.get(service, {})
        self._skipped = context.clock.skipped
        self._timed: dict[Key, Value] = {}

    @cached_property
    def server(self) -> Redis:
        context = self._context
        server = context.cleanup.enter_context(
            context.servers.borrow(self._service, partial(Redis, context.servers, self._service))
        )
        server.ask_all([("SCRIPT", "FLUSH"), *(("SCRIPT", "LOAD", each) for each in self.state.scripts)])
        keys = {*server.stale, *server.touched, *self.state.changed}
        values = {key: self._find(key) for key in keys}
        server.write_keys(values, context.clock.now())
        self._timed = {key: value for key, value in values.items() if value is not None and _is_timed(value)}
        server.ask("PING")
        server.touched.clear()
        server.stale = {*self.state.changed, *self._timed}
        self._skipped = context.clock.skipped
        return server

    def is_frameworks(self, name: bytes) -> bool:
        is_queue = name.partition(b"\x06\x16")[0] in self.state.queues  # Celery adds a priority after those bytes
        key = as_name(name)
        return (is_queue or is_frameworks_key(key)) and not self._context.rows().is_declared_key(key)

    def pass_time(self) -> None:
        clock, server = self._context.clock, self.server
        if clock.skipped != self._skipped and self._timed:
            server.pass_time(self._timed, clock.now(), clock.skipped - self._skipped)
            self.read_changes(is_expiry=True)
        self._skipped = clock.skipped

    def touch_all(self) -> None:
        self.server.touched.update(self._seed, self.state.changed)

    def read_changes(self, *, is_expiry: bool = False) -> None:
        server = self.server
        server.ask("PING")
        keys = sorted(server.touched)
        changes: list[RowChange] = []
        server.touched.clear()
        for key, new in zip(keys, server.read_keys(keys, self._context.clock.now()), strict=True):
            # An effect that has expired has still happened.
            if not self.is_frameworks(key[1]) and not is_expiry:
                changes += find_changes(as_name(key[1]), self._find(key), new)
            self.state.changed[key] = new
            self._timed.pop(key, None)
            if new is not None and _is_timed(new):
                self._timed[key] = new
        server.stale.update(keys)
        self._context.rows().record(self._service, changes, is_redis=True)

    def keep_as_seed(self) -> DatabaseState:
        if self.state.changed:
            values = {key: self._find(key) for key in (*self._seed, *self.state.changed)}
            seed = self._context.servers.seeds[self._service] = {key: each for key, each in values.items() if each}
            self._context.servers.seed_bytes[self._service] = sum(len(value.dump) for value in seed.values())
        return DatabaseState(queues=self.state.queues)

    def has_failed_job(self) -> bool:
        for (_, name), value in self.state.changed.items():
            is_result = value is not None and name.startswith(b"celery-task-meta-") and b'"FAILURE"' in value.content
            if is_result or (value is not None and name.startswith(_FAILURES)):
                return True
        return False

    def find_redelivery(self) -> float | None:
        """In how many seconds RQ will take back the last job that a worker has taken."""
        taken = (value for (_, name), value in self.state.changed.items() if value and name.startswith(_TAKEN_JOBS))
        ends = [float(score) for value in taken for score in value.content[1::2] if score != b"inf"]
        return max(0.0, max(ends) + 1 - self._context.unix_time()) if ends else None

    def _find(self, key: Key) -> Value | None:
        return self.state.changed[key] if key in self.state.changed else self._seed.get(key)


def _is_timed(value: Value) -> bool:
    return value.expires is not None or value.kind == b"stream"
