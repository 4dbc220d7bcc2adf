"""Grants: who may do what, and the operations that give and take them.

A decision reads its job and its whole chain of grants, so it applies only if no revocation came in between.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from indoubt.history.ledger import READ_ACTION, Grant, Job, Reason
from indoubt.ledger.errors import Denied
from indoubt.ledger.operation import Caller, Operation, log
from indoubt.ledger.tables import GRANTS, JOBS
from indoubt.store.transactions import Transaction

MAX_DELEGATIONS = 32

_EXPLANATIONS: dict[Reason, str] = {
    "REVOKED": "the job or its grant was revoked",
    "EXPIRED": "the grant has expired",
    "SCOPE_MISMATCH": "the grant does not cover this job, action or resource",
    "SUBJECT_MISMATCH": "the grant was issued to another subject",
    "NO_GRANT": "the job has grants, and the call names none that exists",
}


def find_denial(transaction: Transaction, caller: Caller, action: str, resource: str) -> Reason | None:
    job = transaction.get(JOBS, caller.job)
    job_is_revoked = job is not None and job.revoked and action != READ_ACTION
    if caller.grant is None:
        return "NO_GRANT" if job is not None and job.has_grants else "REVOKED" if job_is_revoked else None
    chain = list(_chain(transaction, caller.grant))
    if not chain:
        return "NO_GRANT"
    if chain[0].subject != caller.subject:
        return "SUBJECT_MISMATCH"
    for grant in chain:
        if grant.job != caller.job or not _allows(grant.actions, action) or not covers(grant.resources, resource):
            return "SCOPE_MISMATCH"
    return "REVOKED" if job_is_revoked else _lapse(transaction, chain)


def denied(reason: Reason, what: str, job: str, key: str | None = None) -> Denied:
    error = Denied(f"{what} was denied ({reason}): {_EXPLANATIONS[reason]}", key=key, job=job)
    error.reason = reason
    return error


def _chain(transaction: Transaction, grant_id: str | None) -> Iterator[Grant]:
    while grant_id is not None and (grant := transaction.get(GRANTS, grant_id)) is not None:
        yield grant
        grant_id = grant.parent


def _lapse(transaction: Transaction, chain: list[Grant]) -> Reason | None:
    if any(grant.revoked for grant in chain):
        return "REVOKED"
    return "EXPIRED" if any(grant.expires is not None and grant.expires <= transaction.now for grant in chain) else None


def covers(patterns: Iterable[str], name: str) -> bool:
    """A pattern is a name, or a prefix and `*`. That is as much as lets "narrower" be decided."""
    return any(name == pattern or (pattern[-1:] == "*" and name.startswith(pattern[:-1])) for pattern in patterns)


def _allows(actions: tuple[str, ...], action: str) -> bool:
    return action in actions if action == READ_ACTION else covers(actions, action)


class Issue(Operation[Reason | None]):
    grant: Grant

    def decide(self, transaction: Transaction) -> Reason | None:
        grant = self.grant
        if existing := transaction.get(GRANTS, grant.id):
            # The same again is a restart, and must not bring a revoked grant back or put off its expiry.
            if replace(existing, revoked=False, expires=None) != replace(grant, expires=None):
                raise ValueError(f"another grant already has the id {grant.id!r}")
            return None
        if reason := self._find_overreach(transaction):
            log(transaction, "grant", "DENIED", grant.job, issued=grant, reason=reason)
            return reason
        job = transaction.get(JOBS, grant.job) or Job(job=grant.job)
        if not job.has_grants:
            transaction.put(JOBS, grant.job, replace(job, has_grants=True))
        transaction.put(GRANTS, grant.id, grant)
        log(transaction, "grant", "GRANTED", grant.job, issued=grant)
        return None

    def _find_overreach(self, transaction: Transaction) -> Reason | None:
        child = self.grant
        if child.parent is None:
            return None
        chain = list(_chain(transaction, child.parent))
        if not chain:
            return "NO_GRANT"
        parent = chain[0]
        if child.issuer != parent.subject:
            return "SUBJECT_MISMATCH"
        is_narrower = (
            child.job == parent.job
            and child.delegations < parent.delegations
            and all(_allows(parent.actions, action) for action in child.actions)
            and all(covers(parent.resources, resource) for resource in child.resources)
            and (parent.expires is None or (child.expires is not None and child.expires <= parent.expires))
        )
        return _lapse(transaction, chain) if is_narrower else "SCOPE_MISMATCH"


class FindGrant(Operation[Grant | None]):
    id: str

    def decide(self, transaction: Transaction) -> Grant | None:
        return transaction.get(GRANTS, self.id)


class RevokeGrant(Operation[None]):
    id: str
    note: str | None = None

    def decide(self, transaction: Transaction) -> None:
        grant = transaction.get(GRANTS, self.id)
        if grant is None:
            raise LookupError(f"no grant has the id {self.id!r}")
        transaction.put(GRANTS, self.id, replace(grant, revoked=True))  # again, if its commit was not confirmed
        if not grant.revoked:
            log(transaction, "revoke", "REVOKED", grant.job, grant=self.id, note=self.note)


class RevokeJob(Operation[None]):
    job: str
    note: str | None = None

    def decide(self, transaction: Transaction) -> None:
        job = transaction.get(JOBS, self.job) or Job(job=self.job)
        transaction.put(JOBS, self.job, replace(job, revoked=True))
        if not job.revoked:
            log(transaction, "revoke", "REVOKED", self.job, note=self.note)
