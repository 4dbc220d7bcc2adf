"""The worker's side of the virtual clock: real time plus an offset that only the tester moves.

A timed wait tells the tester its deadline, then blocks with no timeout until the tester rings its bell. So to the
kernel every such wait looks endless, and any wait that does not is one that the tester must sit out for real.
"""

from __future__ import annotations

import ctypes
import datetime
import gc
import mmap
import os
import select
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

from ..protocol import Waiting, Woke
from .link import Link, inode_of

# Most replies arrive within this, and then the tester need not hear of the wait.
_GRACE_SECONDS = 0.002

_real_time, _real_monotonic, _real_poll = time.time, time.monotonic, select.poll


class Bell:
    """The pipe that a waiting thread listens to."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.inode = os.fstat(self.reader).st_ino

    def ring(self) -> None:
        with suppress(BlockingIOError):  # a full pipe rings loudly enough
            os.write(self.writer, b"!")


class Clock:
    def __init__(self, offset_file: str, link: Link) -> None:
        self._offset_file = offset_file
        self.map_offset()
        self._link = link
        self._spare_bells: list[Bell] = []
        os.register_at_fork(after_in_child=self._spare_bells.clear)

    def map_offset(self) -> None:
        with open(self._offset_file, "rb") as file:
            self._offset = memoryview(mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)).cast("d")

    def time(self) -> float:
        return _real_time() + self._offset[0]

    def monotonic(self) -> float:
        return _real_monotonic() + self._offset[0]

    def wait_for_descriptors(self, seconds: float, descriptors: Iterable[tuple[int, int]]) -> bool:
        deadline = self.monotonic() + seconds
        poller = _real_poll()
        for descriptor, events in descriptors:
            poller.register(descriptor, events)
        if poller.poll(min(seconds, _GRACE_SECONDS) * 1000):
            return True
        return self._wait(deadline, poller, lambda: bool(poller.poll(0)), set())

    def wait_until(self, seconds: float, is_done: Callable[[], bool], bells: set[Bell]) -> bool:
        """Whoever may make `is_done` true must then ring `bells`."""
        return is_done() or self._wait(self.monotonic() + seconds, _real_poll(), is_done, bells)

    def _wait(self, deadline: float, poller: select.poll, is_done: Callable[[], bool], bells: set[Bell]) -> bool:
        if self.monotonic() >= deadline:
            return False
        if not self._link.is_worker:  # a library is loading in the fork server, whose clock nobody moves
            while not is_done() and self.monotonic() < deadline:
                poller.poll(_GRACE_SECONDS * 1000)
            return is_done()
        bell = self._take_bell()
        bells.add(bell)
        try:
            self._link.note(Waiting(os.getpid(), bell.writer, bell.inode, deadline))
            while not is_done():
                if self.monotonic() >= deadline:
                    return False
                poller.register(bell.reader, select.POLLIN)
                poller.poll()
                poller.unregister(bell.reader)
                with suppress(BlockingIOError):
                    os.read(bell.reader, 64)
            return True
        finally:
            bells.discard(bell)
            self._link.note(Woke(bell.inode))
            self._spare_bells.append(bell)

    def _take_bell(self) -> Bell:
        # A pool rather than one per thread, because a signal handler may sleep in the middle of a wait.
        with suppress(IndexError):
            bell = self._spare_bells.pop()
            if inode_of(bell.reader) == bell.inode:  # the agent may have closed it
                return bell
        return Bell()

    def replace_readings(self) -> None:
        def shifted(read: Any, scale: int) -> Any:
            return lambda: read() + (self._offset[0] if scale == 1 else int(self._offset[0] * scale))

        def shifted_by_id(read: Any, scale: int) -> Any:
            moving = (time.CLOCK_REALTIME, time.CLOCK_MONOTONIC)
            return lambda clock: shifted(lambda: read(clock), scale)() if clock in moving else read(clock)

        def now_by_default(convert: Any) -> Any:
            return lambda seconds=None: convert(self.time() if seconds is None else seconds)

        asctime, strftime = time.asctime, time.strftime
        replacements: dict[str, Any] = {
            "asctime": lambda *when: asctime(*when or (time.localtime(),)),
            "strftime": lambda layout, *when: strftime(layout, *when or (time.localtime(),)),
        }
        for name in ("time", "monotonic", "perf_counter", "clock_gettime"):
            shift = shifted_by_id if name == "clock_gettime" else shifted
            replacements[name] = shift(getattr(time, name), 1)
            replacements[f"{name}_ns"] = shift(getattr(time, f"{name}_ns"), 10**9)
        for name in ("localtime", "gmtime", "ctime"):
            replacements[name] = now_by_default(getattr(time, name))
        replace_functions(time, replacements)
        self._replace_datetime_readings()

    def _replace_datetime_readings(self) -> None:
        # Changed in place: a subclass would fail the exact type checks of pydantic, msgspec and sqlite3.
        def now(cls: Any, tz: Any = None) -> Any:
            return cls.fromtimestamp(self.time(), tz)

        def utcnow(cls: Any) -> Any:
            return now(cls, datetime.timezone.utc).replace(tzinfo=None)

        def today(cls: Any) -> Any:
            return cls.fromtimestamp(self.time())

        for kind, methods in ((datetime.datetime, (now, utcnow)), (datetime.date, (today,))):
            (attributes,) = gc.get_referents(kind.__dict__)
            attributes.update({method.__name__: classmethod(method) for method in methods})
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


class _Builtin:
    """Like the function that it replaces, it does not turn into a method in a class, and pickles by name."""

    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Any

    def __init__(self, function: Any, original: Any) -> None:
        self.__call__ = function
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(self, name, getattr(original, name))

    def __reduce__(self) -> str:
        return str(self.__dict__["__name__"])


def replace_functions(module: Any, replacements: dict[str, Any]) -> None:
    """Also where a module that is already loaded did `from time import monotonic`."""
    by_original = {
        id(getattr(module, name)): _Builtin(function, getattr(module, name)) for name, function in replacements.items()
    }
    for name, loaded in list(sys.modules.items()):
        if isinstance(loaded, ModuleType) and not name.startswith("_indoubt_probe"):
            attributes = vars(loaded)
            attributes.update({key: by_original[id(old)] for key, old in attributes.items() if id(old) in by_original})
