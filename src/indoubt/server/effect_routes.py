"""The ledger's writes. Subjects, digests and ids are made here, whatever the request says."""

import os
from typing import Any

import msgspec
from msgspec.structs import replace

from indoubt.history.ledger import Effect, Grant, Reason, Request
from indoubt.ledger import protocol, values
from indoubt.ledger.attempts import Finish, Limits, Reconcile, Renew, Resolve, Start, Withdraw
from indoubt.ledger.authority import FindGrant, Issue, RevokeGrant, RevokeJob, covers, find_denial
from indoubt.ledger.context import service_key
from indoubt.ledger.operation import Caller
from indoubt.ledger.queue import Acknowledge, Begin, Claim, Commit, Decision, Delivery, Lookup, Redeliver
from indoubt.ledger.tables import EFFECTS, GRANTS, REQUESTS, address, check_name, check_write_action
from indoubt.server.refusals import RefusedError, need_job, need_subject, out_of_scope
from indoubt.server.routes import ADMINS, WORKERS, RequestContext, Routes
from indoubt.server.service import Guard
from indoubt.store.transactions import Transaction

_LARGE = 3 * values.MAX_VALUE_BYTES + 2**20  # a payload and its ignored arguments, or a result and its types

routes = Routes()


@routes.add("POST /v1/effects/start", WORKERS, most_bytes=_LARGE)
async def start(context: RequestContext, given: protocol.StartCall) -> protocol.Started:
    if given.owner and given.origin is None:  # it would send the service a key of its own making
        raise ValueError("this worker has an older indoubt than the server; upgrade it")
    caller, payload = _caller(context, given), _canonical(given.payload)
    operation = Start(
        caller,
        given.key,
        check_write_action(given.action),
        given.resource or given.key,
        payload,
        values.digest(payload),
        given.ignored,
        Limits(given.lease, given.max_attempts, given.deadline, given.key_lifetime),
        given.owner,
        _own(context, given.token),
        given.may_attempt,
        given.origin,
        given.old_key,
        given.same_as,
    )
    ruling = await context.service.perform(context.token, operation)
    key = "" if ruling.record is None else service_key(ruling.record)
    return protocol.Started(ruling.status, ruling.now, key, ruling.record, ruling.reason)


@routes.add("POST /v1/effects/withdraw", WORKERS)
async def withdraw(context: RequestContext, given: protocol.WithdrawCall) -> bool:
    operation = Withdraw(_caller(context, given).job, given.key, _own(context, given.token))
    return await context.service.perform(context.token, operation)


@routes.add("POST /v1/effects/renew", WORKERS)
async def renew(context: RequestContext, given: protocol.RenewCall) -> bool:
    operation = Renew(_caller(context, given).job, given.key, _own(context, given.token), given.lease)
    return await context.service.perform(context.token, operation)


@routes.add("POST /v1/effects/finish", WORKERS, most_bytes=_LARGE)
async def finish(context: RequestContext, given: protocol.FinishCall) -> bool:
    caller, token = _caller(context, given), _own(context, given.token)
    result = _compact(given.result)
    operation = Finish(caller.job, given.key, token, given.attempt, "", given.outcome, result, given.error)
    operation.result_types, operation.cause = given.result_types, given.cause
    was_allowed = _was_allowed(caller, given.key)

    def guard(transaction: Transaction) -> RefusedError | None:
        record = transaction.get(EFFECTS, address(caller.job, given.key))
        if record is None:
            return RefusedError(404, "NOT_FOUND", f"job {caller.job!r} has no effect with the key {given.key!r}")
        holds_lease = record.running is not None and record.running.token == token
        is_running = record.running is not None and given.attempt == record.attempts
        if holds_lease != is_running or given.attempt > record.attempts:
            return out_of_scope(f"attempt {given.attempt} of {given.key} was not started with this token")
        # Without its digest, a late success may be of a payload that has since been corrected.
        operation.digest = record.digest if holds_lease or record.attempts == 1 else given.digest or ""
        return None if holds_lease else was_allowed(transaction)

    return await context.service.perform(context.token, operation, guard)


@routes.add("POST /v1/effects/reconcile", WORKERS, most_bytes=_LARGE)
async def reconcile(context: RequestContext, given: protocol.ReconcileCall) -> Effect | None:
    caller, asked = _caller(context, given), min(given.asked, context.service.backend.now())
    result = _compact(given.result)
    operation = Reconcile(
        caller.job, given.key, given.digest, given.attempts, asked, given.settle, given.answer, result
    )
    operation.result_types = given.result_types
    return await context.service.perform(context.token, operation, _was_allowed(caller, given.key))


@routes.add("POST /v1/effects/resolve", ADMINS, most_bytes=_LARGE)
async def resolve(context: RequestContext, given: protocol.ResolveCall) -> Effect:
    caller = _caller(context, given)
    result = _canonical(given.result or msgspec.Raw("null")) if given.committed else None
    operation = Resolve(caller.job, given.key, given.committed, result, caller.subject, given.note, given.attempts)
    return await context.service.perform(context.token, operation)


@routes.add("POST /v1/effects/prune", ADMINS)
def prune(context: RequestContext, given: protocol.PruneCall) -> int:
    return context.service.backend.prune(given.older_than)


