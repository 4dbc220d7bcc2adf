"""One thread serves all of a run's sockets, so "nothing is readable" means that no reply is owed."""

import select
from collections.abc import Callable
from typing import Protocol

_MOST_AT_ONCE = 64
_MOST_ROUTINE_ROUNDS, _ROUTINE_SECONDS = 100, 0.001

Callback = Callable[[], bool | None]  # True if that was routine, and no reason for the loop around it to look up


class Closable(Protocol):
    def close(self) -> None: ...


class Reactor:
    """Calls back for each descriptor that is ready."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, tuple[Callback, str | None]] = {}
        # The worker whose connection is being served. What is watched meanwhile is taken to be that worker's too.
        self.owner: str | None = None
        self._changed: set[int] = set()  # since the kernel last said what is ready
        self.pipes: set[Closable] = set()  # closed with the reactor, if they are still open then

    def watch(self, descriptor: int, callback: Callback, *, writable: bool = False) -> None:
        _, owner = self._callbacks.get(descriptor, (None, self.owner))
        self.forget(descriptor)
        self._epoll.register(descriptor, select.EPOLLOUT if writable else select.EPOLLIN)
        self._callbacks[descriptor] = callback, owner

    def forget(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None):
            self._changed.add(descriptor)
            self._epoll.unregister(descriptor)

    def poll(self, seconds: float) -> bool:
        """Serve what is ready within `seconds`, and say whether anything was."""
        if not (ready := self._epoll.poll(seconds, _MOST_AT_ONCE)):
            return False
        for _ in range(_MOST_ROUTINE_ROUNDS):
            if not self._serve(ready) or not (ready := self._epoll.poll(min(seconds, _ROUTINE_SECONDS), _MOST_AT_ONCE)):
                break
        return True

    def _serve(self, ready: list[tuple[int, int]]) -> bool:
        is_routine = True
        self._changed.clear()
        for descriptor, _ in ready:
            # An earlier callback may have closed this descriptor, or even reused its number.
            if descriptor not in self._changed:
                callback, self.owner = self._callbacks[descriptor]
                is_routine = bool(callback()) and is_routine
        self.owner = None
        return is_routine

    def close(self) -> None:
        for pipe in list(self.pipes):
            pipe.close()
        self._epoll.close()
        self._callbacks.clear()
