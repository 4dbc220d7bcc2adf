"""An operation is data that knows how to decide itself inside one transaction."""

from typing import Any, ClassVar

from msgspec import Struct

from indoubt.history.ledger import Entry, Step
from indoubt.ledger.tables import address
from indoubt.store.transactions import Transaction

DEFAULT_JOB = "default"


class Caller(Struct, frozen=True, gc=False):
    job: str = DEFAULT_JOB
    subject: str | None = None
    grant: str | None = None


class Operation[Reply](Struct, gc=False):
    hopeful: ClassVar[bool] = False  # see Transactor.run

    def decide(self, transaction: Transaction) -> Reply:
        raise NotImplementedError


def log(transaction: Transaction, step: Step, status: str, job: str, key: str | None = None, **facts: Any) -> None:
    entry = Entry(time=transaction.now, step=step, status=status, job=job, key=key, **facts)
    transaction.log(job if key is None else address(job, key), entry)
