"""Crash-test agents that act on the world."""

__version__ = "0.1.0"
