"""Finding the first of many without looking at them all, so that grading stays linear in the history's length."""

from collections import Counter, defaultdict
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

from indoubt.history.events import Identity

Rank = tuple[Any, int]
_Names = tuple[str, ...]


def first[Item: (int, str, Rank)](heap: list[Item], qualifies: Callable[[Item], object]) -> Item | None:
    """Drops what no longer qualifies, so an item must be pushed again whenever it qualifies anew."""
    while heap and not qualifies(heap[0]):
        heappop(heap)
    return heap[0] if heap else None


class ByIdentity:
    """Two identities match if they agree on every field that both have."""

    def __init__(self) -> None:
        self._added: dict[_Names, list[tuple[Identity, Rank]]] = defaultdict(list)
        # Which fields are shared depends on who asks, so each view is brought up to date only when it is asked for.
        self._heaps: dict[tuple[_Names, _Names, _Names], list[Rank]] = defaultdict(list)
        self._indexed: Counter[tuple[_Names, _Names]] = Counter()

    def add(self, identity: Identity, rank: Rank) -> None:
        self._added[tuple(sorted(identity))].append((identity, rank))

    def first_match(self, identity: Identity, qualifies: Callable[[Rank], object]) -> Rank | None:
        found = []
        for names, added in self._added.items():
            shared = tuple(name for name in names if name in identity)
            for fields, rank in added[self._indexed[names, shared] :]:
                heappush(self._heaps[names, shared, tuple(fields[name] for name in shared)], rank)
            self._indexed[names, shared] = len(added)
            found.append(first(self._heaps[names, shared, tuple(identity[name] for name in shared)], qualifies))
        return min(filter(None, found), default=None)
