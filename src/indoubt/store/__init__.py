"""Versioned documents and an append-only log, on SQLite or PostgreSQL. It knows nothing of what they mean."""
