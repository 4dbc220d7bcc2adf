"""One logical request, one completion. No I/O.

Invariants: at most one attempt is active; a retry needs an allowance, which only a 429 or 503 gives; and once there
is a result, only `begin` changes anything.
"""

from typing import Any

RETRYABLE_STATUSES = (429, 503)


class LogicalRequest:
    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self.result: tuple[str, Any] | None = None
        self.attempts = 0
        self._is_active = False
        self._may_retry = False

    def launch(self) -> None:
        if self.result is None and self.attempts == 0:
            self.attempts, self._is_active = 1, True

    def response(self, generation: int, status: int, payload: Any = None) -> None:
        if self.result is not None or not self._is_active or generation != self.attempts:
            return
        self._is_active = False
        if status in RETRYABLE_STATUSES:
            self._may_retry = True
        else:
            self.result = ("success", payload) if 200 <= status < 300 else ("failure", status)

    def retry(self) -> None:
        if self.result is None and self._may_retry:
            self.attempts, self._is_active, self._may_retry = self.attempts + 1, True, False

    def cancel(self) -> None:
        self.result = self.result or ("cancelled", None)
