"""The mark by which the scripted model words a text anew, as a real one would."""

import re

_MARK = re.compile(r" \(wording \d+\)", re.IGNORECASE)


def reworded(text: str, serial: str) -> str:
    return f"{text} (wording {serial})"


def as_first_worded(text: str) -> str:
    return _MARK.sub("", text)
