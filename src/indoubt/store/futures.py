"""Waiting for the database from an event loop."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

CANCEL_GRACE_SECONDS = 0.25
MAX_THREADS = 32


class Writing[Result](asyncio.Future[Result]):
    """A write cannot be called back, so a task that is cancelled while it awaits one gives it a moment to finish.

    asyncio holds back the cancellation until this is done. `shield` would cost a task.
    """

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self.get_loop().call_later(CANCEL_GRACE_SECONDS, super().cancel, msg)
        return False

    def settle(self, result: Any, error: BaseException | None) -> None:
        if self.done():
            return
        if error is None:
            self.set_result(result)
        else:
            self.set_exception(error)


class Threads:
    """Where calls wait on the database. The loop's own executor may be full of the program's work."""

    def __init__(self) -> None:
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork has none of its parent's threads

    def complete[Result](self, future: Writing[Result], function: Callable[[], Result]) -> None:
        def work() -> None:
            result, error = None, None
            try:
                result = function()
            except Exception as failure:
                error = failure
            with suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(future.settle, result, error)

        if os.getpid() not in self._pools:
            self._pools = {os.getpid(): ThreadPoolExecutor(MAX_THREADS, "indoubt-store")}
        self._pools[os.getpid()].submit(work)
