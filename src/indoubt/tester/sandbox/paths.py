"""Absolute paths as text. The guard asks at each trapped call, where `pathlib` would be too slow."""

from collections.abc import Iterator


def is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def with_parents(path: str) -> Iterator[str]:
    """The path and each folder above it, with "" for the root."""
    return (path.rsplit("/", up)[0] for up in range(path.count("/") + 1))
