"""Apart from the rest, so that only async callers load asyncio."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

Result = TypeVar("Result")


class Unstoppable(asyncio.Future[Result]):
    """asyncio holds back the cancellation of a task that awaits this until it is done. `shield` would cost a task."""

    def cancel(self, msg: Any = None) -> bool:
        return False

    def complete_in_thread(self, function: Callable[..., Result], *args: Any, threads: Executor | None = None) -> None:
        def complete(work: asyncio.Future[Result]) -> None:
            if error := work.exception():
                self.set_exception(error)
            else:
                self.set_result(work.result())

        self.get_loop().run_in_executor(threads, function, *args).add_done_callback(complete)
