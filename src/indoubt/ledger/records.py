"""The parts of a user's value: the fields of a dataclass, a model or the like, and whether it is a secret."""

import dataclasses
import functools
from typing import Any

import msgspec


@functools.lru_cache(maxsize=1024)
def field_names(kind: type) -> tuple[str, ...] | None:
    """None unless it is a dataclass, or a class of pydantic, msgspec or attrs."""
    if is_model(kind):
        return tuple(kind.model_fields)  # type: ignore[attr-defined]
    if issubclass(kind, msgspec.Struct):
        return kind.__struct_fields__
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return None


def fields_of(value: Any) -> dict[str, Any] | None:
    kind: type = type(value)
    if (names := field_names(kind)) is None:
        return None
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return fields | (value.model_extra or {}) if is_model(kind) else fields


def is_model(kind: type) -> bool:
    return hasattr(kind, "__pydantic_core_schema__") and hasattr(kind, "model_construct")


def is_secret(value: object) -> bool:
    """Such as pydantic's SecretStr, which shows and dumps as asterisks."""
    return hasattr(type(value), "get_secret_value")


def withheld_fields(value: Any) -> list[str]:
    """Those that a model keeps out of its dumps. They are treated as secrets."""
    if not is_model(type(value)):
        return []
    fields = type(value).model_fields.items()
    return [name for name, field in fields if field.exclude and getattr(value, name, None) is not field.default]
