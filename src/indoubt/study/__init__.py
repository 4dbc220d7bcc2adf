"""The recovery study published by SOFT CAT.ai, run on our own ledger, runner and checker."""
