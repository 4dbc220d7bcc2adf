"""Contracts and schedules, read from the files that people write."""
