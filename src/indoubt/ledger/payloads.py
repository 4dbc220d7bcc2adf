"""A call's arguments as one text, which is the same for equal values in every process, and differs for others.

What JSON has stands for itself. Anything else is an object with a `$` key that names its type.
"""

import enum
import math
import os
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from indoubt.ledger import values
from indoubt.ledger.records import fields_of, is_model, is_secret, withheld_fields

_MOST_DIGITS = 4000


def encode_payload(value: object) -> str:
    """Raises TypeError for a value that cannot be compared."""
    try:
        return values.encode_plain(canonical(value))
    except RecursionError:
        raise TypeError("it holds itself, or is nested too deeply") from None


def hidden(value: object) -> dict[str, str]:
    """Stands for a value that is compared and not stored."""
    return {"$sha256": values.digest(encode_payload(value))}


def canonical(value: Any) -> Any:
    kind = type(value)
    if kind in values.SIMPLE:
        return value
    if isinstance(value, dict):
        return _mapping(value)
    if isinstance(value, list):
        return [each if type(each) in values.SIMPLE else canonical(each) for each in value]
    if isinstance(value, tuple):
        return {"$tuple": list(map(canonical, value))}
    if isinstance(value, set | frozenset):
        return {"$set": sorted(map(canonical, value), key=values.encode_plain)}
    if is_secret(value):
        return hidden(value.get_secret_value())
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float | Decimal):
        return _number(value)
    if isinstance(value, enum.Enum):
        return {"$enum": [kind.__name__, value.name or canonical(value.value)]}
    if (fields := fields_of(value)) is not None:
        return _record(value, fields)
    return _scalar(value)


def _mapping(value: dict[Any, Any]) -> Any:
    plain = {}
    for name, item in value.items():
        if type(name) is not str and isinstance(name, str):
            name = str.__str__(name)  # noqa: PLW2901
        if type(name) is not str or name[:1] == "$":
            pairs = [[canonical(name), canonical(item)] for name, item in value.items()]
            return {"$dict": sorted(pairs, key=values.encode_plain)}
        plain[name] = item if type(item) in values.SIMPLE else canonical(item)
    return plain


def _number(value: int | float | Decimal) -> Any:
    """40, 40.0 and Decimal("40.00") are equal, and a model or a checkpoint may turn one into another."""
    if isinstance(value, int):
        return int(value)
    if isinstance(value, Decimal) and value.is_finite():
        if abs(value.adjusted()) > _MOST_DIGITS:
            raise TypeError(f"a number may have {_MOST_DIGITS} digits")
        if value == int(value):
            return int(value)
        if value != Decimal.from_float(float(value)):
            return {"$decimal": f"{value:f}".rstrip("0")}
    number = math.nan if isinstance(value, Decimal) and value.is_nan() else float(value)
    if not math.isfinite(number):
        return {"$float": repr(number)}
    return int(number) if number.is_integer() else number


def _record(value: Any, fields: dict[str, Any]) -> Any:
    kind, withheld = type(value), withheld_fields(value)
    parts: dict[str, Any] = {}
    for name, item in fields.items():
        try:
            parts[name] = hidden(item) if name in withheld else canonical(item)
        except TypeError:
            if not is_model(kind):
                raise
            if name not in withheld:  # such as a URL, which only the model knows how to write
                parts[name] = {"$dumped": list(_dump_field(value, name).values())}
    return _mapping(parts) | {"$class": kind.__name__}


def _dump_field(model: Any, name: str) -> dict[str, Any]:
    try:
        return dict(model.model_dump(mode="json", include={name}))
    except ValueError as error:
        raise TypeError(str(error)) from error


def _scalar(value: Any) -> Any:
    if isinstance(value, datetime):
        moment = value if value.utcoffset() is None else value.astimezone(UTC)
        return {"$datetime": moment.isoformat()}
    if isinstance(value, os.PathLike):
        return {"$path": os.fsdecode(value)}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"$bytes": msgspec.to_builtins(bytes(value))}
    for kind in (date, time, timedelta, UUID):
        if isinstance(value, kind):
            return {f"${kind.__name__.lower()}": str(value)}
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")
