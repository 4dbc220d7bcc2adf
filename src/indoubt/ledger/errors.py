"""How a call can end without a result. Each has a default for every attribute, so that it can be pickled."""

from collections.abc import Sequence
from typing import Any


class LedgerError(Exception):
    def __init__(self, message: str = "", *, key: str | None = None, job: str | None = None) -> None:
        super().__init__(message)
        self.key = key
        self.job = job


class NotApplied(LedgerError):
    """Raise this from an effect only when it is certain that nothing happened.

    With `retry_after`, in seconds, the same call tries again; without it, the next call may.
    """

    def __init__(self, message: str = "", *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Exhausted(NotApplied):
    """No attempt was applied, and the attempts or the time have run out."""


class InDoubt(LedgerError):
    """The effect may or may not have happened. `retry_after` is set if a later call could settle it."""

    retry_after: float | None = None
    result: Any = None  # what the function returned, if it was only the receipt that could not be written


class Conflict(LedgerError):
    """The key was used with another payload, or by another function."""

    fields: Sequence[str] = ()


class Denied(LedgerError):
    reason: str = ""


class ResultUnavailable(LedgerError):
    """The effect was committed, and its result was pruned, or would not come back as it was."""

    stored: Any = None  # what is left of it, as plain JSON
