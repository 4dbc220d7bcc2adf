"""Where operations are decided."""

from typing import TYPE_CHECKING

from indoubt.ledger.operation import Operation, Reply
from indoubt.store.base import Store
from indoubt.store.transactions import Transactor

if TYPE_CHECKING:
    from asyncio import Future


class Backend:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._transactor = Transactor(store)

    def perform(self, operation: Operation[Reply]) -> Reply:
        return self._transactor.run(operation.decide, hopeful=operation.hopeful)

    def submit(self, operation: Operation[Reply]) -> "Future[Reply]":
        """For a running event loop. A task that is cancelled while it awaits this hears so only once it is done."""
        return self._transactor.submit(operation.decide, hopeful=operation.hopeful)
