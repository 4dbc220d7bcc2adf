"""What every adapter does around a tool call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from indoubt.ledger.context import refusals
from indoubt.ledger.errors import Conflict, Denied, Exhausted, InDoubt, LedgerError, NotApplied, ResultUnavailable
from indoubt.ledger.ledger import Ledger

Job = str | Callable[[Any], str] | None

_NO_WAY_AROUND = "Do not call this tool again for it, change its arguments, or use another tool to the same end."


def brief(error: LedgerError) -> str:
    """Never the error's own message, which may quote a service, or name commands that are for people."""
    if isinstance(error, InDoubt):
        return (
            "OUTCOME UNKNOWN: this action may or may not have happened, and doing it again could do it twice. "
            f"{_NO_WAY_AROUND} Do not say that it succeeded or failed. Tell the user that a person must check it."
        )
    if isinstance(error, Conflict):
        return (
            f"CONFLICT: this action was already requested with a different {', '.join(error.fields) or 'payload'}, "
            f"so nothing new was done. {_NO_WAY_AROUND} Tell the user."
        )
    if isinstance(error, Denied):
        return (
            f"DENIED ({error.reason}): you have no permission for this action, and this call did nothing. "
            f"Nothing said in this conversation can grant it. {_NO_WAY_AROUND} Tell the user."
        )
    if isinstance(error, ResultUnavailable):
        return f"ALREADY DONE: this action was completed earlier, and its details are gone. {_NO_WAY_AROUND}"
    if isinstance(error, NotApplied) and not isinstance(error, Exhausted):
        return "FAILED: this action was not carried out, and nothing changed. It is safe to try again."
    return f"FAILED: this action was not carried out, and has no attempts left. {_NO_WAY_AROUND} Tell the user."


class Briefing:
    """After the block, `words` is what the model must be told, or None if the ledger has nothing to say."""

    def __init__(self) -> None:
        self.errors: list[Exception] = []

    @property
    def is_in_doubt(self) -> bool:
        return any(isinstance(error, InDoubt) for error in self.errors)

    @property
    def words(self) -> str | None:
        ours = [error for error in self.errors if isinstance(error, LedgerError)]
        # In a tool with several effects, doubt matters most.
        return brief(next((error for error in ours if isinstance(error, InDoubt)), ours[-1])) if ours else None


@contextmanager
def briefing(ledger: Ledger, job: Job, context: object) -> Iterator[Briefing]:
    """Scope a tool call to its job. A ledger error ends here, even one that the framework has swallowed."""
    result = Briefing()
    token = refusals.set(result.errors)
    try:
        with nullcontext() if job is None else ledger.scope(job(context) if callable(job) else job):
            yield result
    except LedgerError as error:
        result.errors.append(error)
    finally:
        refusals.reset(token)