@routes.add("POST /v1/queue/begin", WORKERS, most_bytes=_LARGE)
async def begin(context: RequestContext, given: protocol.BeginCall) -> Decision:
    caller, payload = _caller(context, given), _canonical(given.payload)
    digest = values.digest(payload)
    request = Request(
        id=f"request-{_own(context, given.id, caller.job, given.key, digest)}",
        job=caller.job,
        key=given.key,
        subject=caller.subject,
        grant=caller.grant,
        action=check_write_action(given.action),
        resource=given.queue,
        digest=digest,
        payload=payload,
    )
    return await context.service.perform(context.token, Begin(request))


@routes.add("POST /v1/queue/commit", WORKERS)
async def commit(context: RequestContext, given: protocol.CommitCall) -> Decision:
    need_subject(context.token, given.subject)

    def guard(transaction: Transaction) -> RefusedError | None:
        request = transaction.get(REQUESTS, given.request)
        is_foreign = request is not None and not context.token.covers_job(request.job)
        return out_of_scope("the token is not for that request's job") if is_foreign else None

    operation = Commit(given.request, f"effect-{_own(context, given.id, given.request)}", context.token.subject)
    return await context.service.perform(context.token, operation, guard)


@routes.add("POST /v1/queue/lookup", WORKERS)
async def lookup(context: RequestContext, given: protocol.LookupCall) -> Decision:
    return await context.service.perform(context.token, Lookup(_caller(context, given), given.key, given.queue))


@routes.add("POST /v1/queue/claim", WORKERS)
async def claim(context: RequestContext, given: protocol.ClaimCall) -> Delivery | None:
    operation = Claim(_queue(context, given.queue), given.lease, given.max_deliveries)
    return await context.service.perform(context.token, operation)


@routes.add("POST /v1/queue/redeliver", WORKERS)
async def redeliver(context: RequestContext, given: protocol.RedeliverCall) -> None:
    await context.service.perform(context.token, Redeliver(_queue(context, given.queue), given.id))


@routes.add("POST /v1/queue/acknowledge", WORKERS)
async def acknowledge(context: RequestContext, given: protocol.AcknowledgeCall) -> bool:
    return await context.service.perform(
        context.token, Acknowledge(_queue(context, given.queue), given.id, given.number)
    )


@routes.add("POST /v1/grants/issue", WORKERS)
async def issue(context: RequestContext, given: protocol.GrantCall) -> Reason | None:
    need_subject(context.token, given.issuer)
    need_job(context.token, given.job)
    if given.parent is None and context.token.role != "admin":
        raise out_of_scope("a worker can only delegate a grant that it holds: name it as the parent")
    for name in (*given.actions, *given.resources):
        check_name("action or resource", name)
    grant = Grant(**msgspec.structs.asdict(replace(given, issuer=context.token.subject)))
    return await context.service.perform(context.token, Issue(grant))


@routes.add("POST /v1/grants/find", WORKERS)
async def find_grant(context: RequestContext, given: protocol.FindGrantCall) -> Grant | None:
    grant = await context.service.perform(context.token, FindGrant(given.id))
    return grant if grant is not None and context.token.covers_job(grant.job) else None


@routes.add("POST /v1/grants/revoke", WORKERS)
async def revoke(context: RequestContext, given: protocol.RevokeCall) -> None:
    if (given.grant is None) == (given.job is None):
        raise ValueError("name either a grant or a job")

    def guard(transaction: Transaction) -> RefusedError | None:
        grant = None if given.grant is None else transaction.get(GRANTS, given.grant)
        is_own = grant is not None and grant.issuer == context.token.subject and context.token.covers_job(grant.job)
        return None if is_own or context.token.role == "admin" else out_of_scope("a worker revokes only what it issued")

    operation = RevokeGrant(given.grant, given.note) if given.grant else RevokeJob(str(given.job), given.note)
    await context.service.perform(context.token, operation, guard)


def _caller(context: RequestContext, given: protocol.AboutKey) -> Caller:
    need_subject(context.token, given.subject)
    need_job(context.token, given.job)
    return Caller(given.job, context.token.subject, given.grant)


def _queue(context: RequestContext, queue: str) -> str:
    if not covers(context.token.queues, queue):
        raise out_of_scope(f"the token may not consume queue {queue!r}; make one with --queue")
    return queue


def _own(context: RequestContext, chosen: str | None, *parts: str) -> str:
    """An id that a resent request gets again, and that no other subject can name or take from a record."""
    return values.digest("\x1f".join([context.token.subject, chosen or os.urandom(16).hex(), *parts]))[:24]


def _compact(result: msgspec.Raw) -> str | None:
    """With its keys in the order that they came in."""
    return _canonical(result, msgspec.json.encode) if result else None


def _canonical(value: msgspec.Raw, encoder: Any = values.encode_sorted) -> str:
    try:
        return values.encode_plain(msgspec.json.decode(value), encoder)
    except TypeError as error:
        raise ValueError(f"the payload or result cannot be stored: {error}") from None


def _was_allowed(caller: Caller, key: str) -> Guard:
    """What a worker learned counts after its grant has ended, but not if it never had one."""

    def guard(transaction: Transaction) -> RefusedError | None:
        record = transaction.get(EFFECTS, address(caller.job, key))
        reason = None if record is None else find_denial(transaction, caller, record.action, record.resource)
        if reason is None or reason in ("REVOKED", "EXPIRED"):
            return None
        return RefusedError(403, reason, f"no grant lets {caller.subject} speak for {key}")

    return guard
