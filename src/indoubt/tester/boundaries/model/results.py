"""Whether a tool failed: by the words of its result, and by what became of its requests."""

import re
from collections.abc import Iterable, Sequence

from indoubt.history.events import AnyEvent, DatabaseCall, FaultFired, ModelReply, Outbound, Reply

_NEGATIONS = ("0", "no", "not", "without")


def failure_signs(text: str, words: Iterable[str]) -> set[str]:
    """Each failure word with enough of its neighbours to tell `"error": null` from `"error": "refused"`."""
    tokens = re.findall(r"[^\W_]+", text.lower())
    flat = " ".join(token if token == "0" or token.isalpha() else "#" for token in tokens)
    signs = set()
    for word in words:
        wanted = " ".join(re.findall(r"[^\W_]+", word.lower()))
        start = flat.find(wanted) if wanted else -1
        while start >= 0:
            *earlier, stem = flat[max(0, start - 40) : start].split(" ")
            rest = flat[start + len(wanted) : start + len(wanted) + 80].split(" ")[:2]
            negation = earlier[-1] if earlier and earlier[-1] in _NEGATIONS else ""
            signs.add(f"{negation} {stem}{wanted}{' '.join(rest)}")
            start = flat.find(wanted, start + 1)
    return signs


def plain_words(text: str) -> set[str]:
    """Without ids and numbers, which differ from one success to the next."""
    return {word for word in re.findall(r"\w+", text.lower()) if word.isalpha()}


def failed_statuses(events: Sequence[AnyEvent]) -> set[int]:
    """Of the requests that failed since the model last spoke, and were not made good. 0 stands for no reply."""
    start = next((index for index in range(len(events), 0, -1) if isinstance(events[index - 1], ModelReply)), 0)
    failed: dict[str, int] = {}  # by route
    for event in events[start:]:
        if isinstance(event, FaultFired) and isinstance(request := events[event.target - 1], Outbound):
            failed[request.route] = 0
        elif isinstance(event, FaultFired) and isinstance(events[event.target - 1], DatabaseCall):
            failed[""] = 0
        elif isinstance(event, DatabaseCall):
            failed.pop("", None)
        elif isinstance(event, Reply) and isinstance(request := events[event.request - 1], Outbound):
            if event.shows:
                failed.clear()
            elif event.outcome == "applied":
                failed.pop(request.route, None)
            elif request.role == "write" or request.route in failed:
                failed[request.route] = event.status
    return set(failed.values())
