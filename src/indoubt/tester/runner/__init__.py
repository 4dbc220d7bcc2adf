"""One schedule in, one history out: start, kill, restart."""
