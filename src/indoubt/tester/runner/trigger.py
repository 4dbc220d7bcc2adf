"""Gives a long-lived agent its job once it is ready, and tells when that job is over."""

import copy
import re
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec

from indoubt.tester.boundaries.base import Helpers
from indoubt.tester.contract.model import Agent
from indoubt.tester.net.http_client import Exchange
from indoubt.tester.net.http_server import Request
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.runner.output import Stream
from indoubt.tester.sandbox.processes import Process

_ACCEPTED = 202


class JobTrigger:
    """For one worker. A restart makes a new one, and so sends the trigger again."""

    def __init__(
        self,
        agent: Agent,
        worker: Process,
        output: tuple[Stream, Stream],
        reactor: Reactor,
        helpers: Helpers,
        on_answer: Callable[[bytes], None],
    ) -> None:
        self.status: int | None = None
        self.is_cut_off = False
        self.on_sent: Callable[[], None] = lambda: None
        assert agent.trigger is not None
        self._trigger, self._worker, self._output = agent.trigger, worker, output
        self._reactor, self._helpers = reactor, helpers
        self._on_answer = on_answer
        self._ready = agent.ready or ""
        self._is_sent = self._is_asking = self._is_second = False
        self._sender: Process | None = None

    def again(self, on_answer: Callable[[bytes], None]) -> JobTrigger:
        """The same job, delivered to the same process once more."""
        second = copy.copy(self)
        second.status, second._sender, second._on_answer, second._is_second = None, None, on_answer, True
        second._is_sent = second._is_asking = second.is_cut_off = False
        return second

    def advance(self) -> None:
        if self._is_sent or self._is_asking:
            return
        if self._is_second:
            self._send()
        elif self._ready.startswith("http"):
            self._is_asking = True
            self._request("GET", self._ready, {}, b"", self._hear_readiness)
        elif any(re.search(self._ready, stream.tail.decode(errors="replace")) for stream in self._output):
            self._send()

    def is_over(self, has_claimed: bool) -> bool:
        """A queue, or a 202, says nothing of the outcome. Then only the worker's own claim ends the job."""
        if self._trigger.request is None:
            is_queued = self._sender is not None and (not self._is_second or self._sender.code is not None)
            return has_claimed and is_queued
        return self.status is not None and (has_claimed or self.status != _ACCEPTED)

    @property
    def failure(self) -> str | None:
        code = self._sender and self._sender.code
        return f"the trigger's command exited {code}" if code else None

    def _hear_readiness(self, exchange: Exchange) -> None:
        self._is_asking = False
        if exchange.is_complete and (exchange.status or 500) < 500:
            self._send()

    def _send(self) -> None:
        self._is_sent, trigger = True, self._trigger
        if trigger.request is None:
            self._sender = self._helpers.start_helper(trigger.command or [], [], {})
            self.on_sent()
            return
        method, url = trigger.request.split(" ", 1)
        body = b"" if trigger.json is None else msgspec.json.encode(trigger.json)
        headers = ({"content-type": "application/json"} if body else {}) | trigger.headers
        self._request(method, url, headers, body, self._hear_answer)

    def _hear_answer(self, exchange: Exchange) -> None:
        if exchange.is_complete:
            self._on_answer(b" ".join(exchange.body.splitlines()))
        self.status, self.is_cut_off = exchange.status if exchange.is_complete else 502, not exchange.is_complete

    def _request(
        self, method: str, url: str, headers: dict[str, str], body: bytes, then: Callable[[Exchange], None]
    ) -> None:
        parts = urlsplit(url)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        request = Request(method, target, {"host": parts.netloc} | headers, body)

        def on_connected(connection: socket.socket) -> None:
            exchange: Exchange = Exchange(
                self._reactor, connection, request, lambda _: then(exchange) if exchange.pipe.is_closed else None
            )
            if then == self._hear_answer:
                self.on_sent()

        self._helpers.dialer.connect(parts.port or 80, self._worker, on_connected)
