"""Holds each change to a file, and each request for a lock, until the engine lets it go."""

import errno
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from indoubt.history.events import DatabaseCommit, FileChange, FileLock, FileWrite, is_request
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.base import Boundary, Done, Needs, RunContext
from indoubt.tester.boundaries.files.operations import Operation, Operations
from indoubt.tester.boundaries.files.sqlite import Databases
from indoubt.tester.boundaries.files.states import FileStates
from indoubt.tester.boundaries.files.unsynced import Unsynced
from indoubt.tester.contract.model import Contract, Workflow
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.faults import CallType, Sees
from indoubt.tester.sandbox.supervisor import Trap

MAX_FILE_POINTS = 2_000  # for one worker
MAX_WRITES_IN_A_ROW = 16  # to one file. Any more only make a half-written file longer
_RETRIES_OF_A_FLUSH = 3
_DEFERRED = Operation("lock", "")

FILE_WRITE = CallType("file.write", frozenset({"full_disk"}), is_request=False, can_commit=False, is_local=True)
FILE_LOCK = CallType("file.lock", frozenset(), is_request=False, can_commit=False, is_local=True)


@dataclass
class FileCaller:
    """A thread that is held in a system call."""

    trap: Trap
    operation: Operation
    boundary: FilesBoundary

    def deliver(self, response: int | None) -> None:
        """With None, the call stays held."""
        if response is not None:
            self.boundary.held_threads.discard(self.trap.pid)
            self.trap.answer(response)

    def render(self, call: Call, sees: Sees, fault: Fault) -> None:
        self.boundary.note_full_disk(self.operation.path)
        self.deliver(errno.ENOSPC)

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        pass

    def disconnect(self) -> None:
        """Its worker has been killed, and the call must not be made."""

    def reject(self) -> None:
        self.deliver(errno.EIO)


