"""Joins the boundaries to the engine: their calls go in, and its commands about calls come back out."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from indoubt.tester.boundaries.base import Accepted, Boundary, Caller
from indoubt.tester.engine import commands, inputs
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.net.reactor import Reactor


class Switchboard:
    """Knows which boundary and which caller each pending call has."""

    def __init__(self, dispatch: Callable[[inputs.Input], None], catch_up: Callable[[], None]) -> None:
        self._dispatch, self._catch_up = dispatch, catch_up
        self._routes: dict[Call, tuple[Boundary, Caller | None]] = {}
        self._listeners: list[socket.socket] = []

    def listen(self, reactor: Reactor, listener: socket.socket, accept: Callable[[Accepted], None]) -> None:
        def on_ready() -> None:
            try:
                connection, address = listener.accept()
            except BlockingIOError, ConnectionError:
                return
            accept((connection, address[1] if isinstance(address, tuple) else 0))

        reactor.watch(listener.fileno(), on_ready)
        if listener.family != socket.AF_UNIX:  # a helper that lives on may be asking there
            self._listeners.append(listener)

    def drop_waiting_connections(self) -> None:
        """Discard what a dead worker left that was never accepted."""
        for listener in self._listeners:
            with suppress(BlockingIOError):
                while True:
                    listener.accept()[0].close()

    def submit(self, worker: str, boundary: Boundary, caller: Caller | None, call: Call) -> None:
        self._routes[call] = boundary, caller
        self._dispatch(inputs.CallArrived(worker, call))

    def perform(self, call: Call) -> None:
        def done(answer: Answer | None) -> None:
            if not call.type.is_local:
                self._catch_up()
            self._dispatch(inputs.CallPerformed(call, answer))

        boundary, caller = self._routes[call]
        with boundary.serving(call.service, caller):
            boundary.perform(call, done)

    def deliver(self, call: Call) -> None:
        _, caller = self._routes.pop(call)
        if caller is not None and call.answer is not None:
            caller.deliver(call.answer.response)

    def render(self, command: commands.Render) -> None:
        call = command.call
        boundary, caller = self._routes[call]
        if caller is None:
            return
        if command.sees == "silence":
            caller.withhold(partial(self._dispatch, inputs.CallerLeft(call)))
            return
        self._routes[call] = boundary, None  # it may yet land, and its connection may by then carry another call
        if command.sees == "disconnect" or command.fault is None:
            caller.disconnect()
        elif (reply := caller.render(call, command.sees, command.fault)) is not None:
            self._dispatch(inputs.FaultRendered(call, reply))
