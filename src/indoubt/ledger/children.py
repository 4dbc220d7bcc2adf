"""Tells the processes that this one starts that it uses scopes, since no scope reaches them."""

import os
from contextlib import suppress

from indoubt.ledger import owners
from indoubt.ledger.values import digest

PARENTS_VARIABLE = "INDOUBT_PARENTS"

_MOST_PARENTS = 8

_parents = owners.FILE_NAME.findall(os.environ.get(PARENTS_VARIABLE, ""))[-_MOST_PARENTS:]
_own_name = owners.own_file_name()


def introduce_to_children() -> None:
    os.environ[PARENTS_VARIABLE] = " ".join([*_parents, _own_name])


def tell_children_of_scopes(ledger: str) -> None:
    """Through a file, since a pool's processes may be running already."""
    owners.appear()
    with suppress(OSError), open(owners.private_path(_note_name(_own_name, ledger)), "wb"):
        pass


def parent_uses_scopes(ledger: str) -> bool:
    if not _parents:
        return False
    return any(os.access(os.path.join(owners.folder(), _note_name(name, ledger)), os.F_OK) for name in _parents)


def _note_name(process: str, ledger: str) -> str:
    return f"{process}~{digest(ledger)[:16]}"


def _become_child() -> None:
    global _own_name  # noqa: PLW0603
    _parents[:] = [*_parents, _own_name][-_MOST_PARENTS:]
    _own_name = owners.own_file_name()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_become_child)  # after that of `owners`, which was imported first
