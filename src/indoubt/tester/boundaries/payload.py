"""A request's data as one table, whichever way it was encoded."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl
lazy import email.parser
lazy import email.policy

import msgspec

from indoubt.history.schedule import as_text
from indoubt.tester.boundaries.wording import as_first_worded
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Request

MAX_NESTING = 100

MISSING = sentinel("MISSING")

Payload = dict[str, Any]


def read_payload(request: Request) -> Payload:
    return read_form(request.query) | _read_body(request)


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def field_text(payload: Payload, name: str) -> str | None:
    """The field with this name or dotted path, or None if there is none."""
    value = field_value(payload, name)
    return None if value is MISSING else as_text(value)


def field_value(payload: Payload, name: str) -> Any:
    value: Any = payload
    for part in [name] if isinstance(payload, dict) and name in payload else name.split("."):
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part == "*":
            rest = name.partition("*.")[2]
            return [found for each in value if (found := field_value(each, rest)) is not MISSING] or MISSING
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return MISSING
    return value


def leaves(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    if depth > MAX_NESTING:
        raise UnservedError(f"the agent sent a payload nested deeper than the limit of {MAX_NESTING}")
    if isinstance(value, str) and value.startswith(("{", "[")):  # a queue's message, say, is JSON inside JSON
        with suppress(msgspec.DecodeError, RecursionError):
            value = msgspec.json.decode(value)
    if isinstance(value, dict | list) and value:
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, f"{path}.{name}" if path else str(name), depth + 1)
    else:
        yield path, as_first_worded(value) if isinstance(value, str) else value


def _read_body(request: Request) -> Payload:
    kind = request.headers.get("content-type", "")
    if not request.body:
        return {}
    # curl and urllib label any body as a form, so the first byte is the better guide.
    if request.body.lstrip()[:1] in (b"{", b"["):
        try:
            value = msgspec.json.decode(request.body)
        except RecursionError:
            raise UnservedError(f"the agent sent a payload nested deeper than the limit of {MAX_NESTING}") from None
        except ValueError:
            if "json" in kind:
                raise UnservedError("the agent sent a body that is labelled as JSON and is not") from None
        else:
            return value if isinstance(value, dict) else {"body": value}
    if kind.lower().startswith("multipart/"):
        return _read_multipart(kind, request.body)
    if b"=" in request.body and ("form-urlencoded" in kind.lower() or not kind):
        return read_form(request.body.decode(errors="backslashreplace"))
    return {"body": request.body.decode(errors="backslashreplace")}


def read_form(text: str) -> Payload:
    return _nest(parse_qsl(text, keep_blank_values=True, errors="backslashreplace"))


def _read_multipart(kind: str, body: bytes) -> Payload:
    # Parsed, because the boundary is random: as bytes, no retry would match its first attempt.
    parser = email.parser.BytesParser(policy=email.policy.HTTP)
    message = parser.parsebytes(b"Content-Type: %s\r\n\r\n%s" % (kind.encode("latin-1"), body))
    parts = (
        (part.get_param("name", "", "content-disposition"), part.get_payload(decode=True)) for part in message.walk()
    )
    return _nest((str(name), data.decode(errors="backslashreplace")) for name, data in parts if isinstance(data, bytes))


def _nest(pairs: Iterable[tuple[str, str]]) -> Payload:
    """`metadata[order]=A-17` is a nested table, and a name that repeats is a list."""
    payload: Payload = {}
    for name, value in pairs:
        *parents, last = re.findall(r"[^\[\]]+", name) or [name]
        table = payload
        for parent in parents:
            if not isinstance(table.get(parent), dict):
                table[parent] = {"": table[parent]} if parent in table else {}
            table = table[parent]
        if last not in table:
            table[last] = value
        elif isinstance(table[last], list):
            table[last].append(value)
        else:
            table[last] = [table[last], value]
    return payload
