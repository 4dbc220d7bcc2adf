"""`indoubt.toml` as typed values."""
