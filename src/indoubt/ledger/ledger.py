"""The ledger's public face."""

import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from datetime import datetime
from typing import Any, Self, TypedDict, Unpack

from indoubt.common.durations import Duration
from indoubt.history.ledger import Effect, Entry, Grant, Request, State
from indoubt.ledger import values, version1
from indoubt.ledger.annotations import Declared
from indoubt.ledger.attempts import ANY_FUNCTION, Resolve, Start, is_another_function
from indoubt.ledger.authority import MAX_DELEGATIONS, FindGrant, Issue, RevokeGrant, RevokeJob, denied
from indoubt.ledger.backend import LocalBackend, open_backend, open_local
from indoubt.ledger.binding import Binding, Template, first_parameter
from indoubt.ledger.call import Call, Steps, Work
from indoubt.ledger.leases import Heartbeat
from indoubt.ledger.operation import DEFAULT_JOB, Caller
from indoubt.ledger.owners import own_name
from indoubt.ledger.policy import Policy, PolicyOptions, to_seconds
from indoubt.ledger.queue import (
    DEFAULT_MAX_DELIVERIES,
    Acknowledge,
    Begin,
    Claim,
    Commit,
    Decision,
    Delivery,
    Lookup,
    Redeliver,
)
from indoubt.ledger.scopes import Scope, Scopes
from indoubt.ledger.shells import drive, drive_async
from indoubt.ledger.tables import DEFAULT_QUEUE, check_name, check_write_action
from indoubt.store.backup import copy_store
from indoubt.store.base import StoreError
lazy from indoubt.ledger import transactional as sharing
lazy from indoubt.ledger.connections import Connection, adapt

_LONGEST_GRANT_SECONDS = 1e9  # more than this is surely a Unix time
_UNDECLARED = Declared()


class RequestOptions(TypedDict, total=False):
    queue: str
    action: str
    job: str | None
    subject: str | None
    grant: Grant | str | None


