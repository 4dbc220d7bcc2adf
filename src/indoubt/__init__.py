"""Crash-test agents that act on the world, and make their effects happen at most once."""

TYPE_CHECKING = False  # importing typing would double the command's start-up

if TYPE_CHECKING:
    from indoubt.api import check as check
    from indoubt.common.inputs import InputError as InputError
    from indoubt.history.ledger import Grant as Grant
    from indoubt.history.report import Report as Report
    from indoubt.ledger.context import current as current
    from indoubt.ledger.errors import Conflict as Conflict
    from indoubt.ledger.errors import Denied as Denied
    from indoubt.ledger.errors import Exhausted as Exhausted
    from indoubt.ledger.errors import InDoubt as InDoubt
    from indoubt.ledger.errors import LedgerError as LedgerError
    from indoubt.ledger.errors import NotApplied as NotApplied
    from indoubt.ledger.errors import ResultUnavailable as ResultUnavailable
    from indoubt.ledger.http import HttpWriter as HttpWriter
    from indoubt.ledger.ledger import Ledger as Ledger
    from indoubt.ledger.logical_request import LogicalRequest as LogicalRequest
    from indoubt.store.base import StoreError as StoreError
    from indoubt.watch.runs import Watch as Watch

__version__ = "0.4.0"

_EXPORTS = {
    "api": "check",
    "common.inputs": "InputError",
    "history.report": "Report",
    "history.ledger": "Grant",
    "ledger.context": "current",
    "ledger.errors": "Conflict Denied Exhausted InDoubt LedgerError NotApplied ResultUnavailable",
    "ledger.http": "HttpWriter",
    "ledger.ledger": "Ledger",
    "ledger.logical_request": "LogicalRequest",
    "store.base": "StoreError",
    "watch.runs": "Watch",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}


def __getattr__(name: str) -> object:
    """Each name loads on first use, so that the ledger brings none of the testing machinery with it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'indoubt' has no attribute {name!r}")
    return getattr(__import__(f"indoubt.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
