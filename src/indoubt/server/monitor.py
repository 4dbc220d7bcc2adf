"""What the server does unasked: audit, send alerts, and check the seals. Each has a thread, so none delays another."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from indoubt.server.alerts import Target
from indoubt.server.log import log, log_now_and_then
from indoubt.server.service import Service
from indoubt.store.base import StoreError
from indoubt.watch.audit import Audit, own_receipt, told_failures
from indoubt.watch.markers import keep_markers
from indoubt.watch.sources import fetch, host_of

RECEIPT_SECONDS = 60.0
SEAL_CHECK_INTERVALS = 60
DROPS_PER_KEEP = 10

_REST_FACTOR = 10  # a chore that has grown slow takes at most a tenth of the time


class Monitor:
    def __init__(self, service: Service) -> None:
        self._service, self._interval = service, service.interval
        self._targets = [
            Target(url, service.ledger, 2 * service.interval) for url in dict.fromkeys(service.config.alerts)
        ]
        self._stopping = threading.Event()
        self._receipt_due = 0.0

    def start(self) -> None:
        health = self._service.health
        chores: list[tuple[Callable[[], object], float]] = [
            (self._audit, self._interval),
            (self._service.receipt_store.check_seals, self._interval * SEAL_CHECK_INTERVALS),
            *((target.deliver, min(self._interval, 1.0)) for target in self._targets),
            *((partial(target.tell_of_outage, health), min(self._interval, 1.0)) for target in self._targets),
        ]
        if (keep := self._service.config.keep) is not None:
            pause = min(self._interval * SEAL_CHECK_INTERVALS, max(keep / DROPS_PER_KEEP, self._interval))
            chores.append((partial(self._service.receipt_store.drop_older, keep), pause))
        for chore in chores:
            threading.Thread(target=self._repeat, args=chore, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _repeat(self, chore: Callable[[], object], pause: float) -> None:
        while not self._stopping.is_set():
            started = time.thread_time()
            try:
                chore()
            except (StoreError, OSError) as error:  # the watcher must outlive a database that is down
                log_now_and_then(logging.ERROR, str(error))
            except Exception:
                log.exception("a chore failed")
            self._stopping.wait(max(pause, (time.thread_time() - started) * _REST_FACTOR))

    def _audit(self) -> None:
        health, config, began = self._service.health, self._service.config, time.time()
        is_due = time.monotonic() >= self._receipt_due
        try:
            audit = self._judge_and_note(leaves_receipt=is_due or health.is_suspect or not health.is_well)
        except Exception:
            health.note_failure(began)
            raise
        health.note_success()
        if config.markers is not None:
            with _logging_failure("the markers could not be written"):
                keep_markers(Path(config.markers), audit.jobs)
        if is_due:
            self._receipt_due = time.monotonic() + RECEIPT_SECONDS
            if config.ping is not None:
                with _logging_failure(f"{host_of(config.ping)} could not be pinged"):
                    fetch(config.ping)

    def _judge_and_note(self, *, leaves_receipt: bool) -> Audit:
        service = self._service
        as_of, audit = service.receipt_store.now(), service.audit()
        noted = [target.note(audit, as_of) for target in self._targets]
        if noted and all(noted):
            service.receipt_store.note_reported(told_failures(audit))
        if leaves_receipt:
            service.health.is_suspect = False
            service.receipt_store.record(own_receipt(audit))
        return audit


@contextmanager
def _logging_failure(words: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log_now_and_then(logging.ERROR, f"{words}: {error}")
