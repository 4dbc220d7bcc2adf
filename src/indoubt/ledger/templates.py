"""The text of a key, a job or a resource. What another process might write otherwise is refused."""

import re
import string
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from indoubt.ledger.payloads import canonical
from indoubt.ledger.records import fields_of, is_secret

Arguments = dict[str, Any]

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")
_ADVICE = "Build it from ids, with a function if need be: key=lambda names: ','.join(sorted(names))"
_formatter = string.Formatter()


class FormatTemplate:
    def __init__(self, what: str, template: str) -> None:
        self._what = what
        self._template = template
        self._parts = list(_formatter.parse(template))
        self.names = [re.split(r"[.\[]", field)[0] for _, field, _, _ in self._parts if field is not None]

    def __call__(self, arguments: Arguments) -> str:
        usual, as_written = self.both_forms(arguments)
        return as_written or usual

    def both_forms(self, arguments: Arguments) -> tuple[str, str | None]:
        """The text that equal values share, with 40.0 as 40 and a time in UTC; and Python's own, if it differs."""
        as_written = self._template.format_map(arguments)
        for name in self.names:
            if type(arguments[name]) not in (str, int):
                usual = _check_text(self._what, "".join(self._pieces(arguments)))
                return usual, None if usual == as_written else as_written
        return as_written, None

    def _pieces(self, arguments: Arguments) -> Iterator[str]:
        for literal, field, spec, conversion in self._parts:
            yield literal
            if field is not None:
                value, _ = _formatter.get_field(field, (), arguments)
                _check_value(f"{self._what}: {field}", value)
                value = value if spec else _usual_form(value)
                yield format(_formatter.convert_field(value, conversion), (spec or "").format_map(arguments))


class FunctionTemplate:
    def __init__(self, what: str, function: Callable[[Arguments], str]) -> None:
        self._what = what
        self._function = function

    def both_forms(self, arguments: Arguments) -> tuple[str, str | None]:
        return self(arguments), None

    def __call__(self, arguments: Arguments) -> str:
        text = self._function(arguments)
        if not isinstance(text, str):
            return text  # check_name says what is wrong with it
        for name, value in arguments.items():
            if type(value) in (set, frozenset) and len(value) > 1:
                forwards, backwards = (self._function(arguments | {name: _Ordered(value, step)}) for step in (1, -1))
                if forwards != backwards:
                    raise TypeError(f"{self._what}: it depends on the order of the set {name}. {_ADVICE}")
            elif is_secret(value) and str(value) and str(value) in text:
                raise TypeError(f"{self._what}: {name} is a secret, and would be written as asterisks. {_ADVICE}")
        return _check_text(self._what, text)


class _Ordered(set[Any]):
    """A set that is read in its own order, or with a step of -1 in the opposite one."""

    def __init__(self, items: Any, step: int) -> None:
        super().__init__(items)
        self._items = list(items)[::step]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


def _check_text(what: str, text: str) -> str:
    if _ADDRESS.search(text):
        raise TypeError(f"{what}: it holds an object's address, which differs in every process. {_ADVICE}")
    return text


def _check_value(place: str, value: Any) -> None:
    if isinstance(value, set | frozenset | dict):
        raise TypeError(f"{place} holds a {type(value).__name__}, which can be written in any order. {_ADVICE}")
    if is_secret(value):
        raise TypeError(f"{place} holds a secret, which would be written as asterisks. {_ADVICE}")
    if isinstance(value, list | tuple):
        parts: Any = value
    else:
        parts = (fields_of(value) or {}).values() if _prints_its_fields(value) else ()
    for part in parts:
        _check_value(place, part)


def _prints_its_fields(value: object) -> bool:
    """False if its author has said how it is written."""
    method = type(value).__str__
    return method is object.__str__ or getattr(method, "__module__", "").startswith("pydantic")


def _usual_form(value: Any) -> Any:
    if type(value) in (float, Decimal):
        number = canonical(value)
        return next(iter(number.values())) if isinstance(number, dict) else number
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(UTC)
    if type(value) in (list, tuple):
        return type(value)(map(_usual_form, value))
    return value
