"""One connection on which the probe asks what to do, and waits."""

import socket
from collections.abc import Callable
from typing import Any

import msgspec

from indoubt.history.events import AnyEvent
from indoubt.history.schedule import Fault
from indoubt.tester.engine.calls import Call
from indoubt.tester.faults import Sees
from indoubt.tester.net.pipes import Lines, Pipe
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.probe.protocol import Message, Raise, decode


class ProbeCaller:
    """A failure reaches the agent as an exception."""

    def __init__(self, reactor: Reactor, connection: socket.socket, on_question: Callable[[Any], None]) -> None:
        self._pipe = Pipe.over(reactor, connection, Lines(self._receive))
        self._on_question = on_question
        self._on_report: Callable[[Any], None] | None = None

    def ask(self, order: Message, on_report: Callable[[Any], None]) -> None:
        """`on_report` gets the probe's next message, or None if the worker dies first."""
        if self._pipe.is_closed:
            on_report(None)
        else:
            self._on_report = on_report
            self.deliver(order)

    def deliver(self, response: Message) -> None:
        # Not the protocol's own encoder: a contract's `reply` may hold dates.
        self._pipe.send(msgspec.json.encode([type(response).__name__, *response]) + b"\n")

    def render(self, call: Call, sees: Sees, fault: Fault) -> AnyEvent | None:
        self.disconnect()
        return None

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        self.deliver(Raise("builtins.TimeoutError", prefers_librarys=True))

    def disconnect(self) -> None:
        self.deliver(Raise("builtins.ConnectionError"))

    def reject(self) -> None:
        self.deliver(Raise("builtins.RuntimeError"))

    def _receive(self, line: bytes | None) -> None:
        message = None if line is None else decode(line)
        on_report, self._on_report = self._on_report, None
        if on_report is not None:
            on_report(message)
        elif message is not None:
            self._on_question(message)
