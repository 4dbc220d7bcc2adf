"""The backend that leaves every decision to `indoubt serve`."""

import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any, cast
lazy from asyncio import Future

from msgspec import Raw, Struct
from msgspec.structs import asdict

from indoubt.history.ledger import Effect, Entry, Grant, Reason, State
from indoubt.ledger import attempts, authority, protocol, queue
from indoubt.ledger.backend import Backend
from indoubt.ledger.client import Client
from indoubt.ledger.operation import Operation
from indoubt.store.base import Store, StoreError
lazy from indoubt.store.futures import Threads, Writing

_CLOCK_CHECK_SECONDS = 60.0
# For each operation: its path, its request, the fields that have another name there, and its reply.
_CALLS: dict[type, tuple[str, type[Struct], dict[str, str], Any]] = {
    attempts.Start: ("effects/start", protocol.StartCall, {}, attempts.Ruling),
    attempts.Renew: ("effects/renew", protocol.RenewCall, {}, bool),
    attempts.Finish: ("effects/finish", protocol.FinishCall, {}, bool),
    attempts.Withdraw: ("effects/withdraw", protocol.WithdrawCall, {}, bool),
    attempts.Reconcile: ("effects/reconcile", protocol.ReconcileCall, {}, Effect | None),
    attempts.Resolve: ("effects/resolve", protocol.ResolveCall, {}, Effect),
    queue.Begin: ("queue/begin", protocol.BeginCall, {"queue": "resource"}, queue.Decision),
    queue.Commit: ("queue/commit", protocol.CommitCall, {"id": "effect_id"}, queue.Decision),
    queue.Lookup: ("queue/lookup", protocol.LookupCall, {"queue": "resource"}, queue.Decision),
    queue.Claim: ("queue/claim", protocol.ClaimCall, {}, queue.Delivery | None),
    queue.Acknowledge: ("queue/acknowledge", protocol.AcknowledgeCall, {}, bool),
    queue.Redeliver: ("queue/redeliver", protocol.RedeliverCall, {}, None),
    authority.Issue: ("grants/issue", protocol.GrantCall, {}, Reason | None),
    authority.FindGrant: ("grants/find", protocol.FindGrantCall, {}, Grant | None),
    authority.RevokeGrant: ("grants/revoke", protocol.RevokeCall, {"grant": "id"}, None),
    authority.RevokeJob: ("grants/revoke", protocol.RevokeCall, {}, None),
}


class RemoteBackend(Backend):
    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self.client = Client(url, token, timeout)
        self.name, self.timeout = self.client.name, timeout
        self._identify()

    @property
    def store(self) -> Store:
        raise StoreError(f"this needs the database itself, and {self.client.name} is a server")

    @property
    def subject(self) -> str:
        return self._identity.subject

    @property
    def role(self) -> str:
        return self._identity.role

    def now(self) -> float:
        if time.monotonic() > self._identified + _CLOCK_CHECK_SECONDS:
            self._identify()
        return self._identity.now + time.monotonic() - self._identified

    def perform[Reply](self, operation: Operation[Reply]) -> Reply:
        path, request, renamed, reply = _CALLS[type(operation)]
        fields: dict[str, Any] = {}
        for name, value in asdict(operation).items():
            fields |= asdict(value) if isinstance(value, Struct) else {name: value}
        body = {
            name: Raw(value) if name in ("payload", "result") else value
            for name in request.__struct_fields__
            if (value := fields.get(renamed.get(name, name))) is not None
        }
        return cast(Reply, self.client.post(path, body, reply))

    @functools.cached_property
    def _threads(self) -> Threads:
        return Threads()

    def submit[Reply](self, operation: Operation[Reply]) -> Future[Reply]:
        future: Writing[Reply] = Writing()
        self._threads.complete(future, functools.partial(self.perform, operation))
        return future

    def effects(self, job: str | None, state: State | None, after: str = "") -> Iterator[Effect]:
        last_job, last_key = after.split("\x1f") if after else (None, None)
        asked: dict[str, Any] = {"job": job, "state": state}
        while page := self.client.get("effects", list[Effect], after_job=last_job, after_key=last_key, **asked):
            yield from page
            last_job, last_key = page[-1].job, page[-1].key

    def find(self, job: str, key: str) -> Effect | None:
        return next(iter(self.client.get("effects", list[Effect], job=job, key=key)), None)

    def log(self, job: str | None, key: str | None, after: int = 0) -> Iterator[tuple[int, Entry]]:
        while page := self.client.get("log", protocol.LogPage, is_slow=True, job=job, key=key, after=after):
            yield from page
            after = page[-1][0]

    def grants(self) -> Iterable[Grant]:
        return cast(list[Grant], self.client.get("grants", list[Grant]))

    def dead_letters(self) -> Iterable[queue.Delivery]:
        return cast(list[queue.Delivery], self.client.get("queue/dead", list[queue.Delivery]))

    def prune(self, older_than: float) -> int:
        return int(self.client.post("effects/prune", {"older_than": older_than}, int, is_slow=True))

    def close(self) -> None:
        self.client.close()

    def _identify(self) -> None:
        self._identity: protocol.Identity = self.client.get("whoami", protocol.Identity)
        self._identified: float = time.monotonic()