class Ledger:
    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        job: str | None = None,
        subject: str | None = None,
        grant: str | None = None,
        token: str | None = None,
        timeout: Duration = 10,
        create: bool = True,
    ) -> None:
        """`location` is a SQLite file, a postgresql:// URL, or a server's URL, which needs `token` or $INDOUBT_TOKEN.

        `timeout` bounds each wait: for a lock, a connection, a commit, or another caller's attempt.
        """
        own_job = check_name("job", job or DEFAULT_JOB)
        self.backend = open_backend(location, token=token, timeout=to_seconds("timeout", timeout), create=create)
        if self.backend.is_new:  # with a relative path, a worker in another folder would begin again from nothing
            logging.getLogger("indoubt.ledger").warning("indoubt: made a new, empty ledger: %s", self.backend.name)
        default = Caller(own_job, subject or self.backend.subject, grant)
        self._scopes = Scopes(self.backend.name, default, has_own_job=job is not None)
        self._heartbeat = Heartbeat(self.backend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.backend.close()

    def scope(
        self, job: str | None = None, *, subject: str | None = None, grant: Grant | str | None = None
    ) -> AbstractContextManager[None]:
        """Calls inside the block are for this job, by this subject, under this grant."""
        return Scope(self._scopes, *_spell_out(job, subject, grant))

    def caller(self, job: str | None = None, subject: str | None = None, grant: Grant | str | None = None) -> Caller:
        """Who is calling: what is given here, else the scope's, else the ledger's own."""
        job, subject, grant = _spell_out(job, subject, grant)
        outer, _ = self._scopes.find()
        return Caller(job or outer.job, subject or outer.subject, grant or outer.grant)

    def _sure_caller(self, job: str | None, subject: str | None, grant: Grant | str | None) -> Caller:
        """`caller`, but refused where the scope may be lost or stale."""
        job, subject, grant = _spell_out(job, subject, grant)
        outer = self._scopes.caller(job)
        return Caller(outer.job, subject or outer.subject, grant or outer.grant)

    def effect[**Parameters, Result](
        self,
        key: Template,
        *,
        ignore: Iterable[str] = (),
        exclude: Iterable[str] = (),
        reconcile: Callable[..., Any] | None = None,
        not_applied: type[Exception] | Iterable[type[Exception]] = (),
        job: Template | None = None,
        action: str | None = None,
        resource: Template | None = None,
        **options: Unpack[PolicyOptions],
    ) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
        """Make a function run at most once for each key."""
        policy = Policy(**options)
        if policy.settle is not None and reconcile is None:
            raise ValueError("settle needs reconcile: only a lookup can show that a write never landed")
        certain = (not_applied,) if isinstance(not_applied, type) else tuple(not_applied)

        def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
            binding = Binding(function, ignore, exclude)
            is_async = inspect.iscoroutinefunction(function)
            if inspect.iscoroutinefunction(reconcile) and not is_async:
                raise TypeError(f"{binding.name} is not async, so its reconcile cannot be")
            key_of = binding.namer("key", key)
            job_of = None if job is None else binding.namer("job", job)
            resource_of = None if resource is None else binding.namer("resource", resource)
            look_up = None if reconcile is None else binding.adapt(reconcile)
            name = check_write_action(action or binding.name)
            origin = binding.origin if action is None else ANY_FUNCTION
            keeps_ignored = policy.replay_safe or reconcile is not None

            def steps(args: tuple[Any, ...], keywords: dict[str, Any]) -> Steps:
                arguments = binding.bind(args, keywords)
                payload = binding.encode_payload(arguments)
                ignored = binding.encode_ignored(arguments) if keeps_ignored else None

                def work(first: str | None) -> Any:
                    if first == ignored:
                        return function(*args, **keywords)
                    return binding.call(binding.with_first(arguments, first))

                def is_same_as(record: Effect) -> bool:
                    if is_another_function(record, name, origin):
                        return False
                    return version1.has_payload(record, binding.compared(arguments), has_sets='"$set"' in payload)

                key, old_key = key_of.both_forms(arguments)
                return self.new_call(
                    policy,
                    work,
                    None if look_up is None else lambda first: look_up(binding.with_first(arguments, first)),
                    key=key,
                    job=None if job_of is None else job_of(arguments),
                    action=name,
                    origin=origin,
                    resource=None if resource_of is None else resource_of(arguments),
                    payload=payload,
                    ignored=ignored,
                    is_same_as=is_same_as,
                    old_key=old_key,
                    result_type=binding.result,
                    not_applied=certain,
                ).steps()

            def run(*args: Any, **keywords: Any) -> Any:
                return drive(self.backend, steps(args, keywords))

            async def run_async(*args: Any, **keywords: Any) -> Any:
                return await drive_async(self.backend, steps(args, keywords))

            wrapper: Any = functools.wraps(function)(run_async if is_async else run)
            return wrapper  # type: ignore[no-any-return]

        return decorate

    def transactional[**Parameters, Result](
        self,
        key: Template,
        *,
        connection: str | Callable[..., Any] | None = None,
        ignore: Iterable[str] = (),
        exclude: Iterable[str] = (),
        job: Template | None = None,
        action: str | None = None,
        resource: Template | None = None,
    ) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
        """Make a function that writes to the ledger's own database run exactly once for each key.

        Its first argument is the connection, unless `connection` names another, or is a function that returns it.
        """
        policy, excluded = Policy(), [exclude] if isinstance(exclude, str) else list(exclude)

        def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
            where = connection or first_parameter(function)
            binding = Binding(function, ignore, excluded if callable(where) else [*excluded, where])
            connection_of, key_of = binding.finder("connection", where), binding.namer("key", key)
            job_of = None if job is None else binding.namer("job", job)
            resource_of = None if resource is None else binding.namer("resource", resource)
            name = check_write_action(action or binding.name)
            origin = binding.origin if action is None else ANY_FUNCTION

            def steps(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Connection, Any]:
                arguments = binding.bind(args, keywords)
                own = adapt(connection_of(arguments))
                call = self.new_call(
                    policy,
                    lambda _: function(*args, **keywords),
                    None,
                    key=key_of(arguments),
                    job=None if job_of is None else job_of(arguments),
                    action=name,
                    origin=origin,
                    resource=None if resource_of is None else resource_of(arguments),
                    payload=binding.encode_payload(arguments),
                    ignored=None,
                    result_type=binding.result,
                )
                return own, self._shared.run(own, call)

            def run(*args: Any, **keywords: Any) -> Any:
                return sharing.drive(*steps(args, keywords))

            async def run_async(*args: Any, **keywords: Any) -> Any:
                return await sharing.drive_async(steps(args, keywords)[1])

            wrapper: Any = functools.wraps(function)(run_async if inspect.iscoroutinefunction(function) else run)
            return wrapper  # type: ignore[no-any-return]

        return decorate

    def enqueue(self, connection: Any, key: str, payload: object, **options: Unpack[RequestOptions]) -> Decision:
        """`begin` and `commit`, inside the connection's transaction. The message exists only if that commits."""
        own, request = adapt(connection), self._request(key, payload, **options)
        return sharing.drive(own, self._shared.enqueue(own, request, _new_id("effect")))

    async def enqueue_async(
        self, connection: Any, key: str, payload: object, **options: Unpack[RequestOptions]
    ) -> Decision:
        request = self._request(key, payload, **options)
        return await sharing.drive_async(self._shared.enqueue(adapt(connection), request, _new_id("effect")))

    @functools.cached_property
    def _shared(self) -> sharing.SharedDatabase:
        if not isinstance(self.backend, LocalBackend):
            raise StoreError(f"{self.backend.name} is a server. To share a transaction, open the ledger's own database")
        return sharing.SharedDatabase(self.backend.store)

    def new_call(
        self,
        policy: Policy,
        work: Work,
        reconcile: Work | None,
        *,
        key: str,
        job: str | None,
        action: str,
        origin: str,
        resource: str | None,
        payload: str,
        ignored: str | None,
        is_same_as: Callable[[Effect], bool] | None = None,
        old_key: str | None = None,
        result_type: Declared = _UNDECLARED,
        not_applied: tuple[type[Exception], ...] = (),
    ) -> Call:
        """The decorators and the HTTP writer are all built on it."""
        check_name("key", key)
        caller, digest = self._scopes.caller(None if job is None else check_name("job", job)), values.digest(payload)
        start = Start(caller, key, action, resource or key, payload, digest, ignored, policy.limits, own_name())
        start.origin, start.old_key = origin, old_key
        timeout = self.backend.timeout
        return Call(start, policy, self._heartbeat, timeout, work, reconcile, result_type, not_applied, is_same_as)

    def grant(
        self,
        *,
        subject: str,
        actions: Iterable[str] | None = None,
        resources: Iterable[str] | None = None,
        job: str | None = None,
        issuer: str | None = None,
        expires: Duration | datetime | None = None,
        delegations: int = 0,
        parent: Grant | str | None = None,
        id: str | None = None,
    ) -> Grant:
        """Give a subject permission. With `parent`, delegate: whatever is left out is the parent's."""
        parent_id = parent.id if isinstance(parent, Grant) else parent
        above = None if parent_id is None else self.backend.perform(FindGrant(parent_id))
        if actions is None and parent is None:
            raise ValueError('a grant needs its actions, such as ["refund"], ["*"] or ["read"]')
        if not 0 <= delegations <= MAX_DELEGATIONS:
            raise ValueError(f"delegations must be from 0 to {MAX_DELEGATIONS}")
        grant = Grant(
            id=check_name("grant id", id or _new_id("grant")),
            issuer=issuer or self.caller().subject or (above.subject if above else "operator"),
            subject=check_name("subject", subject),
            job=self.caller(job or (above.job if above else None)).job,
            actions=_names("action", actions, above.actions if above else ()),
            resources=_names("resource", resources, above.resources if above else ("*",)),
            expires=(above.expires if above else None) if expires is None else self._moment(expires),
            delegations=delegations,
            parent=parent_id,
        )
        if reason := self.backend.perform(Issue(grant)):
            raise denied(reason, f"delegating to {subject}", grant.job)
        return self.backend.perform(FindGrant(grant.id)) or grant

    def revoke(self, grant: Grant | str | None = None, *, job: str | None = None, note: str | None = None) -> None:
        """Revoke a grant with all that was delegated from it, or every write of a job. Nothing is undone."""
        if grant is not None and job is None:
            self.backend.perform(RevokeGrant(grant.id if isinstance(grant, Grant) else grant, note))
        elif job is not None and grant is None:
            self.backend.perform(RevokeJob(check_name("job", job), note))
        else:
            raise TypeError("revoke takes either a grant or a job")

    def begin(self, key: str, payload: object, **options: Unpack[RequestOptions]) -> Decision:
        """PENDING, with a request that any process may commit; or DENIED."""
        return self.backend.perform(Begin(self._request(key, payload, **options)))

    def _request(
        self,
        key: str,
        payload: object,
        *,
        queue: str = DEFAULT_QUEUE,
        action: str = "enqueue",
        job: str | None = None,
        subject: str | None = None,
        grant: Grant | str | None = None,
    ) -> Request:
        caller, text = self._sure_caller(job, subject, grant), values.encode(payload)
        return Request(
            id=_new_id("request"),
            job=caller.job,
            key=check_name("key", key),
            subject=caller.subject,
            grant=caller.grant,
            action=check_write_action(action),
            resource=check_name("queue", queue),
            digest=values.digest(text),
            payload=text,
        )

    def commit(self, request: Decision | str, *, subject: str | None = None) -> Decision:
        """COMMITTED, REPLAY, CONFLICT or DENIED. The grant is checked again."""
        if isinstance(request, Decision) and request.request is None:
            return request  # its begin was denied
        request_id = str(request.request) if isinstance(request, Decision) else request
        return self.backend.perform(Commit(request_id, _new_id("effect"), self.caller(subject=subject).subject))

    def lookup(
        self,
        key: str,
        *,
        queue: str = DEFAULT_QUEUE,
        job: str | None = None,
        subject: str | None = None,
        grant: Grant | str | None = None,
    ) -> Decision:
        """FOUND, ABSENT or DENIED; IN_DOUBT for an outside call that is not settled."""
        return self.backend.perform(Lookup(self._sure_caller(job, subject, grant), check_name("key", key), queue))

    def claim(
        self, queue: str = DEFAULT_QUEUE, *, lease: Duration = "30s", max_deliveries: int = DEFAULT_MAX_DELIVERIES
    ) -> Delivery | None:
        """The oldest waiting message. Unless it is acknowledged within the lease, it is delivered again.

        After `max_deliveries`, it becomes a dead letter.
        """
        if max_deliveries < 1:
            raise ValueError("max_deliveries must be at least 1")
        return self.backend.perform(Claim(check_name("queue", queue), to_seconds("lease", lease), max_deliveries))

    def dead_letters(self, queue: str | None = None) -> Iterator[Delivery]:
        """The last delivery of each. Acknowledge it to drop the message, or redeliver it."""
        return (letter for letter in self.backend.dead_letters() if queue in (None, letter.queue))

    def redeliver(self, letter: Delivery) -> None:
        self.backend.perform(Redeliver(letter.queue, letter.id))

    def acknowledge(self, delivery: Delivery) -> bool:
        return self.backend.perform(Acknowledge(delivery.queue, delivery.id, delivery.number))

    def resolve(
        self,
        key: str,
        *,
        committed: bool,
        result: object = None,
        job: str | None = None,
        subject: str | None = None,
        note: str | None = None,
    ) -> Effect:
        """Say what became of an effect in doubt, having looked at the service."""
        caller = self.caller(job, subject)
        text = values.encode(result) if committed else None
        return self.backend.perform(Resolve(caller.job, key, committed, text, caller.subject, note))

    def prune(self, older_than: Duration) -> int:
        return self.backend.prune(to_seconds("older_than", older_than))

    def backup(self, location: str | os.PathLike[str]) -> str:
        """Copy the ledger as it is now, to a new SQLite file or a PostgreSQL database. Returns the copy's name."""
        source = self.backend.store
        if os.path.lexists(os.path.expanduser(location)):
            raise StoreError(f"{os.fspath(location)} exists, and a backup overwrites nothing")
        with closing(open_local(location)) as target:
            if not target.is_new:
                raise StoreError(f"{target.name} holds a ledger, and a backup overwrites nothing")
            copy_store(source, target.store)
        return target.name

    def effects(self, *, job: str | None = None, state: State | None = None) -> Iterator[Effect]:
        """Of every job, unless one is named. One whose worker is gone is shown as in doubt."""
        return self.backend.effects(job, state)

    def find(self, key: str, *, job: str | None = None) -> Effect | None:
        return self.backend.find(self.caller(job).job, key)

    def log(self, key: str | None = None, *, job: str | None = None) -> Iterator[Entry]:
        """The decisions about one key, or all of them."""
        return (entry for _, entry in self.backend.log(None if key is None else self.caller(job).job, key))

    def _moment(self, when: Duration | datetime) -> float:
        if isinstance(when, datetime):
            return when.timestamp()
        seconds = to_seconds("expires", when)
        if seconds > _LONGEST_GRANT_SECONDS:
            raise ValueError("expires: a number is seconds from now; for a moment in time, pass a datetime")
        return self.backend.now() + seconds


def _spell_out(
    job: str | None, subject: str | None, grant: Grant | str | None
) -> tuple[str | None, str | None, str | None]:
    if isinstance(grant, Grant):
        job, subject, grant = job or grant.job, subject or grant.subject, grant.id
    return None if job is None else check_name("job", job), subject, grant


def _new_id(kind: str) -> str:
    return f"{kind}-{os.urandom(12).hex()}"


def _names(what: str, names: Iterable[str] | None, default: tuple[str, ...]) -> tuple[str, ...]:
    given = default if names is None else [names] if isinstance(names, str) else names
    return tuple(check_name(what, name) for name in given)
