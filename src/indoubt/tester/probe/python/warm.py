"""The fork server's Python side: load libraries once, then run the agent in a fork as `python` itself would."""

from __future__ import annotations

import _thread
import atexit
import gc
import io
import os
import pkgutil  # noqa: F401 - runpy loads it late, which each fork would pay for
import random
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any, NoReturn

from ..protocol import SETTINGS_VARIABLE, VERSION, Hello, decode
from . import preload
from .entry import run_entry, take_folder_off_path
from .install import import_from_the_view, install
from .libraries import Libraries
from .variables import set_variables

_YOUNG_OBJECTS = 100_000


class ForkServer:
    def __init__(self) -> None:
        self._adds_script_folder = take_folder_off_path()
        self._link, self._watcher, self._clock = install(is_worker=False)
        self._libraries = Libraries(self._link, self._watcher.variables)
        self._first_variables = dict(os.environ)
        self._generators = _track_generators()
        self._first_path = list(sys.path)
        gc.disable()
        self.preload([])

    def preload(self, tasks: list[list[Any]]) -> str | None:
        """Stops at a library that leaves a thread behind, which no fork would have, and returns its name."""
        with self._libraries.all_shown():
            for kind, *details in tasks:
                with suppress(BaseException):  # the worker will then do it, and meet the error itself
                    if kind == "import":
                        self._libraries.load(*details)
                    else:
                        preload.perform(kind, *details)
                if kind == "import" and _thread._count():
                    return str(details[0])
            self._preloaded = set(sys.modules) - {"__main__"}
        gc.freeze()
        return None

    def move_to_new_sandbox(self) -> None:
        self._link.connect()
        if self._clock is not None:
            self._clock.map_offset()

    def run(self, entry: dict[str, Any], variables: dict[str, str]) -> NoReturn:
        # Most workers are over before this many objects are new, and a collection copies the parent's pages.
        gc.set_threshold(max(gc.get_threshold()[0], _YOUNG_OBJECTS))
        gc.enable()
        for generator in list(self._generators):
            generator.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        self._link.is_worker = True
        self._link.note(Hello(VERSION))
        if "path" in entry:
            self._take_place_of_wrapped(entry, variables)
        else:
            set_variables(variables)
        self._watcher.begin_worker(entry.get("package", ""))
        try:
            run_entry(entry, adds_folder=self._adds_script_folder)
            code = 0
        except SystemExit as request:
            code = _exit_code(request.code)
        except BaseException as error:
            sys.excepthook(type(error), error, _users_part(error.__traceback__))
            code = 1
        _finish(self._preloaded)
        os._exit(code)

    def _take_place_of_wrapped(self, entry: dict[str, Any], variables: dict[str, str]) -> None:
        first = self._first_variables
        names = (first.keys() | variables.keys()) - {"PYTHONHASHSEED"}
        changed = {name: variables.get(name) for name in names if variables.get(name) != first.get(name)}
        self._libraries.check_unread(changed)
        set_variables(changed)
        os.umask(entry["umask"])
        sys.path[:] = [*entry["path"], *(added for added in sys.path if added not in self._first_path)]
        import_from_the_view(decode(variables[SETTINGS_VARIABLE]))


def _track_generators() -> weakref.WeakSet[random.Random]:
    """The generators that libraries seeded from the system, which every fork would otherwise share."""
    generators: weakref.WeakSet[random.Random] = weakref.WeakSet()
    kind: Any = random.Random
    seed = kind.seed

    def seed_and_track(generator: random.Random, a: object = None, version: int = 2) -> None:
        (generators.add if a is None else generators.discard)(generator)
        seed(generator, a, version)

    kind.seed = seed_and_track
    return generators


def _exit_code(request: object) -> int:
    if request is None or isinstance(request, int):
        return (request or 0) & 0xFF
    print(request, file=sys.stderr)
    return 1


def _users_part(traceback: Any) -> Any:
    while traceback is not None and traceback.tb_frame.f_code.co_filename.startswith(os.path.dirname(__file__)):
        traceback = traceback.tb_next
    return traceback


def _finish(preloaded: set[str]) -> None:
    """What an interpreter does on its way out, without the slow unloading of libraries."""
    with suppress(BaseException):
        vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
    # Only what the worker made: the parent's objects are frozen, and so not listed.
    made = gc.get_objects()
    kinds = set(map(type, made))
    files = tuple(kind for kind in kinds if issubclass(kind, (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)))
    open_files = [file for file in made if type(file) in files] if files else []
    has_finalizers = any(kind.__module__ not in preloaded and hasattr(kind, "__del__") for kind in kinds)
    del made
    if has_finalizers:
        for name in set(sys.modules) - preloaded:
            del sys.modules[name]
        gc.collect()
    for file in (*open_files, sys.stdout, sys.stderr):
        with suppress(Exception):
            file.flush()
