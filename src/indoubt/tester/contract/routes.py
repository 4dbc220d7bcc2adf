"""Routes such as `POST /orders/{order}/refund`."""

import functools
import re
from urllib.parse import unquote

METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE")
SAFE_METHODS = METHODS[:3]

_PART = re.compile(r"\{([A-Za-z_]\w*\+?)\}")  # with a plus, it may span segments


def normalise_route(text: str) -> str:
    words = text.split()
    if len(words) != 2 or words[0].upper() not in METHODS or not words[1].startswith("/"):
        raise ValueError(f'{text!r} is not a method and a path; write it like "POST /refunds"')
    method, path = words
    if "?" in path:
        raise ValueError(f"{text!r} has a query; give the path alone, since any query matches")
    names = [name.removesuffix("+") for name in _PART.findall(path)]
    if len(set(names)) != len(names) or re.search(r"[{}]", _PART.sub("", path)):
        raise ValueError(f"{text!r} has a bad or repeated part; write parts like /orders/{{order}}")
    return f"{method.upper()} {path.rstrip('/') or '/'}"


def match_route(route: str, method: str, path: str) -> dict[str, str] | None:
    """The values of the route's parts, or None if the request is not for this route."""
    line = f"{method} {path.rstrip('/') or '/'}"
    # A vendor's spec has thousands of routes, and most are ruled out by their ends, with no pattern compiled.
    if not line.startswith(route.partition("{")[0]) or not line.endswith(route.rpartition("}")[2]):
        return None
    found = _pattern(route).fullmatch(line)
    return {name: unquote(value) for name, value in found.groupdict().items()} if found else None


@functools.lru_cache(maxsize=16_384)
def _pattern(route: str) -> re.Pattern[str]:
    pieces = _PART.split(route)
    return re.compile("".join(_group(piece) if index % 2 else re.escape(piece) for index, piece in enumerate(pieces)))


def _group(part: str) -> str:
    return f"(?P<{part[:-1]}>.+)" if part.endswith("+") else f"(?P<{part}>[^/]+)"
