"""The libraries that a fork server has loaded, and what a fork must do at the moment when its agent imports one.

A library that reads the agent's variables is loaded with the values that the first worker had set. A library's lasting
threads are not started, since no fork would have them. Such a library is left out of `sys.modules`, so that the fork
notices its import. It then checks the variables, and starts the threads.
"""

from __future__ import annotations

import _thread
import importlib
import importlib._bootstrap
import json
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

from ..protocol import StaleFork
from .link import Link
from .variables import VariableWatcher, set_variables

_STALL_SECONDS = 1.0
_LEAST_CPU_SECONDS = 0.02  # in that time, of an import that is getting on


class _Library(NamedTuple):
    name: str
    module: Any
    expected: dict[str, str | None]  # the agent's variables that it read
    overwritten: dict[str, str | None]  # and those that it changed
    threads: list[threading.Thread]

    @property
    def is_plain(self) -> bool:
        return not (self.expected or self.threads)


class Libraries:
    def __init__(self, link: Link, variables: VariableWatcher) -> None:
        self._link, self._variables = link, variables
        self._hidden: list[_Library] = []  # from the first that is not plain, since the later ones may depend on it
        self._first_readers: dict[str, str] = {}  # by variable
        self._hook_imports()

    @contextmanager
    def all_shown(self) -> Iterator[None]:
        """For the fork server's own work."""
        for library in self._hidden:
            _show(library)
        try:
            yield
        finally:
            for library in reversed(self._hidden):
                _hide(library)

    def load(self, name: str, variables: str, has_lasting_threads: bool) -> None:
        if name in sys.modules:
            return
        given = json.loads(variables)
        own = {each: os.environ.get(each) for each in given}
        set_variables(given)
        try:
            with self._variables.in_library() as read, _holding_threads(has_lasting_threads) as threads:
                module = importlib.import_module(name)
            overwritten = {each: os.environ.get(each) for each in given if os.environ.get(each) != given[each]}
        finally:
            set_variables(own)
        library = _Library(name, module, {each: given[each] for each in read & given.keys()}, overwritten, threads)
        if self._hidden or not library.is_plain:
            self._hidden.append(library)
        for each in sorted(read - given.keys()):
            self._first_readers.setdefault(each, name)

    def check_unread(self, names: Iterable[str]) -> None:
        """For the variables in which a fork differs from its parent."""
        changed = set(names)
        for name, reader in self._first_readers.items():
            if name in changed:
                self._give_up(reader, name)

    def _hook_imports(self) -> None:
        bootstrap: Any = importlib._bootstrap
        find_and_load = bootstrap._find_and_load

        def show_or_load(name: str, *args: Any, **options: Any) -> Any:
            if self._hidden and self._link.is_worker:
                self._show_up_to(name)
            return find_and_load(name, *args, **options)

        bootstrap._find_and_load = show_or_load

    def _show_up_to(self, name: str) -> None:
        threads = []
        while any(library.name == name for library in self._hidden):
            library = self._hidden.pop(0)
            for variable, value in library.expected.items():
                if os.environ.get(variable) != value:
                    self._give_up(library.name, variable)
            set_variables(library.overwritten)
            _show(library)
            threads += library.threads
        if all(library.is_plain for library in self._hidden):
            while self._hidden:
                _show(self._hidden.pop(0))
        for thread in threads:
            thread.start()

    def _give_up(self, library: str, variable: str) -> NoReturn:
        self._link.note(StaleFork(library, f"it reads {variable}, which is not the same in every worker"))
        os._exit(1)


def _show(library: _Library) -> None:
    sys.modules[library.name] = library.module
    package, _, name = library.name.rpartition(".")
    if package in sys.modules:
        vars(sys.modules[package]).setdefault(name, library.module)


def _hide(library: _Library) -> None:
    sys.modules.pop(library.name, None)
    package, _, name = library.name.rpartition(".")
    if package in sys.modules and vars(sys.modules[package]).get(name) is library.module:
        del vars(sys.modules[package])[name]


@contextmanager
def _holding_threads(holds: bool) -> Iterator[list[threading.Thread]]:
    """Gives those that were to start meanwhile. If the import stalls, it needs them, and so they do start."""
    held: list[threading.Thread] = []
    if not holds:
        yield held
        return
    kind: Any = threading.Thread
    start, importing = kind.start, _thread.allocate_lock()

    def start_if_stalled() -> None:
        cpu_seconds = time.process_time()
        while not importing.acquire(timeout=_STALL_SECONDS):
            before, cpu_seconds = cpu_seconds, time.process_time()
            while held and cpu_seconds - before < _LEAST_CPU_SECONDS:
                with suppress(RuntimeError):
                    start(held.pop(0))

    importing.acquire()
    (watchdog := threading.Thread(target=start_if_stalled)).start()
    kind.start = lambda thread: held.append(thread)  # noqa: PLW0108 - a built-in would not become a method
    try:
        yield held
    finally:
        kind.start = start
        importing.release()
        watchdog.join()
