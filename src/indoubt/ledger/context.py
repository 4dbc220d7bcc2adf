"""What is true of the code that is running right now."""

import hashlib
from contextvars import ContextVar

from msgspec import Struct

from indoubt.ledger.operation import Caller
from indoubt.ledger.tables import address


class Current(Struct):
    """The attempt that an effect's function, or its `reconcile`, is running for."""

    job: str
    name: str
    attempt: int
    outer: "Current | None" = None
    inner_errors: tuple[Exception, ...] = ()  # from effects that this one called

    @property
    def key(self) -> str:
        """For the service's idempotency header: the same on every attempt, and different for every job."""
        return hashlib.sha256(address(self.job, self.name).encode()).hexdigest()[:40]


running: ContextVar[Current | None] = ContextVar("indoubt.running", default=None)
scoped_callers: ContextVar[dict[object, Caller] | None] = ContextVar("indoubt.callers", default=None)
# An adapter sets a list here, to learn of errors that its framework swallows.
refusals: ContextVar[list[Exception] | None] = ContextVar("indoubt.refusals", default=None)


def current() -> Current:
    if (attempt := running.get()) is None:
        raise RuntimeError("current() works only inside an effect or its reconcile function")
    return attempt
