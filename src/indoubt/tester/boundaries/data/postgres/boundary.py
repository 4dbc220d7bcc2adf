"""PostgreSQL, for any driver. The rows that its commits change are effects."""

import re
from pathlib import Path
from typing import Any

from indoubt.common.inputs import at, suggest
from indoubt.tester.boundaries.data.postgres.database import Database, DatabaseState
from indoubt.tester.boundaries.data.postgres.session import PostgresSession
from indoubt.tester.boundaries.data.proxy import COMMIT, QUERY, ProxyBoundary
from indoubt.tester.boundaries.data.server_table import DatabaseServer, PostgresServer
from indoubt.tester.contract.values import is_inside


class PostgresBoundary(ProxyBoundary):
    TABLE = "postgres"
    TABLE_TYPE = dict[str, PostgresServer]
    CALL_TYPES = (QUERY, COMMIT)
    SERVER = PostgresServer
    SCHEME = re.compile(r"postgres(ql)?(\+\w+)?")
    URL = "postgresql://postgres:stand-in@127.0.0.1:{port}/postgres"
    PORTS = (5432, 5433, 5434, 6432, 6543, 54322)
    SOCKETS = "*/.s.PGSQL.*"
    DATABASE, STATE, SESSION = Database, DatabaseState, PostgresSession

    @classmethod
    def read_table(cls, table: object, folder: Path) -> dict[str, DatabaseServer]:
        servers = super().read_table(table, folder)
        for name, server in servers.items():
            with at(f"postgres.{name}.schema"):
                find_schema_files(server, folder)
        return servers

    def owes_reply(self) -> bool:
        return any(session.is_working for session in self.sessions)

    def has_blocked_caller(self) -> bool:
        return any(session.is_blocked for session in self.sessions)

    def prepare_savepoint(self) -> bool:
        if not super().prepare_savepoint():
            return False
        for database in self.databases.values():
            database.save()
        return True


def find_schema_files(server: Any, folder: Path) -> list[str]:
    """In the order given, and by number among those that one pattern matches. Raises ValueError."""
    files = []
    for pattern in server.schema:
        if not is_inside(pattern):
            raise ValueError(f'{pattern!r} must be inside the contract\'s folder, like "schema.sql"')
        found = [str(path.relative_to(folder)) for path in folder.glob(pattern) if path.is_file()]
        if not found:
            beside = (str(path.relative_to(folder)) for each in ("*.sql", "*/*.sql") for path in folder.glob(each))
            raise ValueError(f"{pattern!r} matches no file; {suggest(pattern, beside)}")
        files += sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return files
