"""Compares a ledger's tables with the state that its log implies."""

import hashlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from indoubt.checker.ledger_log import LedgerReplay, Problem
from indoubt.history.ledger import Effect, Grant, Job, Message, Request, Snapshot
from indoubt.history.report import Code, Violation


def audit_ledger(snapshot: Snapshot) -> Iterator[Violation]:
    replay, last = LedgerReplay(), 0
    for seq, entry in snapshot.log:
        if seq <= last:
            yield Violation(code="EVENT_ORDER", message=f"log entry {seq} follows entry {last}", seq=seq)
        last = seq
        yield from replay.step(seq, entry)
    for code, message in compare_tables(replay, snapshot):
        yield Violation(code=code, message=message, seq=last)


def compare_tables(replay: LedgerReplay, snapshot: Snapshot) -> Iterator[Problem]:
    yield from _effects(replay, snapshot.effects)
    yield from _requests(replay, snapshot.requests)
    yield from _messages(replay, snapshot.messages)
    yield from _grants(replay, snapshot.grants)
    yield from _jobs(replay, snapshot.jobs)


def _effects(replay: LedgerReplay, effects: Iterable[Effect]) -> Iterator[Problem]:
    unseen = dict(replay.keys)
    for effect in effects:
        name = f"{effect.key} of job {effect.job}"
        key = unseen.pop((effect.job, effect.key), None)
        stored = (
            effect.state,
            effect.digest,
            effect.attempts,
            effect.id,
            effect.payload is None,
            (effect.action, effect.resource),
        )
        if key is None or stored != (key.state, key.digest, key.attempts, key.id, key.pruned, key.scope):
            logged = f"{key.state} after {key.attempts} attempts" if key else "nothing"
            yield "EFFECT_REGISTRY", f"{name} is stored as {effect.state}, unlike its log, which says {logged}"
        yield from _check_digest(name, effect)
    yield from _lost("EFFECT_REGISTRY", (f"{key} of job {job}" for job, key in unseen))


def _requests(replay: LedgerReplay, requests: Iterable[Request]) -> Iterator[Problem]:
    unseen = dict(replay.requests)
    for request in requests:
        begun = unseen.pop(request.id, None)
        names = ("job", "key", "subject", "grant", "action", "resource", "digest")
        if begun is None or any(getattr(begun, name) != getattr(request, name) for name in names):
            yield "REQUEST_REGISTRY", f"{request.id} is not stored as it was begun"
        yield from _check_digest(request.id, request)
    yield from _lost("REQUEST_REGISTRY", unseen)


def _messages(replay: LedgerReplay, messages: Iterable[Message]) -> Iterator[Problem]:
    unseen = dict(replay.queued)
    committed = {(queued.commit.job, queued.commit.key) for queued in unseen.values()}
    for message in messages:
        queued = unseen.pop(message.id, None)
        if queued is None and (message.job, message.key) in committed:
            yield "DUPLICATE_EFFECT", f"{message.key} of job {message.job} is in the queue twice"
        commit = queued and queued.commit
        stored = message.queue, message.job, message.key, message.digest, message.deliveries
        if (
            not (queued and commit)
            or stored != (commit.resource, commit.job, commit.key, commit.digest, queued.deliveries)
            or (message.available is None, message.payload is None) != (queued.acknowledged,) * 2
            or message.dead != queued.dead
        ):
            yield "QUEUE_MISMATCH", f"message {message.id} is not stored as it was committed and delivered"
        yield from _check_digest(message.id, message)
    yield from _lost("QUEUE_MISMATCH", unseen)


def _grants(replay: LedgerReplay, grants: Iterable[Grant]) -> Iterator[Problem]:
    unseen = dict(replay.permissions.grants)
    for grant in grants:
        if unseen.pop(grant.id, None) != replace(grant, revoked=False):
            yield "GRANT_REGISTRY", f"grant {grant.id} is not stored as it was issued"
        if grant.revoked != (grant.id in replay.permissions.revoked_grants):
            yield "REVOCATION_REGISTRY", f"the log and the table disagree on whether grant {grant.id} is revoked"
    yield from _lost("GRANT_REGISTRY", unseen)


def _jobs(replay: LedgerReplay, jobs: Iterable[Job]) -> Iterator[Problem]:
    stored = list(jobs)
    for job in sorted({job.job for job in stored if job.revoked} ^ replay.permissions.revoked_jobs):
        yield "REVOCATION_REGISTRY", f"the log and the table disagree on whether job {job} is revoked"
    for job in sorted({job.job for job in stored if job.has_grants} ^ replay.permissions.guarded_jobs):
        yield "GRANT_REGISTRY", f"the log and the table disagree on whether job {job} has grants"


def _check_digest(name: str, record: Effect | Request | Message) -> Iterator[Problem]:
    if record.payload and hashlib.sha256(record.payload.encode()).hexdigest() != record.digest:
        yield "PAYLOAD_HASH", f"the payload of {name} does not match its digest"


def _lost(code: Code, names: Iterable[str]) -> Iterator[Problem]:
    return ((code, f"{name} is in the log, and missing from its table") for name in names)
