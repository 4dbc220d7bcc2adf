"""Redis, for any client, and the queues that are kept in it."""

import re

from indoubt.tester.boundaries.data.boundary import check_row_effect
from indoubt.tester.boundaries.data.proxy import COMMIT, QUERY, ProxyBoundary
from indoubt.tester.boundaries.data.redis.database import Database, DatabaseState
from indoubt.tester.boundaries.data.redis.session import RedisSession
from indoubt.tester.boundaries.data.server_table import DatabaseServer
from indoubt.tester.contract.model import Effect


class RedisBoundary(ProxyBoundary):
    TABLE = "redis"
    TABLE_TYPE = dict[str, DatabaseServer]
    EFFECT_KEY = "redis_key"
    CALL_TYPES = (QUERY, COMMIT)
    SERVER = DatabaseServer
    SCHEME = re.compile(r"rediss?|valkeys?")
    URL = "redis://127.0.0.1:{port}/0"
    PORTS = (6379, 6380)
    SOCKETS = "*/redis*.sock"
    DATABASE, STATE, SESSION = Database, DatabaseState, RedisSession

    @classmethod
    def read_effect(cls, effect: Effect, place: str) -> Effect:
        return check_row_effect(effect, place)

    def is_polled_for_work(self) -> bool:
        return super().is_polled_for_work() or any(session.is_blocked for session in self.sessions)

    def find_redelivery(self) -> float | None:
        if self.context.contract.agent.enqueue is None:  # the agent is then more than the queue's worker
            return None
        waits = (database.find_redelivery() for database in self.databases.values())
        return max((seconds for seconds in waits if seconds is not None), default=None)

    def has_failed_job(self) -> bool:
        return any(database.has_failed_job() for database in self.databases.values())
