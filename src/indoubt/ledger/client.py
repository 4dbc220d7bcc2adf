"""Requests to `indoubt serve`. Each is safe to send twice, so a server that restarts costs only a pause."""

import http.client
import os
import ssl
import time
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec

from indoubt.ledger.errors import Denied
from indoubt.ledger.protocol import Problem
from indoubt.store.base import StoreError

TOKEN_VARIABLE = "INDOUBT_TOKEN"

_UNAVAILABLE = (429, 502, 503, 504)
_LONGEST_REPLY_SECONDS = 3600  # for the requests that read a whole history


class Client:
    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        if not (token and token.isascii() and token.isprintable()):
            raise StoreError(f"{self.name} needs a token: set {TOKEN_VARIABLE}. `indoubt token create` makes one")
        try:
            self._address = parts.hostname or "", parts.port
        except ValueError as error:
            raise StoreError(f"{self.name}: {error}") from None
        self._prefix = f"{parts.path.rstrip('/')}/v1/"
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._timeout = timeout
        self._idle: list[tuple[int, http.client.HTTPConnection]] = []

    def get(self, path: str, reply: Any, *, is_slow: bool = False, **query: object) -> Any:
        given = {name: value for name, value in query.items() if value is not None}
        return self._ask("GET", f"{path}?{urlencode(given)}", None, reply, is_slow)

    def post(self, path: str, body: object, reply: Any, *, is_slow: bool = False) -> Any:
        return self._ask("POST", path, msgspec.json.encode(body), reply, is_slow)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    def _ask(self, method: str, path: str, body: bytes | None, reply: Any, is_slow: bool) -> Any:
        deadline, pause = time.monotonic() + self._timeout, 0.0
        while True:
            try:
                status, data = self._exchange(method, self._prefix + path, body, is_slow)
                if status not in _UNAVAILABLE or time.monotonic() > deadline:
                    break
            except (OSError, http.client.HTTPException) as error:
                if isinstance(error, ssl.SSLCertVerificationError) or time.monotonic() > deadline:
                    raise StoreError(f"{self.name} cannot be reached: {error}") from error
            time.sleep(pause)  # none at first: the server may only have closed an idle connection
            pause = min(pause * 2 or 0.01, 0.5)
        try:
            answer = msgspec.json.decode(data, type=reply if status == 200 else Problem)
        except msgspec.DecodeError:
            raise StoreError(f"{self.name} answered {status}, and not as an indoubt server does") from None
        if status != 200:
            raise self._error(status, answer)
        return answer

    def _exchange(self, method: str, target: str, body: bytes | None, is_slow: bool) -> tuple[int, bytes]:
        connection = self._connection()
        try:
            connection.request(method, target, body, self._headers)
            connection.sock.settimeout(_LONGEST_REPLY_SECONDS if is_slow else self._timeout)
            response = connection.getresponse()
            data = response.read()
        except BaseException:
            connection.close()
            raise
        self._idle.append((os.getpid(), connection))
        return response.status, data

    def _connection(self) -> http.client.HTTPConnection:
        try:
            while True:
                owner, connection = self._idle.pop()
                if owner == os.getpid():  # after a fork, the parent is still using it
                    return connection
                connection.close()
        except IndexError:
            if self._tls is None:
                return http.client.HTTPConnection(*self._address, timeout=self._timeout)
            return http.client.HTTPSConnection(*self._address, timeout=self._timeout, context=self._tls)

    def _error(self, status: int, problem: Problem) -> Exception:
        if status == 403:
            denial = Denied(problem.message)
            denial.reason = problem.error
            return denial
        if problem.error == "NOT_FOUND":
            return LookupError(problem.message)
        if status in (400, 413):
            return ValueError(problem.message)
        return StoreError(f"{self.name}: {problem.message}")
