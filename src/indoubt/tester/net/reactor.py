"""One thread serves all of a run's sockets, so "nothing is readable" means that no reply is owed."""

import selectors
from collections.abc import Callable
from typing import Protocol


class Closable(Protocol):
    def close(self) -> None: ...


class Reactor:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._keys: dict[int, selectors.SelectorKey] = {}  # the selector's own map is slow to say no
        self.pipes: set[Closable] = set()  # closed with the reactor, if they are still open then

    def watch(self, descriptor: int, callback: Callable[[], None], *, writable: bool = False) -> None:
        self.forget(descriptor)
        events = selectors.EVENT_WRITE if writable else selectors.EVENT_READ
        self._keys[descriptor] = self._selector.register(descriptor, events, callback)

    def forget(self, descriptor: int) -> None:
        if self._keys.pop(descriptor, None):
            self._selector.unregister(descriptor)

    def poll(self, seconds: float) -> bool:
        """Serve what is ready within `seconds`, and say whether anything was."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            # An earlier callback may have closed this descriptor, or even reused its number.
            if self._keys.get(key.fd) is key:
                key.data()
        return bool(ready)

    def close(self) -> None:
        for pipe in list(self.pipes):
            pipe.close()
        self._selector.close()
        self._keys.clear()
