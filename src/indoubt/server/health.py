"""Whether the watcher itself is watching."""

import time
from dataclasses import dataclass

from indoubt.common.times import format_time

MISSED_AUDITS = 3  # so that a restart of the database wakes nobody


@dataclass(frozen=True)
class Outage:
    began: float
    ended: float | None = None

    def describe(self) -> tuple[str, str]:
        """A title and a body. Neither names the database."""
        if self.ended is None:
            words = "Nothing is being watched. Its log has the cause; most likely the database is down."
            return "the server is DOWN", f"It has been unable to audit since {format_time(self.began)}. {words}"
        span = f"from {format_time(self.began)} to {format_time(self.ended)}"
        return "the server is OK", f"It was unable to audit {span}. Pings that came meanwhile were refused."


class Health:
    """The monitor's audits keep it, and any thread reads it."""

    def __init__(self, interval: float) -> None:
        self.is_suspect = False  # a request has failed, so the next audit must prove that it can write
        self._patience = MISSED_AUDITS * interval
        self._failing_since: float | None = None
        self._last_outage: Outage | None = None

    @property
    def is_well(self) -> bool:
        return self._failing_since is None

    @property
    def outage(self) -> Outage | None:
        """The newest that lasted."""
        since = self._failing_since
        return Outage(since) if since is not None and time.time() - since >= self._patience else self._last_outage

    def note_failure(self, began: float) -> None:
        self._failing_since = self._failing_since or began

    def note_success(self) -> None:
        if (outage := self.outage) is not None and outage.ended is None:
            self._last_outage = Outage(outage.began, time.time())
        self._failing_since = None
