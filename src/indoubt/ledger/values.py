"""Arguments and results as JSON, and back. Nothing is pickled."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

MAX_VALUE_BYTES = 16 * 1024 * 1024


def _dump_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):  # msgspec takes no subclass, and LangChain's message text is one
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")


_encode_sorted = msgspec.json.Encoder(enc_hook=_dump_model, order="sorted").encode


def encode(value: object) -> str:
    """Compact JSON with sorted keys. Raises TypeError for whatever cannot be stored."""
    try:
        try:
            data = _encode_sorted(value)
        except TypeError:  # keys can be sorted only once they are all strings
            data = _encode_sorted(msgspec.to_builtins(value, enc_hook=_dump_model, str_keys=True, order="sorted"))
    except Exception as error:
        raise TypeError(str(error)) from error
    if len(data) > MAX_VALUE_BYTES:
        raise TypeError(f"it is larger than the limit of {MAX_VALUE_BYTES // 2**20} MiB")
    return data.decode()


def digest(canonical: str) -> str:
    return hashlib.sha256(canonical.encode()).hexdigest()


def decode(text: str, kind: Any = Any) -> Any:
    """In its declared type; as plain JSON if it does not fit, since a wrong annotation must not hide a result."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (TypeError, msgspec.ValidationError):
        pass
    if pydantic := sys.modules.get("pydantic"):
        with suppress(Exception):
            return pydantic.TypeAdapter(kind).validate_json(text)
    return msgspec.json.decode(text)


def differing_fields(first: str, second: str) -> list[str]:
    return sorted(_differences(msgspec.json.decode(first), msgspec.json.decode(second), ""))


def _differences(first: Any, second: Any, path: str) -> Iterator[str]:
    if isinstance(first, dict) and isinstance(second, dict):
        for name in first.keys() | second.keys():
            inner = f"{path}.{name}" if path else name
            if name in first and name in second:
                yield from _differences(first[name], second[name], inner)
            else:
                yield inner
    elif msgspec.json.encode(first) != msgspec.json.encode(second):  # Python takes 1, 1.0 and true for equal
        yield path or "payload"
