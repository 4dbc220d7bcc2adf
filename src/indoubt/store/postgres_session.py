"""One connection to PostgreSQL, direct or through a pooler. Every wait on it has a deadline."""

import selectors
import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from indoubt.store.base import ConnectionLostError, StoreError

# `off` loses a commit in a crash, and `local` in a failover.
_SETTINGS = """
SELECT set_config('default_transaction_isolation', 'read committed', {local}),
    set_config('lock_timeout', '{timeout}ms', {local}), set_config('client_min_messages', 'warning', {local}),
    set_config('enable_seqscan', 'off', {local}), set_config('jit', 'off', {local}),
    set_config('plan_cache_mode', 'force_generic_plan', {local}),
    CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
    THEN set_config('synchronous_commit', 'on', {local}) END
"""
_PASSING = (b"08", b"57P", b"40")  # SQLSTATEs: a connection's failure, a shutdown, a deadlock
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Session:
    """Straight through libpq: psycopg's cursors have no time limit, and cost as much as the server's own work."""

    def __init__(self, settings: dict[str, Any], timeout: float, deadline: float) -> None:
        try:
            self._connection = psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
        except psycopg.Error as error:
            raise ConnectionLostError(str(error)) from error
        self._libpq = self._connection.pgconn
        self._selector = _Selector()
        self._selector.register(self._libpq.socket, selectors.EVENT_READ)
        self._prepared: dict[bytes, bytes] = {}
        self._warnings: list[str] = []
        warnings = self._warnings
        self._connection.add_notice_handler(lambda notice: warnings.append(notice.message_primary or ""))
        self._timeout, self.deadline = timeout, deadline
        milliseconds = round(timeout * 1000)
        self._begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SETTINGS.format(local=True, timeout=milliseconds)}"
        try:
            # A pooler makes up the process id that it gives its client.
            self._is_pooled = self.query(b"SELECT pg_backend_pid()") != [(self._libpq.backend_pid,)]
            if not self._is_pooled:
                self.run_script(_SETTINGS.format(local=False, timeout=milliseconds))
        except BaseException:
            self.close()
            raise

    def query(self, sql: bytes, values: Sequence[object] = ()) -> list[Any]:
        result = self._run(self._libpq.send_query_params, sql, [str(value).encode() for value in values])
        loader = Transformer(self._connection)
        loader.set_pgresult(result)
        return loader.load_rows(0, result.ntuples, tuple)

    def run_script(self, sql: str) -> None:
        self._run(self._libpq.send_query, sql.encode())

    def begin(self) -> None:
        self.run_script(self._begin)

    def commit_statement(self, sql: bytes, values: list[Any]) -> PGresult:
        self._warnings.clear()
        if self._is_pooled:  # the session is ours for one transaction, so it keeps no setting or statement for us
            self.begin()
            result = self._run(self._libpq.send_query_params, sql, values)
            self.run_script("COMMIT")
        else:
            if sql not in self._prepared:
                name = b"indoubt%d" % len(self._prepared)
                self._run(self._libpq.send_prepare, name, sql)
                self._prepared[sql] = name
            result = self._run(self._libpq.send_query_prepared, self._prepared[sql], values)
        if self._warnings:  # a commit whose wait for its standby is cancelled succeeds, with only a warning
            raise ConnectionLostError(f"the commit was not confirmed ({self._warnings[0]})")
        return result

    def close(self) -> None:
        self._connection.close()

    def _run(self, send: Any, *request: object) -> PGresult:
        libpq = self._libpq
        results: list[PGresult] = []
        try:
            send(*request)
            if libpq.flush():
                self._finish_sending()
            while True:
                while libpq.is_busy():
                    self._wait()
                if (result := libpq.get_result()) is None:
                    return results[-1]
                results.append(_checked(result))
        except psycopg.OperationalError as error:
            raise ConnectionLostError(f"the connection was lost ({error})") from error

    def _finish_sending(self) -> None:
        self._selector.modify(self._libpq.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
        while self._libpq.flush():
            self._wait()
        self._selector.modify(self._libpq.socket, selectors.EVENT_READ)

    def _wait(self) -> None:
        if not self._selector.select(self.deadline - time.monotonic()):
            raise StoreError(f"it did not answer within {self._timeout:g} s")
        self._libpq.consume_input()


def _checked(result: PGresult) -> PGresult:
    if result.status in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        return result
    state = result.error_field(DiagnosticField.SQLSTATE)
    message = result.error_message.decode(errors="replace").partition("\n")[0]  # the rest may quote a payload
    raise ConnectionLostError(message) if state is None or state.startswith(_PASSING) else StoreError(message)
