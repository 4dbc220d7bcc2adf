"""The job's half: say that a run has started, and how it ended. Nothing here may stop the job."""

import functools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self
lazy import asyncio

from indoubt.common.durations import Duration
from indoubt.watch.config import Config, default_location, load_config
from indoubt.watch.connect import is_plain, open_receipt_store
from indoubt.watch.produced import ExpectedFiles
from indoubt.watch.receipt_store import Location, ReceiptStore
from indoubt.watch.receipts import Content, job_name, make_receipt
from indoubt.watch.sources import Source, is_url, read_expectation

GENERATION_VARIABLE = "INDOUBT_GENERATION"


_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 30.0
_log = logging.getLogger("indoubt.watch")


class Watch:
    def __init__(
        self,
        location: Location | None = None,
        *,
        config: Location | Config | None = None,
        generation: str | None = None,
        token: str | None = None,
        key: str | None = None,
        as_lines: bool | None = None,
    ) -> None:
        """Make it when the worker starts: its generation is fixed now, so an old worker cannot borrow a new one."""
        config = config if isinstance(config, Config) else Config() if config is None else load_config(Path(config))
        place, is_file = default_location(config) if location is None else (location, is_plain(location))
        if "://" not in os.fspath(place):
            place = Path(place).expanduser().absolute()  # the job may change folder
        as_lines = is_file if as_lines is None else as_lines
        self._open = functools.partial(open_receipt_store, place, as_lines=as_lines, token=token, key=key)
        self._receipt_store: ReceiptStore | None = None
        self._produces = config.produces
        self._generation = generation or os.environ.get(GENERATION_VARIABLE)
        sources = set() if self._generation else set(config.generations.values())
        found = {source: _read_now(source) for source in sources}
        self._generations = {job: found[source] for job, source in config.generations.items() if source in found}

    def run(
        self,
        job: str,
        *,
        every: Duration | None = None,
        valid_for: Duration | None = None,
        produces: Location | Sequence[Location] = (),
    ) -> WatchedRun:
        """`produces` names files, folders or patterns. A run that leaves one missing, old or empty has failed."""
        named = [produces] if isinstance(produces, str | os.PathLike) else produces
        patterns = [*(os.fspath(each) for each in named), *self._produces.get(job_name(job), ())]
        return WatchedRun(self._write, job, {"period": every, "valid_for": valid_for}, patterns)

    def close(self) -> None:
        if self._receipt_store is not None:
            self._receipt_store.close()

    def _write(self, fields: dict[str, Any]) -> None:
        receipt = make_receipt(fields)
        read = self._generations.get(receipt.job)
        receipt.generation = self._generation or (read.result() if read else None)
        self._receipt_store = self._receipt_store or self._open()
        self._receipt_store.record(receipt)


def _read_now(source: Source) -> Future[str | None]:
    """A URL is read in a thread, since its host may be slow."""
    generation: Future[str | None] = Future()

    def read() -> None:
        generation.set_result(read_expectation(source, time.time()).generation)

    if is_url(source.location):
        threading.Thread(target=read, daemon=True).start()
    else:
        read()
    return generation


class WatchedRun:
    """A block that ends is OK, and one that raises is FAIL. Set the attributes to say more."""

    def __init__(
        self, write: Callable[[dict[str, Any]], None], job: str, terms: dict[str, Any], produces: Sequence[str]
    ) -> None:
        self.verdict: Literal["OK", "NO_WORK", "FAIL"] = "OK"
        self.content: Content | None = None
        self.next_expects: Content | None = None
        self.safe_since: float | str | datetime | None = None
        self.evidence: str | dict[str, str] | None = None
        self.exit_code: int | None = None
        self.note: str | None = None
        self._write, self._terms, self._produces = write, terms, produces
        self._has_ended = threading.Event()
        self._shared = {"job": job, "run": os.urandom(8).hex(), "clock": socket.gethostname()}

    def __enter__(self) -> Self:
        # In a thread, so that a locked file or a dead server does not even delay the job.
        self._starting = threading.Thread(target=self._report_start, args=[time.time()], daemon=True)
        self._starting.start()
        self._expected_files = ExpectedFiles(self._produces)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.verdict, self.note = "FAIL", type(error).__name__  # its message may quote a secret
        if self.verdict == "OK" and (problem := self._expected_files.find_problem()):
            self.verdict, self.note = "FAIL", problem[-500:]
        said = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        end = self._terms | said | {"at": time.time()}
        self._has_ended.set()
        self._starting.join()
        if isinstance(failure := self._report(end), ValueError | TypeError):
            self._report({"verdict": "FAIL", "at": end["at"], "note": f"its receipt was refused: {failure}"[:500]})

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *outcome: Any) -> None:
        await asyncio.to_thread(self.__exit__, *outcome)

    def _report_start(self, at: float) -> None:
        """Again and again, or a short outage would make a long run look late."""
        pause = _FIRST_PAUSE_SECONDS
        while self._report({"verdict": "STARTED", "at": at}) and not self._has_ended.wait(pause):
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _report(self, fields: dict[str, Any]) -> Exception | None:
        try:
            self._write(fields | self._shared)
        except Exception as error:
            if fields["verdict"] != "STARTED":  # the end will say the same
                _log.warning("indoubt: the receipt of %r could not be written: %s", self._shared["job"], error)
            return error
        return None
