"""One of the contract's PostgreSQL services, during one run."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import cast

from indoubt.tester.boundaries.base import RunContext
from indoubt.tester.boundaries.data.postgres.changes import Transaction, describe_rows
from indoubt.tester.boundaries.data.postgres.data_folder import FileChange
from indoubt.tester.boundaries.data.postgres.server import OWN_NAME, Postgres
from indoubt.tester.boundaries.data.rows import net_changes


@dataclass
class DatabaseState:
    digest: int = 0  # of its rows and its schema. It does not depend on the order of the commits
    has_other_databases: bool = False
    files: list[FileChange] = field(default_factory=list, compare=False)  # as of the last savepoint


class Database:
    def __init__(self, context: RunContext, service: str, state: DatabaseState) -> None:
        self._context, self._service, self._state = context, service, state
        self.has_tls = bool(context.contract.tables["postgres"][service].tls)
        self._has_changed = False

    @cached_property
    def server(self) -> Postgres:
        context = self._context
        borrowed = context.servers.borrow(self._service, partial(Postgres, context.servers, self._service))
        server = context.cleanup.enter_context(borrowed)
        context.cleanup.callback(server.end_run)
        server.begin_run(self._state.files)
        return server

    def choose(self, asked: bytes) -> bytes:
        """Every name leads to the one database, unless the agent has made another by that name."""
        if not self._state.has_other_databases:
            return OWN_NAME
        names = self.server.ask(OWN_NAME, "SELECT json_agg(datname) FROM pg_database WHERE NOT datistemplate")
        return asked if asked.decode(errors="replace") in cast(list[str], names) else OWN_NAME

    def note_other_databases(self) -> None:
        self._state.has_other_databases = self._has_changed = True
        self._state.digest += 1

    def note_commit(self, transaction: Transaction, name: bytes) -> None:
        context, self._has_changed = self._context, True
        self._state.digest += transaction.digest
        if not context.is_seeding:
            described = describe_rows(transaction, self.server, name, context.servers.shapes)
            own = (change for change, others in described if not context.rows().is_frameworks(change.table, others))
            context.rows().record(self._service, net_changes(own))

    def save(self) -> None:
        if self._has_changed:
            self._state.files, self._has_changed = self.server.save(), False

    def keep_as_seed(self) -> DatabaseState:
        if "server" in vars(self):  # it has been used
            self.server.keep_as_seed()
        return DatabaseState(has_other_databases=self._state.has_other_databases)
