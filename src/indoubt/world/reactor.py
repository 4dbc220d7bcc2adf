"""One thread serves all of a run's sockets, so "nothing is readable" means that no reply is owed."""

import selectors
from collections.abc import Callable
from typing import Protocol


class Closable(Protocol):
    def close(self) -> None: ...


class Reactor:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.pipes: set[Closable] = set()  # closed with the reactor, if they are still open then

    def watch(self, descriptor: int, callback: Callable[[], None], *, writable: bool = False) -> None:
        self.forget(descriptor)
        self._selector.register(descriptor, selectors.EVENT_WRITE if writable else selectors.EVENT_READ, callback)

    def forget(self, descriptor: int) -> None:
        if descriptor in self._selector.get_map():
            self._selector.unregister(descriptor)

    def poll(self, seconds: float) -> bool:
        """Serve what is ready within `seconds`, and say whether anything was."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            # An earlier callback may have closed this descriptor, or even reused its number.
            if self._selector.get_map().get(key.fd) is key:
                key.data()
        return bool(ready)

    def close(self) -> None:
        for pipe in list(self.pipes):
            pipe.close()
        self._selector.close()
