"""An HTTP write through the ledger, with httpx or httpx2. Each request sent is one durable attempt."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Unpack

import msgspec

from indoubt.history.ledger import Effect
from indoubt.ledger import values, version1
from indoubt.ledger.attempts import ANY_FUNCTION
from indoubt.ledger.call import Steps
from indoubt.ledger.context import current
from indoubt.ledger.errors import NotApplied
from indoubt.ledger.http_answers import Judge, read_failure, read_success
from indoubt.ledger.ledger import Ledger
from indoubt.ledger.logical_request import LogicalRequest
from indoubt.ledger.payloads import encode_payload, hidden
from indoubt.ledger.policy import Policy, PolicyOptions
from indoubt.ledger.shells import drive, drive_async
from indoubt.ledger.tables import check_write_action

# By name, so that neither package need be imported. No byte of the request has left when these are raised.
_NEVER_SENT = {"ConnectError", "ConnectTimeout", "PoolTimeout"}
_NEVER_SENDABLE = {"UnsupportedProtocol"}
_HEADER = re.compile(rb"[\w!#$%&'*+.^`|~-]+:(\S([^\r\n\0]*\S)?)?")


class HttpWriter:
    """`key_header` says that the service honours that header, and so makes writes replay-safe.

    `applied` takes a 2xx response, and returns True, False, or None if it is unclear.
    """

    def __init__(
        self,
        ledger: Ledger,
        client: Any,
        *,
        key_header: str | None = None,
        quote_key: bool = False,
        not_applied: Iterable[int] = (),
        applied: Judge | None = None,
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
        self._judge = applied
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
        exclude: Iterable[str] = (),
        reconcile: Callable[[], Any] | None = None,
        job: str | None = None,
        action: str | None = None,
        resource: str | None = None,
    ) -> Any:
        """The reply's body, parsed if it is JSON. With an async client, await it.

        Headers and the fields in `exclude` are never stored, and the URL only as its host and a digest.
        """
        if json is not None and data is not None:
            raise ValueError("give json or data, not both")
        form, body = ("json", msgspec.json.decode(values.encode(json))) if data is None else ("data", data)
        for part in (data, params):
            _check_form_values(part)
        ignored, excluded = _pick(body, ignore), _pick(body, exclude)
        compared = {name: body[name] for name in body if name not in ignored | excluded} if ignored | excluded else body
        # A bad header or URL must show now, and not once an attempt is on record.
        target = self._client.build_request(method, url, params=params, headers=headers, data=data)
        self._check_sendable(target)
        logical = LogicalRequest()

        def send(first: str | None) -> Any:
            sent = body | msgspec.json.decode(first) if first and first != stored_ignored else body
            request = self._client.build_request(method, url, params=params, headers=headers, **{form: sent})
            if self._key_header:
                request.headers[self._key_header] = f"{self._quote}{current().key}{self._quote}"
            exchange = _Exchange(logical, self._refusals, self._judge, request, has_key=bool(self._key_header))
            return (exchange.run_async if self._is_async else exchange.run)(self._client)

        def is_same_as(record: Effect) -> bool:
            whole = compared | excluded if excluded else compared
            return version1.has_payload(record, {"method": target.method, "url": url, "params": params, "body": whole})

        stored_ignored = values.encode(ignored) if ignored else None
        place = {"host": target.url.netloc.decode(), "url": hidden(target.url.raw_path.partition(b"?")[0])}
        query = sorted(target.url.params.multi_items(), key=lambda pair: pair[0])
        steps: Steps = self._ledger.new_call(
            self._policy,
            send,
            None if reconcile is None else lambda _: reconcile(),
            key=key,
            job=job,
            action=check_write_action(action or f"{target.method} {target.url.host}"),
            origin=ANY_FUNCTION,
            resource=resource,
            payload=encode_payload({"method": target.method, **place, "params": hidden(query), "body": compared}),
            ignored=stored_ignored,
            is_same_as=is_same_as,
        ).steps()
        return (drive_async if self._is_async else drive)(self._ledger.backend, steps)

    def _check_sendable(self, request: Any) -> None:
        if self._client.is_closed:
            raise RuntimeError("the client has been closed")
        for name, value in request.headers.raw:
            if not _HEADER.fullmatch(name + b":" + value):  # httpx finds out only as it sends
                raise ValueError(f"the header {name.decode(errors='replace')} has a line break or space at an end")


def _pick(body: Any, names: Iterable[str]) -> dict[str, Any]:
    names = [names] if isinstance(names, str) else names
    return {name: body[name] for name in names if isinstance(body, dict) and name in body}


def _check_form_values(fields: Any) -> None:
    """httpx sends `str()` of whatever it does not know: asterisks for a secret, and a set in any order."""
    if isinstance(fields, dict):
        values.encode(fields)
        if name := next((name for name, value in fields.items() if isinstance(value, set | frozenset)), None):
            raise TypeError(f"{name} is a set, which httpx would send as one text; pass a sorted list")


class _Exchange:
    def __init__(
        self, logical: LogicalRequest, refusals: set[int], judge: Judge | None, request: Any, *, has_key: bool
    ) -> None:
        self._request, self._has_left = request, False
        self._logical = logical
        self._refusals = refusals
        self._judge = judge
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
            return read_success(response, self._judge)
        raise read_failure(response, self._refusals, has_key=self._has_key, may_retry=result is None)
