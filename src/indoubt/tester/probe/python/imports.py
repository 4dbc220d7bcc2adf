"""Reports the library imports that the fork server could make in a worker's place.

An import may read variables that the agent set first (`load_dotenv()`), or leave a thread running. It is reported with
those, so that the fork server can do the same. One that runs the user's code cannot be made early. Later imports may
depend on such a one, so reporting stops there.
"""

from __future__ import annotations

import importlib._bootstrap
import importlib.machinery
import json
import os
import sys
import threading
from typing import Any

from ..protocol import NotPreloadable, Preloadable, SourceLoaded
from . import preload
from .link import Link
from .origins import Origins
from .variables import VariableWatcher

# These patch the standard library as they load, and must come before what they patch.
_ORDER_SENSITIVE = ("gevent", "eventlet")
_MAX_VARIABLES_CHARS = 30_000  # a note is one datagram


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
        self.variables = VariableWatcher()
        self._link = link
        self._origins = origins
        self._library = ""  # the last whose import began
        self._threads: list[threading.Thread] = []  # that it has started

    def install(self) -> None:
        self._watch_loads()
        self.variables.install()
        self._watch_threads()
        preload.watch_patterns(self._report)
        preload.watch_libraries(self._report, self._is_library)

    def begin_worker(self, package: str = "") -> None:
        """`package` is one that a wrapper has started. What was done to the environment so far is not the agent's."""
        if package:
            self._origins.add_users_package(package)
        self.variables.set_by_agent.clear()
        self.reporting = True

    def _watch_loads(self) -> None:
        bootstrap: Any = importlib._bootstrap
        load = bootstrap._load_unlocked

        def load_and_report(spec: Any) -> Any:
            if spec.has_location and self._origins.is_users(spec.origin):
                self._link.note(SourceLoaded(spec.origin))
                if self.variables.is_in_library:
                    self._stop(self._library, f"it imports your {spec.name}")
                return load(spec)
            if spec.name in _ORDER_SENSITIVE:
                self._stop(spec.name, "it changes the standard library")
            # A namespace package has no code, and may be a folder of the user's.
            if self.variables.is_in_library or not self.reporting or spec.origin is None:
                return load(spec)
            self._library, self._threads = spec.name, []
            agents = {name: os.environ.get(name) for name in sorted(self.variables.set_by_agent)}
            with self.variables.in_library() as read:
                module = load(spec)
            variables = json.dumps(agents if read & agents.keys() else {})
            if len(variables) > _MAX_VARIABLES_CHARS:
                self._stop(spec.name, "the agent sets too many variables before it")
            self._report("import", spec.name, variables, any(thread.is_alive() for thread in self._threads))
            return module

        bootstrap._load_unlocked = load_and_report

    def _watch_threads(self) -> None:
        start = threading.Thread.start

        def note_and_start(thread: threading.Thread) -> None:
            if self.variables.is_in_library:
                self._threads.append(thread)
            start(thread)

        threading.Thread.start = note_and_start  # type: ignore[method-assign, assignment]

    def _report(self, *task: object) -> bool:
        # What happens during an import will happen in the parent's import too.
        is_news = self.reporting and not self.variables.is_in_library
        if is_news:
            self._link.note(Preloadable(list(task)))
        return is_news

    def _is_library(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        path = getattr(module, "__file__", None)
        return bool(path) and getattr(module, kind.__qualname__, None) is kind and not self._origins.is_users(str(path))

    def _stop(self, library: str, reason: str) -> None:
        if self.reporting:
            self._link.note(NotPreloadable(library, reason))
        self.reporting = False
