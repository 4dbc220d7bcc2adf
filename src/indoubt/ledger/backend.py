"""Where operations are decided."""

from indoubt.ledger.operation import Operation, Reply
from indoubt.store.base import Store
from indoubt.store.transactions import Transactor


class Backend:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._transactor = Transactor(store)

    def perform(self, operation: Operation[Reply]) -> Reply:
        return self._transactor.run(operation.decide, hopeful=operation.hopeful)

    async def perform_async(self, operation: Operation[Reply]) -> Reply:
        return await self._transactor.run_async(operation.decide, hopeful=operation.hopeful)
