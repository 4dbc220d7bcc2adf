"""What the server does unasked: audit, send alerts, and check the seals. Each has a thread, so none delays another."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from indoubt.server.alerts import Target
from indoubt.server.service import Service
from indoubt.store.base import StoreError
from indoubt.watch.audit import own_receipt
from indoubt.watch.markers import keep_markers
from indoubt.watch.sources import fetch

RECEIPT_SECONDS = 60.0
SEAL_CHECK_INTERVALS = 60

_REST_FACTOR = 10  # a chore that has grown slow takes at most a tenth of the time

_log = logging.getLogger("indoubt.server")


class Monitor:
    def __init__(self, service: Service, interval: float) -> None:
        self._service, self._interval = service, interval
        self._targets = [Target(url, service.ledger, 2 * interval) for url in dict.fromkeys(service.config.alerts)]
        self._stopping = threading.Event()
        self._receipt_due = 0.0

    def start(self) -> None:
        chores: list[tuple[Callable[[], object], float]] = [
            (self._audit, self._interval),
            (self._service.receipt_store.check_seals, self._interval * SEAL_CHECK_INTERVALS),
            *((target.deliver, min(self._interval, 1.0)) for target in self._targets),
        ]
        for chore in chores:
            threading.Thread(target=self._repeat, args=chore, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _repeat(self, chore: Callable[[], object], pause: float) -> None:
        while not self._stopping.is_set():
            started = time.thread_time()
            try:
                chore()
            except Exception as error:  # the watcher must outlive a database that is down
                _log.error("%s", error, exc_info=not isinstance(error, StoreError | OSError))
            self._stopping.wait(max(pause, (time.thread_time() - started) * _REST_FACTOR))

    def _audit(self) -> None:
        service, config = self._service, self._service.config
        as_of, audit = service.receipt_store.now(), service.audit()
        for target in self._targets:
            target.note(audit, as_of)
        if time.monotonic() >= self._receipt_due:
            self._receipt_due = time.monotonic() + RECEIPT_SECONDS
            service.receipt_store.record(own_receipt(audit))
            if config.ping is not None:
                fetch(config.ping)
        if config.markers is not None:
            keep_markers(Path(config.markers), audit.jobs)
