"""`indoubt serve`: the ledger and `watch` over HTTP."""
