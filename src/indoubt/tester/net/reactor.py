"""One thread serves all of a run's sockets, so "nothing is readable" means that no reply is owed."""

import select
from collections.abc import Callable
from typing import Protocol

_MOST_AT_ONCE = 64


class Closable(Protocol):
    def close(self) -> None: ...


class Reactor:
    """Calls back for each descriptor that is ready."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, tuple[Callable[[], None], str | None]] = {}
        # The worker whose connection is being served. What is watched meanwhile is taken to be that worker's too.
        self.owner: str | None = None
        self._changed: set[int] = set()  # since the kernel last said what is ready
        self.pipes: set[Closable] = set()  # closed with the reactor, if they are still open then

    def watch(self, descriptor: int, callback: Callable[[], None], *, writable: bool = False) -> None:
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
        ready = self._epoll.poll(seconds, _MOST_AT_ONCE)
        self._changed.clear()
        for descriptor, _ in ready:
            # An earlier callback may have closed this descriptor, or even reused its number.
            if descriptor not in self._changed:
                callback, self.owner = self._callbacks[descriptor]
                callback()
        self.owner = None
        return bool(ready)

    def close(self) -> None:
        for pipe in list(self.pipes):
            pipe.close()
        self._epoll.close()
        self._callbacks.clear()
