"""Reports the library imports that the fork server could make in a worker's place.

An import qualifies only if making it early changes nothing. It does not if it reads a variable that the agent
set first (`load_dotenv()`), starts a thread, or runs the user's code. Later imports may depend on such a one,
so reporting stops there.
"""

from __future__ import annotations

import _thread
import importlib._bootstrap
import importlib.machinery
import os
import sys
import threading
from typing import Any

from ..protocol import Preloadable, SourceLoaded
from . import preload
from .link import Link
from .origins import Origins

# These patch the standard library as they load, and must come before what they patch.
_ORDER_SENSITIVE = ("gevent", "eventlet")


def keep_no_bytecode_of_users(origins: Origins) -> None:
    """It would outlast the run, and a run may write its own modules."""
    loader: Any = importlib.machinery.SourceFileLoader
    write = loader.set_data

    def set_data(source: Any, *args: Any, **options: Any) -> None:
        if not origins.is_users(source.path):
            write(source, *args, **options)

    loader.set_data = set_data


class ImportWatcher:
    def __init__(self, link: Link, origins: Origins) -> None:
        self.reporting = False
        self._link = link
        self._origins = origins
        self._importing: set[int] = set()  # threads that are inside a library's import
        self._agents_variables: set[object] = set()

    def install(self) -> None:
        self.reporting = True
        self._watch_loads()
        self._watch_environment()
        self._watch_threads()
        preload.watch_patterns(self._report)
        preload.watch_libraries(self._report, self._is_library)

    def begin_worker(self) -> None:
        """What libraries did to the environment in the fork server is not the agent's doing."""
        self._agents_variables.clear()
        self.reporting = True

    def _watch_loads(self) -> None:
        bootstrap: Any = importlib._bootstrap
        load = bootstrap._load_unlocked

        def load_and_report(spec: Any) -> Any:
            thread = _thread.get_ident()
            if spec.has_location and self._origins.is_users(spec.origin):
                self._link.note(SourceLoaded(spec.origin))
                self._stop_if_importing()
                return load(spec)
            if spec.name in _ORDER_SENSITIVE:
                self.reporting = False
            # A namespace package has no code, and may be a folder of the user's.
            if thread in self._importing or not self.reporting or spec.origin is None:
                return load(spec)
            self._importing.add(thread)
            try:
                module = load(spec)
            finally:
                self._importing.discard(thread)
            self._report("import", spec.name)
            return module

        bootstrap._load_unlocked = load_and_report

    def _watch_threads(self) -> None:
        start = threading.Thread.start

        def start_and_check(thread: threading.Thread) -> None:
            self._stop_if_importing()
            start(thread)

        threading.Thread.start = start_and_check  # type: ignore[method-assign, assignment]

    def _watch_environment(self) -> None:
        environ: Any = os._Environ
        read, write, delete = environ.__getitem__, environ.__setitem__, environ.__delitem__

        def read_variable(mapping: Any, name: Any) -> Any:
            if name in self._agents_variables:
                self._stop_if_importing()
            return read(mapping, name)

        def changed(name: object) -> None:
            if _thread.get_ident() not in self._importing:
                self._agents_variables.add(name)

        def write_variable(mapping: Any, name: Any, value: Any) -> None:
            write(mapping, name, value)
            changed(name)

        def delete_variable(mapping: Any, name: Any) -> None:
            delete(mapping, name)
            changed(name)

        environ.__getitem__, environ.__setitem__, environ.__delitem__ = read_variable, write_variable, delete_variable

    def _report(self, *task: object) -> bool:
        # What happens during an import will happen in the parent's import too.
        is_news = self.reporting and _thread.get_ident() not in self._importing
        if is_news:
            self._link.note(Preloadable(list(task)))
        return is_news

    def _is_library(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        path = getattr(module, "__file__", None)
        return bool(path) and getattr(module, kind.__qualname__, None) is kind and not self._origins.is_users(str(path))

    def _stop_if_importing(self) -> None:
        if _thread.get_ident() in self._importing:
            self.reporting = False
