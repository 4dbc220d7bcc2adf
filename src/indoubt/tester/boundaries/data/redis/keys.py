"""A key's value as rows. A string or a hash is one row, and a list, a set or a stream has one for each entry."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import batched
from typing import Any

import msgspec

from indoubt.tester.boundaries.data.names import key_pattern
from indoubt.tester.boundaries.data.redis.server import Value
from indoubt.tester.boundaries.data.rows import Row, RowChange, Shape

_WHOLE, _ENTRY = Shape(("key",)), Shape()
_SCORED = Shape(("key", "member"))
_STREAMED = Shape(("entry",), frozenset({"entry"}))
_NUMBER = re.compile(rb"-?\d{1,18}(\.\d{1,18})?")


def find_changes(key: str, old: Value | None, new: Value | None) -> Iterator[RowChange]:
    kinds = {value.kind for value in (old, new) if value is not None}
    if len(kinds) > 1:
        yield from find_changes(key, old, None)
        yield from find_changes(key, None, new)
    elif kinds & {b"string", b"hash"}:
        before, after = (None if value is None else _as_row(key, value) for value in (old, new))
        if before != after:
            yield RowChange(key, _WHOLE, before, after)
    elif kinds == {b"zset"}:
        scores = [dict(batched(value.content, 2, strict=True)) if value else {} for value in (old, new)]
        for member in scores[0] | scores[1]:
            before, after = (_scored(key, member, each.get(member)) for each in scores)
            if before != after:
                yield RowChange(key, _SCORED, before, after)
    elif kinds <= {b"list", b"set", b"stream"}:
        entries = [Counter(map(_as_hashable, value.content)) if value else Counter() for value in (old, new)]
        shape = _STREAMED if kinds == {b"stream"} else _ENTRY
        yield from (RowChange(key, shape, _entry(key, each), None) for each in (entries[0] - entries[1]).elements())
        yield from (RowChange(key, shape, None, _entry(key, each)) for each in (entries[1] - entries[0]).elements())


def as_name(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _as_row(key: str, value: Value) -> Row:
    if value.kind == b"hash":
        return _fields(value.content) | {"key": key}
    # The key's name says what its number is, as a column's would.
    return _unpack(value.content, key_pattern(key).strip(":*") or "value") | {"key": key}


def _scored(key: str, member: bytes, score: bytes | None) -> Row | None:
    return None if score is None else {"key": key, "member": as_name(member), "score": _scalar(score)}


def _as_hashable(entry: Any) -> Any:
    return entry if isinstance(entry, bytes) else (entry[0], tuple(entry[1]))


def _entry(key: str, entry: Any) -> Row:
    if isinstance(entry, bytes):
        return _unpack(entry, "value") | {"key": key}
    return _fields(entry[1]) | {"key": key, "entry": as_name(entry[0])}


def _fields(words: list[bytes]) -> Row:
    return {as_name(name): _scalar(value) for name, value in batched(words, 2, strict=True)}


def _unpack(text: bytes, name: str) -> Row:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except ValueError, RecursionError:
        return {name: _scalar(text)}


def _scalar(text: bytes) -> object:
    if _NUMBER.fullmatch(text) is None:
        return as_name(text)
    return float(text) if b"." in text else int(text)
