"""A profile's lists: which objects match a request, and which page of them it asks for."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode

import msgspec

from indoubt.history.schedule import as_text
from indoubt.tester.boundaries.http.profile import Operation, Paging
from indoubt.tester.boundaries.http.state import StoredObject
from indoubt.tester.boundaries.payload import MISSING, Payload, field_value
from indoubt.tester.net.http_server import Request

_TERM = re.compile(r"""(-?)(?:([\w.]+(?:\[[^\]]*\])?)[:~=])?("[^"]*"|'[^']*'|\S+)""")


def matches(fields: Payload, query: Payload, operation: Operation, paging: Paging) -> bool:
    """A filter on something that the object was not given is left out, as real services leave out unknown ones."""
    for name, wanted in query.items():
        own_name = operation.filters.get(name, name)
        value = field_value(fields, own_name.removesuffix("*"))
        if not own_name:
            continue
        if name == operation.search:
            is_match = _is_found_by(as_text(wanted), fields, paging)
        elif value is MISSING or wanted == "all":
            is_match = wanted == "all" or name not in operation.filters
        elif own_name.endswith("*"):
            is_match = as_text(value).startswith(as_text(wanted))
        elif isinstance(value, list):
            each_wanted = wanted if isinstance(wanted, list) else as_text(wanted).split(",")
            is_match = set(map(as_text, each_wanted)) <= set(map(as_text, value))
        else:
            is_match = as_text(value) == as_text(wanted)
        if not is_match:
            return False
    return True


def _is_found_by(search: str, fields: Payload, paging: Paging) -> bool:
    text = msgspec.json.encode(fields).decode().lower()
    for is_negated, qualifier, quoted in _TERM.findall(search.lower()):
        words = quoted.strip("\"'<>[]()")
        if f"{qualifier}:{words}" in paging.search_excludes and not is_negated:
            return False
        if is_negated or qualifier in paging.search_ignores or words in ("and", "or", "not", "="):
            continue
        if words not in text:
            return False
    return True


def page_of(
    found: list[StoredObject], query: Payload, request: Request, operation: Operation, paging: Paging
) -> tuple[list[StoredObject], dict[str, Any]]:
    """With the fields that a template needs in order to point at the next page."""
    found = found[::-1] if paging.newest_first and not operation.oldest_first else found
    size = max(1, min(_number(query, paging.size) or paging.usual_size, paging.largest_size))
    page = _number(query, [paging.page or ""]) or paging.first_page
    ids = [each.fields.get("id") for each in found]
    if (after := query.get(paging.after or "")) is not None:
        start = ids.index(after) + 1 if after in ids else len(found)
    else:
        start = _number(query, paging.offset) or max(0, page - paging.first_page) * size
    shown, has_more = found[start : start + size], start + size < len(found)
    facts: dict[str, Any] = {
        "has_more": has_more,
        "total": len(found),
        "count": len(shown),
        "size": size,
        "number": page,
    }
    if has_more:
        others = [pair for pair in parse_qsl(request.query) if pair[0] != paging.page]
        next_query = urlencode([*others, (paging.page or "page", page + 1)])
        facts |= {"next_offset": str(start + size), "next_target": f"{request.path}?{next_query}"}
    return shown, facts


def _number(query: Payload, names: list[str]) -> int:
    texts = (as_text(query[name]) for name in names if name in query)
    return next((int(text) for text in texts if text.isdecimal() and len(text) < 10), 0)
