"""Limits on how often something may be asked."""

import logging
import time
from collections import Counter

from indoubt.server.log import log_now_and_then
from indoubt.server.refusals import RefusedError

DEFAULT_MAX_PINGS = 1000  # a second, for each token
MAX_BAD_TOKENS = 100  # a second, from one address. Each costs a look in the database


class RateLimit:
    """Counts within each second of the clock."""

    def __init__(self, most: int, what: str) -> None:
        self._most, self._what = most, what
        self._second, self._counts = 0, Counter[str]()

    def check(self, who: str) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._counts = second, Counter()
        if self._counts[who] >= self._most:
            message = f"over the limit of {self._most:,} {self._what} a second"
            log_now_and_then(logging.WARNING, f"{who} is {message}")
            raise RefusedError(429, "TOO_MANY", message)

    def count(self, who: str) -> None:
        self._counts[who] += 1
