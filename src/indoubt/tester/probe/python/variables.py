"""Notes which variables the agent sets, and which of them a library reads while it loads."""

from __future__ import annotations

import _thread
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class VariableWatcher:
    def __init__(self) -> None:
        self.set_by_agent: set[str] = set()
        self._reads: dict[int, set[str]] = {}  # by each thread that is inside a library's import

    def install(self) -> None:
        environ: Any = os._Environ
        read, write, delete = environ.__getitem__, environ.__setitem__, environ.__delitem__

        def read_variable(mapping: Any, name: Any) -> Any:
            if self._reads and _thread.get_ident() in self._reads:
                self._reads[_thread.get_ident()].add(os.fsdecode(name))
            return read(mapping, name)

        def write_variable(mapping: Any, name: Any, value: Any) -> None:
            write(mapping, name, value)
            self._note_change(name)

        def delete_variable(mapping: Any, name: Any) -> None:
            delete(mapping, name)
            self._note_change(name)

        environ.__getitem__, environ.__setitem__, environ.__delitem__ = read_variable, write_variable, delete_variable

    @property
    def is_in_library(self) -> bool:
        return _thread.get_ident() in self._reads

    @contextmanager
    def in_library(self) -> Iterator[set[str]]:
        """Gives the names that this thread reads meanwhile. What it sets is not the agent's doing."""
        names: set[str] = set()
        self._reads[_thread.get_ident()] = names
        try:
            yield names
        finally:
            del self._reads[_thread.get_ident()]

    def _note_change(self, name: Any) -> None:
        if not self.is_in_library:
            self.set_by_agent.add(os.fsdecode(name))


def set_variables(values: Mapping[str, str | None]) -> None:
    """None removes one."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
