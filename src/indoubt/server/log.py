"""The server's log. What goes wrong for every request is said once a minute."""

import logging
import time

REPEAT_SECONDS = 60.0

log = logging.getLogger("indoubt.server")
_said: dict[str, float] = {}


def log_now_and_then(level: int, message: str) -> None:
    now = time.monotonic()
    for old in [each for each, moment in list(_said.items()) if now - moment > REPEAT_SECONDS]:
        _said.pop(old, None)
    if message not in _said:
        _said[message] = now
        log.log(level, "%s", message)
