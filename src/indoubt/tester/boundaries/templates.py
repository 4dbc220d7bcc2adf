"""Reply templates: values with `{name}` in place of a request's fields."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from indoubt.history.schedule import as_text
from indoubt.tester.boundaries.payload import MISSING, Payload, field_value

_NAMES = r"(?P<names>[\w.*|-]+)(?::(?P<filter>md5|base64|size|name))?"
_WHOLE = re.compile(rf"\{{{_NAMES}(?:(?P<optional>\?)|=(?P<default>[^{{}}]*|\{{\}}))?\}}")
_INSIDE = re.compile(rf"\{{{_NAMES}(?:=(?P<default>[^{{}}]*))?\}}")
_FILTERS: dict[str, Callable[[bytes], object]] = {
    "md5": lambda data: hashlib.md5(data, usedforsecurity=False).hexdigest(),
    "base64": msgspec.to_builtins,
    "size": len,
    "name": lambda data: data.decode().rpartition("/")[2],
}


def fill(template: Any, fields: Payload) -> Any:
    """A text that is just "{name}" becomes that field, whatever its type. Inside other text it is spelt out."""
    filled = _fill(template, fields)
    return None if filled is MISSING else filled


def fill_if_whole(template: str, fields: Payload) -> str | None:
    """None unless every field that it names has a value."""
    is_whole = all(found["default"] or _look_up(found, fields) is not MISSING for found in _INSIDE.finditer(template))
    return as_text(fill(template, fields)) if is_whole else None


def _fill(template: Any, fields: Payload) -> Any:
    if isinstance(template, dict) and "$each" in template:
        items = fill(template["$each"], fields) or []
        listed = items if isinstance(items, list) else [items]
        return [_fill(template["$as"], fields | {"item": item}) for item in listed]
    if isinstance(template, dict) and "$if" in template:
        return MISSING if fill(template["$if"], fields) is None else _fill(template["$then"], fields)
    if isinstance(template, dict):
        return {name: value for name, inner in template.items() if (value := _fill(inner, fields)) is not MISSING}
    if isinstance(template, list):
        return [fill(inner, fields) for inner in template]
    if not isinstance(template, str):
        return template
    if whole := _WHOLE.fullmatch(template):
        value = _look_up(whole, fields)
        if whole["default"] is not None:
            return like(_as_json(whole["default"]), value)
        return None if value is MISSING and not whole["optional"] else value
    return _INSIDE.sub(lambda found: _spell(found, fields), template)


def _spell(found: re.Match[str], fields: Payload) -> str:
    value = _look_up(found, fields)
    return found["default"] or "" if value is MISSING else as_text(value)


def _look_up(found: re.Match[str], fields: Payload) -> Any:
    values = (field_value(fields, name) for name in found["names"].split("|"))
    value = next((value for value in values if value is not MISSING and value is not None), MISSING)
    if value is MISSING or found["filter"] is None:
        return value
    return _FILTERS[found["filter"]](value if isinstance(value, bytes) else as_text(value).encode())


def like(default: Any, value: Any) -> Any:
    """A form has only text, so the default also says which type is meant."""
    if value is MISSING:
        return default
    if isinstance(value, str) and not isinstance(default, str):
        parsed = _as_json(value.lower() if isinstance(default, bool) else value)
        return parsed if type(parsed) is type(default) else value
    return value


def _as_json(text: str) -> Any:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    return text
