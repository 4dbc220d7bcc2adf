"""Whether a tool's result reads like a failure."""

import re
from collections.abc import Iterable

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
