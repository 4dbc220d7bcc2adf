"""Values as plain JSON, for a service, a queue's consumer or a person to read. Nothing is pickled."""

import hashlib
import math
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from indoubt.ledger.records import fields_of, is_secret

MAX_VALUE_BYTES = 16 * 1024 * 1024


class NotJsonError(TypeError, ValueError):
    """JSON cannot hold the value. The standard library raises either of these for that, depending on the value."""


def dump_unknown(value: Any) -> Any:
    """For what msgspec does not know."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):  # msgspec takes no subclass, and LangChain's message text is one
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")


encode_sorted = msgspec.json.Encoder(order="sorted").encode


def encode(value: object) -> str:
    """Compact JSON with sorted keys and sets. It refuses what would reach its reader as something else."""
    try:
        return encode_plain(value if is_plain(value) else _as_plain(value))
    except NotJsonError:
        raise
    except Exception as error:
        raise NotJsonError(str(error)) from error


def encode_plain(value: object, encoder: Any = encode_sorted) -> str:
    try:
        data: bytes = encoder(value)
    except ValueError as error:  # half of a surrogate pair
        raise NotJsonError(str(error)) from error
    if len(data) > MAX_VALUE_BYTES:
        raise NotJsonError(f"it is larger than the limit of {MAX_VALUE_BYTES // 2**20} MiB")
    return data.decode()


def is_plain(value: Any) -> bool:
    """Whether JSON gives it back equal, and of the same types."""
    kind = type(value)
    if kind is dict:
        for name, item in value.items():
            if type(name) is not str or not (type(item) in SIMPLE or is_plain(item)):
                return False
        return True
    if kind is list:
        return SIMPLE.issuperset(map(type, value)) or all(map(is_plain, value))
    return kind in SIMPLE or (kind is float and math.isfinite(value))


SIMPLE = frozenset({str, int, bool, type(None)})


def _as_plain(value: Any) -> Any:
    _refuse_lossy_parts(value)
    return msgspec.to_builtins(value, enc_hook=_dump_in_order, str_keys=True, order="sorted")


def _refuse_lossy_parts(value: Any) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise NotJsonError(f"{value} is not a number that JSON has")
    if is_secret(value):
        raise NotJsonError(f"a {type(value).__name__} would arrive as asterisks; pass its get_secret_value()")
    if isinstance(value, dict):
        if len(msgspec.to_builtins(dict.fromkeys(value), enc_hook=dump_unknown, str_keys=True)) < len(value):
            raise NotJsonError("two keys of a dict are the same text in JSON")
        parts: Any = value.values()
    elif isinstance(value, set | frozenset) and any(isinstance(each, frozenset) for each in value):
        raise NotJsonError("a set of sets has no order")
    elif hasattr(value, "model_dump"):
        return  # its own serializers have a say, so its dump is checked instead
    else:
        parts = value if isinstance(value, list | tuple | set | frozenset) else (fields_of(value) or {}).values()
    for part in parts:
        _refuse_lossy_parts(part)


def _dump_in_order(value: Any) -> Any:
    dumped = dump_unknown(value)
    return _mend_dump(value.model_dump(by_alias=True), dumped) if hasattr(value, "model_dump") else dumped


def _mend_dump(python: Any, dumped: Any) -> Any:
    """A model's JSON lists sets in hash order, masks secrets and drops NaN. Its Python dump shows where."""
    if isinstance(python, set | frozenset) and isinstance(dumped, list):
        _refuse_lossy_parts(python)
        return sorted(dumped, key=encode_sorted)
    if isinstance(python, dict) and isinstance(dumped, dict) and len(python) == len(dumped):
        return {name: _mend_dump(own, dumped[name]) for name, own in zip(dumped, python.values(), strict=True)}
    if isinstance(python, list | tuple) and isinstance(dumped, list) and len(python) == len(dumped):
        return list(map(_mend_dump, python, dumped, strict=True))
    if isinstance(python, float) or (is_secret(python) and dumped == str(python)):
        _refuse_lossy_parts(python)
    return dumped


def digest(canonical: str) -> str:
    return hashlib.sha256(canonical.encode()).hexdigest()


def differing_fields(first: str, second: str) -> list[str]:
    return sorted(set(_differences(msgspec.json.decode(first), msgspec.json.decode(second), "")))


def _differences(first: Any, second: Any, path: str) -> Iterator[str]:
    if isinstance(first, dict) and isinstance(second, dict):
        for name in first.keys() | second.keys():
            inner = path if name.startswith("$") else f"{path}.{name}".removeprefix(".")  # `$` marks a type
            if name in first and name in second:
                yield from _differences(first[name], second[name], inner)
            else:
                yield inner or "payload"
    elif msgspec.json.encode(first) != msgspec.json.encode(second):  # Python takes 1 and true for equal
        yield path or "payload"
