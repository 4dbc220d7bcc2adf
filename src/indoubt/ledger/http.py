"""An HTTP write through the ledger, with httpx or httpx2. Each request sent is one durable attempt."""

import inspect
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, Unpack

import msgspec

from indoubt.ledger import values
from indoubt.ledger.call import Steps
from indoubt.ledger.context import current
from indoubt.ledger.errors import NotApplied
from indoubt.ledger.ledger import Ledger
from indoubt.ledger.logical_request import LogicalRequest
from indoubt.ledger.policy import Policy, PolicyOptions
from indoubt.ledger.shells import drive, drive_async

# By name, so that neither package need be imported. No byte of the request has left when these are raised.
_NEVER_SENT = {"ConnectError", "ConnectTimeout", "PoolTimeout"}
_NEVER_SENDABLE = {"UnsupportedProtocol"}
_HEADER = re.compile(rb"[\w!#$%&'*+.^`|~-]+:(\S([^\r\n\0]*\S)?)?")


class Refused(NotApplied):
    """The service answered that it did nothing."""

    response: Any = None


class AmbiguousAnswerError(Exception):
    """The service answered, and the write may or may not have been applied."""

    response: Any = None
    retry_after: float | None = None


class HttpWriter:
    """`key_header` says that the service honours that header, and so makes writes replay-safe."""

    def __init__(
        self,
        ledger: Ledger,
        client: Any,
        *,
        key_header: str | None = None,
        quote_key: bool = False,
        not_applied: Iterable[int] = (),
        **options: Unpack[PolicyOptions],
    ) -> None:
        if options.setdefault("replay_safe", key_header is not None) and key_header is None:
            raise ValueError("replay_safe needs the key_header that the service honours")
        if not hasattr(client, "build_request"):
            raise TypeError(f"HttpWriter needs an httpx or httpx2 client, not a {type(client).__name__}")
        self._ledger = ledger
        self._client = client
        self._key_header = key_header
        self._quote = '"' if quote_key else ""
        self._refusals = {429, *not_applied}
        self._policy = Policy(**options)
        self._is_async = inspect.iscoroutinefunction(client.send)

    def post(self, url: str, **options: Any) -> Any:
        return self.request("POST", url, **options)

    def request(
        self,
        method: str,
        url: str,
        *,
        key: str,
        json: Any = None,
        data: dict[str, Any] | None = None,
        params: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        ignore: Iterable[str] = (),
        reconcile: Callable[[], Any] | None = None,
        job: str | None = None,
        action: str | None = None,
        resource: str | None = None,
    ) -> Any:
        """The reply's body, parsed if it is JSON. With an async client, await it. Headers are never stored."""
        if json is not None and data is not None:
            raise ValueError("give json or data, not both")
        form, body = ("json", msgspec.json.decode(values.encode(json))) if data is None else ("data", data)
        ignored = {name: body[name] for name in ignore if isinstance(body, dict) and name in body}
        compared = {name: body[name] for name in body if name not in ignored} if ignored else body
        # A bad header or URL must show now, and not once an attempt is on record.
        self._check_sendable(self._client.build_request(method, url, params=params, headers=headers, data=data))
        logical = LogicalRequest()

        def send(first: str | None) -> Any:
            sent = compared | values.decode(first) if first else compared
            request = self._client.build_request(method, url, params=params, headers=headers, **{form: sent})
            if self._key_header:
                request.headers[self._key_header] = f"{self._quote}{current().key}{self._quote}"
            exchange = _Exchange(logical, self._refusals, request, has_key=bool(self._key_header))
            return (exchange.run_async if self._is_async else exchange.run)(self._client)

        steps: Steps = self._ledger.call_steps(
            self._policy,
            send,
            None if reconcile is None else lambda _: reconcile(),
            key=key,
            job=job,
            action=action or f"{method.upper()} {url.partition('?')[0]}",
            resource=resource,
            payload=values.encode({"method": method.upper(), "url": url, "params": params, "body": compared}),
            ignored=values.encode(ignored) if ignored else None,
            result_type=Any,
        )
        return (drive_async if self._is_async else drive)(self._ledger.backend, steps)

    def _check_sendable(self, request: Any) -> None:
        if self._client.is_closed:
            raise RuntimeError("the client has been closed")
        for name, value in request.headers.raw:
            if not _HEADER.fullmatch(name + b":" + value):  # httpx finds out only as it sends
                raise ValueError(f"the header {name.decode(errors='replace')} has a line break or space at an end")


class _Exchange:
    def __init__(self, logical: LogicalRequest, refusals: set[int], request: Any, *, has_key: bool) -> None:
        self._request, self._has_left = request, False
        self._logical = logical
        self._refusals = refusals
        self._has_key = has_key
        attempts = logical.attempts
        logical.retry()
        # Without an allowance the last request is over, and it is the ledger that has found a new one safe.
        if logical.attempts == attempts:
            logical.begin()
            logical.launch()
        self._generation = logical.attempts

    # A redirect would be a second request inside one attempt, and its failure would look like no send at all.
    def run(self, client: Any) -> Any:
        self._request.extensions["trace"] = self._trace
        with self._sending():
            response = client.send(self._request, follow_redirects=False)
        return self._read(response)

    async def run_async(self, client: Any) -> Any:
        async def trace(event: str, details: object) -> None:
            self._trace(event, details)

        self._request.extensions["trace"] = trace
        with self._sending():
            response = await client.send(self._request, follow_redirects=False)
        return self._read(response)

    def _trace(self, event: str, _: object) -> None:
        self._has_left |= "send_request" in event

    @contextmanager
    def _sending(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._logical.cancel()
            name = type(error).__name__
            # Hooks, auth flows and retrying transports make further requests inside one send.
            is_own = getattr(error, "_request", None) is self._request and not self._has_left
            if is_own and name in _NEVER_SENT | _NEVER_SENDABLE:
                retry_after = 0 if name in _NEVER_SENT else None
                raise NotApplied(f"the request was never sent: {name}", retry_after=retry_after) from error
            raise

    def _read(self, response: Any) -> Any:
        status = response.status_code
        self._logical.response(self._generation, status, response)
        result = self._logical.result
        if result is not None and result[0] == "success":
            return _body(response)
        # Under a key, 409 means that an earlier attempt is still in flight.
        is_unclear = status in (408, 499) or (status == 409 and self._has_key) or not 400 <= status < 500
        error: Refused | AmbiguousAnswerError
        if status in self._refusals or not is_unclear:
            error = Refused(f"the service refused the write with {status}")
            error.retry_after = _retry_after(response) if result is None else None
        else:
            error = AmbiguousAnswerError(f"the service answered {status}")
            error.retry_after = _retry_after(response)
        error.response = response
        raise error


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
