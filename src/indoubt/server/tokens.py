"""Who a caller is. Only a token's SHA-256 is stored; a slow hash would add nothing to 256 random bits."""

import hashlib
import secrets
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from indoubt.ledger.authority import covers
from indoubt.ledger.backend import Backend
from indoubt.ledger.operation import Operation
from indoubt.ledger.tables import check_name
from indoubt.store.base import Reader
from indoubt.store.documents import Space
from indoubt.store.transactions import Transaction

Role = Literal["ping", "worker", "scheduler", "reader", "admin"]

_ID_LENGTH = 12
_OWN_JOBS = "indoubt-"


class Token(Struct, frozen=True, kw_only=True, gc=False):
    digest: str
    subject: str
    role: Role
    jobs: tuple[str, ...]
    queues: tuple[str, ...]
    created: float
    revoked: bool = False
    is_in_headers: bool = False  # a worker's, which has been used as such, and so may never be in a URL

    @property
    def id(self) -> str:
        return self.digest[:_ID_LENGTH]

    @property
    def is_unused_worker(self) -> bool:
        return self.role == "worker" and not self.is_in_headers

    def covers_job(self, job: str) -> bool:
        # Otherwise "*" could forge the watcher's own receipts.
        if self.role in ("ping", "worker") and job.startswith(_OWN_JOBS):
            return job in self.jobs
        return job in self.jobs or covers(self.jobs, job)


TOKENS = Space("token", Token, read_often=True)


class _Save(Operation[None]):
    token: Token

    def decide(self, transaction: Transaction) -> None:
        transaction.put(TOKENS, self.token.digest, self.token)


class SettleUse(Operation[Token | None]):
    """A URL ends up in logs and crontabs. So a worker's token that is first used in one can from then on only ping."""

    digest: str
    is_in_url: bool

    def decide(self, transaction: Transaction) -> Token | None:
        token = transaction.get(TOKENS, self.digest)
        if token is not None and token.is_unused_worker:
            token = replace(token, role="ping", queues=()) if self.is_in_url else replace(token, is_in_headers=True)
            transaction.put(TOKENS, self.digest, token)
        return token


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create_token(backend: Backend, subject: str, role: Role, jobs: list[str], queues: list[str]) -> tuple[str, Token]:
    if role == "ping" and not jobs:
        raise ValueError("a ping token needs --job: a name, or a prefix and *")
    if role == "worker" and not (jobs or queues):
        raise ValueError("a worker needs --job: a name, or a prefix and *. The ledger's default job is named default")
    if (jobs and role in ("reader", "admin")) or (queues and role != "worker"):
        raise ValueError("--job limits a ping token, a worker or a scheduler, and --queue a worker")
    secret = f"idt_{secrets.token_hex(32)}"
    token = Token(
        digest=digest_of(secret),
        subject=check_name("subject", subject),
        role=role,
        jobs=tuple(check_name("job", job) for job in jobs or ["*"] * (role != "worker")),
        queues=tuple(check_name("queue", queue) for queue in queues or ["*"] * (role == "admin")),
        created=backend.now(),
    )
    backend.perform(_Save(token))
    return secret, token


def list_tokens(reader: Reader) -> list[Token]:
    return sorted((TOKENS.decode(body) for _, body in reader.scan(TOKENS.name)), key=lambda token: token.created)


def revoke_token(backend: Backend, token_id: str) -> Token:
    found = [token for token in list_tokens(backend.store) if token.id == token_id.lower()]
    if not found:
        raise LookupError("no token has that id; `indoubt token list` shows them")
    backend.perform(_Save(revoked := replace(found[0], revoked=True)))
    return revoked


def is_valid(transaction: Transaction, token: Token) -> bool:
    """Read in the transaction that it allows, so no write follows a revocation on any server."""
    stored = transaction.get(TOKENS, token.digest)
    return stored is not None and not stored.revoked
