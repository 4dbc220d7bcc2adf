"""Holds a run: its network, its files and its processes."""
