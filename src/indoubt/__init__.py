"""Crash-test agents that act on the world, and make their effects happen at most once."""

# Each name loads on first use, so that the ledger brings none of the testing machinery with it.
lazy from indoubt.api import check
lazy from indoubt.common.inputs import InputError
lazy from indoubt.history.ledger import Grant
lazy from indoubt.history.report import Report
lazy from indoubt.ledger.context import current
lazy from indoubt.ledger.errors import Conflict, Denied, Exhausted, InDoubt, LedgerError, NotApplied, ResultUnavailable
lazy from indoubt.ledger.http import HttpWriter
lazy from indoubt.ledger.ledger import Ledger
lazy from indoubt.ledger.logical_request import LogicalRequest
lazy from indoubt.store.base import StoreError
lazy from indoubt.watch.runs import Watch

__version__ = "0.4.0"
__all__ = [
    "Conflict",
    "Denied",
    "Exhausted",
    "Grant",
    "HttpWriter",
    "InDoubt",
    "InputError",
    "Ledger",
    "LedgerError",
    "LogicalRequest",
    "NotApplied",
    "Report",
    "ResultUnavailable",
    "StoreError",
    "Watch",
    "check",
    "current",
]