class FilesBoundary(Boundary):
    """Every run has one."""

    TABLE = "files"
    CALL_TYPES = (FILE_WRITE, FILE_LOCK)

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        return Needs(is_always_served=True)

    def __init__(self, context: RunContext, state: object) -> None:
        super().__init__(context, state)
        self.arrived: deque[FileCaller] = deque()
        self.held_threads: set[int] = set()
        self.can_lose_machine = False
        self._full: list[tuple[str, int]] = []  # for each write that is yet to fail: its file, and the events so far
        # The tester has that one open too, and would wait for ever for a worker that is held with its lock.
        ledger = (context.contract.workflow or Workflow()).ledger
        own = [ledger.replace("{run_id}", context.run_id).removeprefix("./") + "*"] if ledger else []
        self._operations = Operations(context.workspace, [*context.contract.agent.ignore_writes, *own])
        self.end_worker()

    def is_jobs_file(self, path: str) -> bool:
        return self._operations.name_of(path) is not None

    def is_locked(self, database: str) -> bool:
        return self._databases.is_taken(database)

    def has_blocked_caller(self) -> bool:
        events = len(self.context.journal.events)
        return self._databases.is_any_locked() or (
            self._lock_asked_at is not None and events <= self._lock_asked_at + 1
        )

    def take(self, trap: Trap, *, is_fault_point: bool) -> None:
        """A call that is held joins `arrived`. This may be called from anywhere, so it submits nothing itself."""
        with suppress(OSError, struct.error):  # the kernel will refuse it, or the caller is gone
            if (operation := self._read(trap)) is None:
                return
            if self._is_still_full(operation):
                trap.is_held = True
                trap.answer(errno.ENOSPC)
                return
            if not is_fault_point or self._is_past_limit(operation):
                self._note(operation, trap)
                return
            self._hold(trap, operation)

    def defer(self, trap: Trap) -> None:
        """Hold a call of the copy that waits, and look at it only in its turn.

        SQLite locks before it reads, so this keeps that copy from reading at a moment that chance has picked.
        """
        self._hold(trap, _DEFERRED)

    def open(self, caller: FileCaller, worker: str) -> Call:
        operation, name_of = caller.operation, self._operations.name_of
        if operation is _DEFERRED:  # a call that names its worker is not recorded
            return Call(FILE_LOCK, FileLock(""), self.TABLE, caller, worker=worker)
        name = name_of(operation.path) or name_of(operation.source or operation.path) or ""
        if operation.kind == "lock":
            return Call(FILE_LOCK, FileLock(name), self.TABLE, caller)
        source = name_of(operation.source) if operation.source and operation.kind == "rename" else None
        event = FileWrite(name, cast(FileChange, operation.kind), source, self._is_same_state(caller.trap))
        return Call(FILE_WRITE, event, self.TABLE, caller)

    def perform(self, call: Call, done: Done) -> None:
        if call.request is None:  # of a recorded worker
            done(Answer(0))
            return
        operation, trap = call.request.operation, call.request.trap
        if operation is _DEFERRED:
            trap.is_held = False
            self.take(trap, is_fault_point=True)
            done(Answer(None if trap.is_held else 0))
            return
        with suppress(OSError):
            self._note(operation, trap)
        done(Answer(0))

    def note_full_disk(self, path: str) -> None:
        self._full = [(path, len(self.context.journal.events))] * _RETRIES_OF_A_FLUSH

    def lose_unsynced(self) -> None:
        self._unsynced.lose()

    def end_worker(self) -> None:
        self.arrived.clear()
        self.held_threads.clear()
        self._databases = Databases(is_server=self.context.contract.agent.trigger is not None)
        self._states = FileStates(self.context.workspace)
        self._unsynced = Unsynced(self.context.workspace)
        self._points = 0
        self._full = []
        self._lock_asked_at: int | None = None  # how many events there were, if that was the last operation
        self._looked_at: int | None = None  # how many events there were at the last write
        self._row: tuple[str, int, int] = "", 0, 0  # the file, its writes, and the events that there will be

    def _hold(self, trap: Trap, operation: Operation) -> None:
        trap.is_held = True
        self.held_threads.add(trap.pid)
        self.arrived.append(FileCaller(trap, operation, self))

    def _read(self, trap: Trap) -> Operation | None:
        operation = self._operations.read(trap)
        if operation is None:
            return None
        self._lock_asked_at = len(self.context.journal.events) if operation.kind == "lock" else None
        if database := self._databases.find(operation):
            # SQLite's journals are left alone, so a commit that it has synced is never rolled back.
            if self.can_lose_machine and database[1] in ("", "wal") and operation.kind in ("write", "truncate", "sync"):
                self._unsynced.note(operation)
            return self._databases.translate(operation, trap, *database)
        if operation.kind in ("sync", "open"):
            if self.can_lose_machine:
                self._unsynced.note(operation)
            return None
        return None if operation.kind == "unlock" else operation

    def _note(self, operation: Operation, trap: Trap) -> None:
        if operation.kind == "lock":
            self._databases.note_lock(operation, trap.pid)
            return
        if operation.kind == "commit":
            self.context.rows().note_sqlite_commit(operation.path)
        self._states.note_change(operation)
        if self.can_lose_machine and operation.kind != "commit":
            self._unsynced.note(operation)

    def _is_still_full(self, operation: Operation) -> bool:
        """A buffered file flushes again as it is closed, and a real disk would not have room by then."""
        expected = self._full.pop() if self._full else None
        return operation.kind == "write" and expected == (operation.path, len(self.context.journal.events))

    def _is_past_limit(self, operation: Operation) -> bool:
        observations, events = self.context.observations, len(self.context.journal.events)
        path, writes, expected_events = self._row
        writes = writes + 1 if (operation.kind, operation.path, events) == ("write", path, expected_events) else 0
        if writes > MAX_WRITES_IN_A_ROW:
            observations.long_written_files.add(self._operations.name_of(path) or "")
            return True
        self._row = operation.path, writes, events + 1
        self._points += 1
        if self._points > MAX_FILE_POINTS:
            observations.file_past_limit = self._operations.name_of(operation.path)
        return self._points > MAX_FILE_POINTS

    def _is_same_state(self, trap: Trap) -> bool:
        events = self.context.journal.events
        is_first = self._looked_at is None
        since = events[self._looked_at or 0 :]
        has_called = any(is_request(event) or isinstance(event, DatabaseCommit) for event in since)
        self._looked_at = len(events)
        # Whether another thread's write comes before a call or after it is a matter of timing.
        if not is_first and not trap.is_main_thread:
            self.context.observations.writes_in_background = True
            self._states.forget_seen()
            return self._states.is_seen(follows_call=False)
        return self._states.is_seen(follows_call=is_first or has_called)
