"""What a service's answer says of a write: that it was applied, that it was refused, or neither."""

import re
import time
from collections.abc import Callable, Collection
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from indoubt.ledger.errors import Conflict, NotApplied

Judge = Callable[[Any], bool | None]

# Slack says of its `fatal_error` and `internal_error` that part of the work may have been done.
_MAY_HAVE_ACTED = re.compile(r"fatal|internal|time_?d?[_ ]?out|unavailable|unknown|partial|already|duplicate", re.I)
_THROTTLED = re.compile(r"rate.?limit", re.I)


class Refused(NotApplied):
    """The service answered that it did nothing."""

    response: Any = None


class AmbiguousAnswerError(Exception):
    """The service answered, and the write may or may not have been applied."""

    response: Any = None
    retry_after: float | None = None


def read_success(response: Any, judge: Judge | None) -> Any:
    """The body of a 2xx answer, unless it tells of a failure."""
    body = _body(response)
    was_applied = _judge_body(body) if judge is None else judge(response)
    if was_applied:
        return body
    if was_applied is None:
        raise _ambiguous(f"the service answered {response.status_code}, with an error in its body", response)
    is_throttled = isinstance(body, dict) and bool(_THROTTLED.search(str(body.get("error"))))
    raise _refused("the service refused the write in the body of its answer", response, may_retry=is_throttled)


def read_failure(response: Any, refusals: Collection[int], *, has_key: bool, may_retry: bool) -> Exception:
    status = response.status_code
    if has_key and status in (400, 422) and "idempoten" in response.text.lower():
        return Conflict("the service has seen this key with another payload, so a write under it may have happened")
    # Under a key, 409 means that an earlier attempt is still in flight.
    is_unclear = status in (408, 499) or (status == 409 and has_key) or not 400 <= status < 500
    if status in refusals or not is_unclear:
        return _refused(f"the service refused the write with {status}", response, may_retry=may_retry)
    return _ambiguous(f"the service answered {status}", response)


def _judge_body(body: Any) -> bool | None:
    if not isinstance(body, dict):
        return True
    errors = body.get("error") or body.get("errors")
    if body.get("ok") is False or body.get("success") is False:
        return None if _MAY_HAVE_ACTED.search(str(errors or body.get("message"))) else False
    if body.get("ok") is True or body.get("success") is True:
        return True
    # GraphQL, JSON-RPC and batches report errors so, and may have done part of the work.
    return None if errors or body.get("status") == "error" else True


def _refused(message: str, response: Any, *, may_retry: bool) -> Refused:
    error = Refused(message, retry_after=_retry_after(response) if may_retry else None)
    error.response = response
    return error


def _ambiguous(message: str, response: Any) -> AmbiguousAnswerError:
    error = AmbiguousAnswerError(message)
    error.response, error.retry_after = response, _retry_after(response)
    return error


def _body(response: Any) -> Any:
    try:
        return response.json()
    except ValueError:
        return response.text


def _retry_after(response: Any) -> float:
    text = response.headers.get("Retry-After", "").strip()
    try:
        if text.isdecimal():
            return float(text)
        moment = parsedate_to_datetime(text)
        return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
    except ValueError:
        return 0.0
