"""Records the rows that a run's commits change, in any database, as effects."""

import sqlite3
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from indoubt.common.inputs import InputError, convert_table
from indoubt.history.events import Commit, RowWrite, Undo
from indoubt.history.schedule import as_text
from indoubt.tester.boundaries.base import Boundary, Needs, RunContext
from indoubt.tester.boundaries.data.names import is_frameworks_table, key_pattern, matches_any, sounds_like_state
from indoubt.tester.boundaries.data.row_effects import Made, RowEffects, RowState, Table, Undone
from indoubt.tester.boundaries.data.rows import RowChange
from indoubt.tester.boundaries.data.sqlite import SqliteCopies
from indoubt.tester.boundaries.learning import ObservedWrite
from indoubt.tester.boundaries.payload import digest
from indoubt.tester.contract.model import Command, Contract, Effect
from indoubt.tester.errors import UnservedError

_NOT_FOR_ROWS = (
    *("lookup", "key_argument", "key_lifetime", "reply", "lookup_reply", "status"),
    *("settle", "max_attempts", "undoes"),
)


class Data(Struct, frozen=True, kw_only=True):
    seed: Command = None
    state: Annotated[tuple[str, ...], Meta(examples=['["sent", "cache_*"]'])] = ()


@dataclass
class DataState:
    # The databases themselves are in the pruning key, and the checker knows which effects stand.
    rows: RowState = field(default_factory=RowState, compare=False)


def data_of(contract: Contract) -> Data:
    data: Data = contract.tables.get(DataBoundary.TABLE, Data())
    return data


def check_row_effect(effect: Effect, place: str) -> Effect:
    for key in _NOT_FOR_ROWS:
        if getattr(effect, key) is not None:
            raise InputError(f"{place}.{key}: the database itself answers for its rows; remove it")
    return effect


class DataBoundary(Boundary):
    """Every run has one. It watches SQLite's files itself, and the boundaries of the servers tell it of the rest."""

    TABLE = "data"
    TABLE_TYPE = Data
    EFFECT_KEY = "table"

    @classmethod
    def read_table(cls, table: object, folder: Path) -> Data:
        return convert_table(Data, table, cls.TABLE)

    @classmethod
    def read_effect(cls, effect: Effect, place: str) -> Effect:
        return check_row_effect(effect, place)

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        return Needs(is_always_served=True)

    @classmethod
    def new_state(cls) -> DataState:
        return DataState()

    def __init__(self, context: RunContext, state: DataState) -> None:
        super().__init__(context, state)
        self._effects = RowEffects(state.rows, context.calibration.rows)
        self._tables: dict[tuple[str, bool], Table] = {}
        self._files: dict[str, SqliteCopies] = {}
        self._changed_files: set[str] = set()

    def record(self, service: str, changes: Sequence[RowChange], *, is_redis: bool = False) -> None:
        """One transaction's."""
        if not changes or self.context.is_seeding:
            return
        transaction = [(self._find_table(change.table, is_redis=is_redis), change) for change in changes]
        self.context.observations.transactions.append(transaction)
        for outcome in self._effects.apply(transaction):
            if isinstance(outcome, Undone):
                self.context.journal.record(Undo(outcome.id), service)
            else:
                self._record_effect(service, outcome)

    def note_sqlite_commit(self, path: str) -> None:
        """Call just before it is made."""
        context, name = self.context, self.context.workspace.describe(path)
        if context.is_seeding or name in context.calibration.frameworks_files:
            return
        if path in self._files:
            self._read_file(path)
        else:
            folder = context.cleanup.enter_context(tempfile.TemporaryDirectory(dir=context.workspace.own_folder))
            copies = SqliteCopies(context.workspace.our_path(path), Path(folder))
            self._files[path] = context.cleanup.enter_context(closing(copies))
        self._changed_files.add(path)

    def read_sqlite_commits(self, is_locked: Callable[[str], bool]) -> None:
        """While a file is locked, its commit may have yet to end."""
        for path in sorted(self._changed_files):
            self._read_file(path)
            if not is_locked(path):
                self._changed_files.remove(path)

    def note_lost_machine(self) -> None:
        self._changed_files.update(self._files)

    def end_run(self) -> None:
        quiet = (path for path, copies in self._files.items() if not copies.has_own_tables)
        self.context.observations.frameworks_files.update(map(self.context.workspace.describe, quiet))

    def is_frameworks(self, table: str, others: frozenset[str]) -> bool:
        return is_frameworks_table(table, others) and self._find_table(table, is_redis=False).effect is None

    def is_declared_key(self, key: str) -> bool:
        return self._find_table(key, is_redis=True).effect is not None

    def _read_file(self, path: str) -> None:
        name = self.context.workspace.describe(path)
        name = Path(name).name if name.startswith("/") else name
        with self.serving(name):
            try:
                changes = self._files[path].find_changes(self.is_frameworks)
            except sqlite3.Error as error:
                raise UnservedError(f"the rows of {name} could not be read: {error}") from None
            self.record(name, changes)

    def _find_table(self, table: str, *, is_redis: bool) -> Table:
        if (table, is_redis) not in self._tables:
            self._tables[table, is_redis] = self._classify(table, is_redis=is_redis)
        return self._tables[table, is_redis]

    def _classify(self, table: str, *, is_redis: bool) -> Table:
        spellings = [table] if is_redis or "." in table else [table, f"public.{table}"]
        for name, effect in self.context.contract.effects.items():
            pattern = effect.redis_key if is_redis else effect.table
            if pattern is not None and any(matches_any(each, (pattern,)) for each in spellings):
                return Table(pattern, name, effect, is_redis=is_redis)
        route = key_pattern(table) if is_redis else table
        is_state = any(matches_any(each, data_of(self.context.contract).state) for each in spellings)
        return Table(route, route, None, is_state, is_redis)

    @cached_property
    def _counts_undeclared(self) -> bool:
        """With no effect declared, a table is one for `init`, and where there is nothing else to test."""
        contract = self.context.contract
        has_only_databases = set(contract.owners.values()) <= {"postgres", "redis"} and contract.workflow is None
        return not contract.effects and bool(self.context.substitutes or has_only_databases)

    def _record_effect(self, service: str, made: Made) -> None:
        context, table = self.context, made.table
        event = RowWrite(service, table.route, "undeclared_write", change=made.change, is_redis=table.is_redis)
        event.digest = digest(made.identity)
        is_guessed = self._counts_undeclared and not sounds_like_state(table.route, has_other_effects=False)
        if table.effect is not None or is_guessed:
            event.role, event.effects, event.identity = "write", [table.name], made.identity
            asked = context.contract.expected_fields.get(table.name, ())
            event.details = {name: as_text(made.row[name]) for name in asked if name in made.row}
        event.payload = made.row if context.keeps_payloads else None
        if context.substitutes and made.change == "insert":  # from which `init` drafts an identity
            context.observations.writes.append(ObservedWrite(table.name, dict(made.row), None, event))
        context.journal.record(event, service)
        context.journal.record(Commit(event.seq, made.id), service)
