"""What is true of the code that is running right now."""

import hashlib
from contextvars import ContextVar

from msgspec import Struct

from indoubt.history.ledger import Effect
from indoubt.ledger.tables import address


class Current(Struct):
    """The attempt that an effect's function, or its `reconcile`, is running for."""

    job: str
    name: str
    attempt: int
    outer: Current | None = None
    key_number: int = 0

    @property
    def key(self) -> str:
        """For the service's idempotency header. It differs for every job, and changes only after a refusal."""
        return _service_key(self.job, self.name, self.key_number)


running: ContextVar[Current | None] = ContextVar("indoubt.running", default=None)
# An adapter sets a list here, to learn of errors that its framework swallows.
refusals: ContextVar[list[Exception] | None] = ContextVar("indoubt.refusals", default=None)


def current() -> Current:
    if (attempt := running.get()) is None:
        raise RuntimeError("current() works only inside an effect or its reconcile function")
    return attempt


def service_key(record: Effect) -> str:
    return _service_key(record.job, record.key, record.key_number)


def _service_key(job: str, key: str, number: int) -> str:
    place = address(job, key)
    return hashlib.sha256((address(place, str(number)) if number else place).encode()).hexdigest()[:40]
