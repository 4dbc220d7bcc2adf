"""The ledger's public face."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from indoubt.common.durations import Duration
from indoubt.history.ledger import Effect, Entry, Grant, Request, State
from indoubt.ledger import values
from indoubt.ledger.attempts import Resolve, Start
from indoubt.ledger.authority import MAX_DELEGATIONS, FindGrant, Issue, RevokeGrant, RevokeJob, denied
from indoubt.ledger.backend import open_backend
from indoubt.ledger.binding import Binding, Template
from indoubt.ledger.call import Call, Steps, Work
from indoubt.ledger.context import scoped_callers
from indoubt.ledger.leases import Heartbeat
from indoubt.ledger.operation import DEFAULT_JOB, Caller
from indoubt.ledger.owners import own_name
from indoubt.ledger.policy import Policy, PolicyOptions, to_seconds
from indoubt.ledger.queue import Acknowledge, Begin, Claim, Commit, Decision, Delivery, Lookup
from indoubt.ledger.shells import drive, drive_async
from indoubt.ledger.tables import DEFAULT_QUEUE, check_name, check_write_action

_LONGEST_GRANT_SECONDS = 1e9  # more than this is surely a Unix time

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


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

        `timeout` bounds the wait for a lock or a connection.
        """
        own_job = check_name("job", job or DEFAULT_JOB)
        self._has_own_job = job is not None
        self._scoped_threads: list[int] = []
        self.backend = open_backend(location, token=token, timeout=to_seconds("timeout", timeout), create=create)
        self._default_caller = Caller(own_job, subject or self.backend.subject, grant)
        self._heartbeat = Heartbeat(self.backend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.backend.close()

    @contextmanager
    def scope(
        self, job: str | None = None, *, subject: str | None = None, grant: Grant | str | None = None
    ) -> Iterator[None]:
        """Calls inside the block are for this job, by this subject, under this grant."""
        token = scoped_callers.set({**(scoped_callers.get() or {}), self: self.caller(job, subject, grant)})
        self._scoped_threads.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._scoped_threads.remove(thread)
            scoped_callers.reset(token)

    def _refuse_lost_scope(self, job: str | None) -> None:
        """A new thread inherits no scope. Under the default job, its call would repeat effects and skip grants."""
        if job is not None or self._has_own_job or self in (scoped_callers.get() or {}):
            return
        if any(thread != threading.get_ident() for thread in list(self._scoped_threads)):
            raise RuntimeError(
                "this thread is outside ledger.scope(), and another is inside one. Enter the scope here too, or run "
                'the call with contextvars.copy_context().run; if the default job is meant, use scope("default")'
            )

    def caller(self, job: str | None = None, subject: str | None = None, grant: Grant | str | None = None) -> Caller:
        """Who is calling: what is given here, else the scope's, else the ledger's own."""
        outer = (scoped_callers.get() or {}).get(self, self._default_caller)
        if job is None and subject is None and grant is None:
            return outer
        if isinstance(grant, Grant):
            job, subject, grant = job or grant.job, subject or grant.subject, grant.id
        job = outer.job if job is None else check_name("job", job)
        return Caller(job, subject or outer.subject, grant or outer.grant)

    def effect(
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
            keeps_ignored = policy.replay_safe or reconcile is not None

            def steps(args: tuple[Any, ...], keywords: dict[str, Any]) -> Steps:
                arguments = binding.bind(args, keywords)
                ignored = binding.encode_ignored(arguments) if keeps_ignored else None

                def work(first: str | None) -> Any:
                    if first == ignored:
                        return function(*args, **keywords)
                    return binding.call(binding.with_first(arguments, first))

                return self.call_steps(
                    policy,
                    work,
                    None if look_up is None else lambda first: look_up(binding.with_first(arguments, first)),
                    key=key_of(arguments),
                    job=job_of and job_of(arguments),
                    action=name,
                    resource=resource_of and resource_of(arguments),
                    payload=binding.encode_payload(arguments),
                    ignored=ignored,
                    result_type=binding.result_type,
                    not_applied=certain,
                )

            def run(*args: Any, **keywords: Any) -> Any:
                return drive(self.backend, steps(args, keywords))

            async def run_async(*args: Any, **keywords: Any) -> Any:
                return await drive_async(self.backend, steps(args, keywords))

            wrapper: Any = functools.wraps(function)(run_async if is_async else run)
            return wrapper  # type: ignore[no-any-return]

        return decorate

    def call_steps(
        self,
        policy: Policy,
        work: Work,
        reconcile: Work | None,
        *,
        key: str,
        job: str | None,
        action: str,
        resource: str | None,
        payload: str,
        ignored: str | None,
        result_type: Any,
        not_applied: tuple[type[Exception], ...] = (),
    ) -> Steps:
        """One call, for a shell to drive. The decorator and the HTTP writer are both built on it."""
        check_name("key", key)
        if self._scoped_threads:
            self._refuse_lost_scope(job)
        digest = values.digest(payload)
        start = Start(
            self.caller(job), key, action, resource or key, payload, digest, ignored, policy.limits, own_name()
        )
        return Call(start, policy, self._heartbeat, work, reconcile, result_type, not_applied).steps()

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

    def begin(
        self,
        key: str,
        payload: object,
        *,
        queue: str = DEFAULT_QUEUE,
        action: str = "enqueue",
        job: str | None = None,
        subject: str | None = None,
        grant: Grant | str | None = None,
    ) -> Decision:
        """PENDING, with a request that any process may commit; or DENIED."""
        self._refuse_lost_scope(grant.job if isinstance(grant, Grant) else job)
        caller, text = self.caller(job, subject, grant), values.encode(payload)
        request = Request(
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
        return self.backend.perform(Begin(request))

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
        return self.backend.perform(Lookup(self.caller(job, subject, grant), check_name("key", key), queue))

    def claim(self, queue: str = DEFAULT_QUEUE, *, lease: Duration = "30s") -> Delivery | None:
        """The oldest waiting message. Unless it is acknowledged within the lease, it is delivered again."""
        return self.backend.perform(Claim(check_name("queue", queue), to_seconds("lease", lease)))

    def acknowledge(self, delivery: Delivery) -> bool:
        return self.backend.perform(Acknowledge(delivery.queue, delivery.id, delivery.number))

    def resolve(
        self, key: str, *, committed: bool, result: object = None, job: str | None = None, note: str | None = None
    ) -> Effect:
        """Say what became of an effect in doubt, having looked at the service."""
        caller = self.caller(job)
        text = values.encode(result) if committed else None
        return self.backend.perform(Resolve(caller.job, key, committed, text, caller.subject, note))

    def prune(self, older_than: Duration) -> int:
        return self.backend.prune(to_seconds("older_than", older_than))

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


def _new_id(kind: str) -> str:
    return f"{kind}-{os.urandom(12).hex()}"


def _names(what: str, names: Iterable[str] | None, default: tuple[str, ...]) -> tuple[str, ...]:
    given = default if names is None else [names] if isinstance(names, str) else names
    return tuple(check_name(what, name) for name in given)
