"""Decides what becomes of each call and each worker. It does no I/O."""
