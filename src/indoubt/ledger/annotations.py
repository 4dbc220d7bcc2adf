"""What a function's annotations say of its values.

JSON that a person, another language or version 1 of the ledger stored has no types of its own, and takes these.
"""

import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace, UnionType
from typing import Any

import msgspec

from indoubt.ledger import values
from indoubt.ledger.records import field_names, fields_of, is_model, is_secret
from indoubt.ledger.results import AlteredError


class Declared:
    """The declared type of one argument, or with "return" of the result. It is read only when it is needed."""

    def __init__(self, function: Callable[..., Any] | None = None, name: str = "return", default: Any = Any) -> None:
        self._function, self._name, self._default = function and inspect.unwrap(function), name, default

    def find_class(self, name: str) -> Any:
        """A class that has moved, or that one process knows in `__main__` and another by its module."""
        named = [kind for kind in _mentioned(self._type()) if isinstance(kind, type) and _bare_name(kind) == name]
        return named[0] if len(named) == 1 else getattr(self._function, "__globals__", {}).get(name)

    def decode(self, text: str) -> Any:
        """Raises AlteredError where the JSON does not show which value it was."""
        declared, plain = self._type(), msgspec.json.decode(text)
        try:
            value = _decode_as(text, declared)
        except ValueError:
            if plain is None or not any(isinstance(kind, type) and field_names(kind) for kind in _mentioned(declared)):
                return plain  # a wrong annotation must not hide a result
            raise AlteredError("it was stored without its type, and does not fit the declared one") from None
        unions = [typing.get_args(kind) for kind in _mentioned(declared) if _is_union(kind)]
        for part in _parts(value):
            if is_secret(part) and set(part.get_secret_value()) in ({"*"}, {ord("*")}):
                raise AlteredError("its secret was stored as asterisks")
            for members in unions:
                _refuse_if_ambiguous(part, members)
        return value

    def _type(self) -> Any:
        """One annotation at a time, since another may name something that exists only for type checkers."""
        annotation = getattr(self._function, "__annotations__", {}).get(self._name, self._default)
        with suppress(NameError, TypeError, AttributeError):
            holder = SimpleNamespace(__annotations__={self._name: annotation})
            return typing.get_type_hints(holder, getattr(self._function, "__globals__", {}))[self._name]
        return self._default


def _decode_as(text: str, kind: Any) -> Any:
    """Raises ValueError."""
    with suppress(TypeError, NameError, msgspec.ValidationError):
        return msgspec.json.decode(text, type=kind)
    if pydantic := sys.modules.get("pydantic"):
        with suppress(Exception):
            return pydantic.TypeAdapter(kind).validate_json(text)
    for member in typing.get_args(kind) if _is_union(kind) else ():  # msgspec takes no union of two dataclasses
        with suppress(ValueError):
            return _decode_as(text, member)
    raise ValueError


def _refuse_if_ambiguous(part: Any, members: tuple[Any, ...]) -> None:
    if type(part) not in members or part is None:
        return
    with suppress(TypeError):
        text = values.encode(part)
        for member in members:
            with suppress(ValueError):
                other = _decode_as(text, member)
                if other != part and values.encode(other) == text:
                    either = f"a {type(part).__name__} or a {type(other).__name__}"
                    raise AlteredError(f"it was stored without its type, and may have been {either}")


def _parts(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, list | tuple | set | frozenset):
        inner: Any = value
    else:
        inner = (value if isinstance(value, dict) else fields_of(value) or {}).values()
    for part in inner:
        yield from _parts(part)


def _mentioned(declared: Any) -> list[Any]:
    """It, its arguments and the types of its fields, all the way down."""
    found = [declared]
    for kind in found:
        inner = list(typing.get_args(kind))
        if isinstance(kind, type) and is_model(kind):
            inner += [field.annotation for field in kind.model_fields.values()]  # type: ignore[attr-defined]
        elif isinstance(kind, type) and field_names(kind):
            with suppress(NameError, TypeError):
                inner += typing.get_type_hints(kind).values()
        found += [each for each in inner if each not in found]
    return found


def _is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, UnionType)


def _bare_name(kind: type) -> str:
    return kind.__qualname__.rpartition("<locals>.")[2]
