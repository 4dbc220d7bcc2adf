"""What every request shares: the database, and the ways to write to it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar, cast

from indoubt.ledger.backend import LocalBackend
from indoubt.ledger.ledger import Ledger
from indoubt.ledger.operation import Operation
from indoubt.server.health import Health
from indoubt.server.rates import DEFAULT_MAX_PINGS, MAX_BAD_TOKENS, RateLimit
from indoubt.server.refusals import RefusedError, bad_token
from indoubt.server.sessions import find_session
from indoubt.server.tokens import TOKENS, SettleUse, Token, digest_of, is_valid
from indoubt.store.transactions import Transaction
from indoubt.watch.audit import Audit, choose_clock, judge_all
from indoubt.watch.config import Config
from indoubt.watch.database import DatabaseReceiptStore
from indoubt.watch.operations import Record
from indoubt.watch.receipts import Receipt
from indoubt.watch.seals import Sealer

Guard = Callable[[Transaction], RefusedError | None]

_FEWEST_SPLIT, _MOST_PER_TRANSACTION = 16, 128


class _Guarded(Operation[Any]):
    """Returns its refusal, because a hopeful transaction must not raise for what it believes."""

    token: Token
    operation: Operation[Any]
    guard: Guard | None

    @property
    def hopeful(self) -> bool:  # type: ignore[override]
        return self.operation.hopeful

    def decide(self, transaction: Transaction) -> Any:
        if not is_valid(transaction, self.token):
            return bad_token()
        return (self.guard and self.guard(transaction)) or self.operation.decide(transaction)


class _RecordForTokens(Operation[list[bool]]):
    hopeful: ClassVar[bool] = True

    offers: list[tuple[Token, Receipt]]
    record: Record

    def decide(self, transaction: Transaction) -> list[bool]:
        valid = [is_valid(transaction, token) for token, _ in self.offers]
        self.record.receipts = [receipt for (_, receipt), keep in zip(self.offers, valid, strict=True) if keep]
        self.record.decide(transaction)
        return valid


class Service:
    def __init__(
        self, ledger: Ledger, config: Config, *, interval: float = 10.0, max_pings: int = DEFAULT_MAX_PINGS
    ) -> None:
        self.ledger, self.config, self.interval = ledger, config, interval
        self.health = Health(interval)
        self._pings, self._bad_tokens = RateLimit(max_pings, "pings"), RateLimit(MAX_BAD_TOKENS, "unknown tokens")
        self.backend = LocalBackend(ledger.backend.store)
        self.receipt_store = DatabaseReceiptStore(self.backend, Sealer())
        self.answers: Counter[tuple[str, int]] = Counter()
        self._tokens: dict[str, Token] = {}
        self._offers: list[tuple[Token, Receipt, asyncio.Future[bool]]] = []
        self._recording: asyncio.Task[None] | None = None

    async def identify(self, secret: str, address: str, *, may_recall: bool, is_session: bool = False) -> Token:
        """`may_recall` is for a request whose write checks the token again."""
        digest = digest_of(secret)
        if may_recall and digest in self._tokens:
            return self._tokens[digest]
        if not secret:
            raise bad_token()
        if digest not in self._tokens:
            self._bad_tokens.check(address)
        token = await asyncio.to_thread(self._find_token, secret, is_session)
        if token is None or token.revoked:
            self._tokens.pop(digest, None)
            self._bad_tokens.count(address)
            raise bad_token()
        if not is_session:
            self._tokens[digest] = token
        return token

    async def settle_use(self, token: Token, *, is_in_url: bool) -> Token:
        settled = await self.backend.submit(SettleUse(token.digest, is_in_url)) or token
        self._tokens[token.digest] = settled
        return settled

    async def perform[Reply](self, token: Token, operation: Operation[Reply], guard: Guard | None = None) -> Reply:
        reply = await self.backend.submit(_Guarded(token, operation, guard))
        if isinstance(reply, RefusedError):
            self._tokens.pop(token.digest, None)
            raise reply
        return cast(Reply, reply)

    async def record(self, token: Token, receipt: Receipt) -> None:
        """Returns once it is durable. Those that come during one commit share the next."""
        sender = f"the token {token.id}"
        self._pings.check(sender)
        self._pings.count(sender)
        recorded = asyncio.get_running_loop().create_future()
        self._offers.append((token, receipt, recorded))
        self._recording = self._recording or asyncio.create_task(self._record_offers())
        if not await recorded:
            self._tokens.pop(token.digest, None)
            raise bad_token()

    def audit(self, *, checks_seals: bool = False) -> Audit:
        clock = choose_clock(self.receipt_store, self.config.clock)
        return judge_all(
            self.receipt_store, self.receipt_store.read(clock.now, checks_seals=checks_seals), self.config, clock
        )

    def _find_token(self, secret: str, is_session: bool) -> Token | None:
        digest = find_session(self.backend, secret) if is_session else digest_of(secret)
        return None if digest is None else self.receipt_store.document(TOKENS, digest)

    async def _record_offers(self) -> None:
        batch: list[Any] = []
        while self._offers:
            # Half of the callers at a time, so that the loop can serve one half while the disk takes the other.
            size = min(max((len(batch) + len(self._offers) + 1) // 2, _FEWEST_SPLIT), _MOST_PER_TRANSACTION)
            batch, self._offers = self._offers[:size], self._offers[size:]
            operation = _RecordForTokens([offer[:2] for offer in batch], Record([], self.receipt_store.sealer))
            try:
                outcomes: list[Any] = await self.backend.submit(operation)
            except Exception as error:
                outcomes = [error] * len(batch)
            for (_, _, recorded), outcome in zip(batch, outcomes, strict=True):
                if not recorded.done():
                    (recorded.set_exception if isinstance(outcome, Exception) else recorded.set_result)(outcome)
        self._recording = None
