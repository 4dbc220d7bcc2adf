"""From a function's arguments to its key, its payload, and the calls to make with them."""

import functools
import inspect
import re
import string
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from indoubt.common.inputs import suggest
from indoubt.ledger import values

Arguments = dict[str, Any]
Template = str | Callable[..., str]


class Binding:
    def __init__(self, function: Callable[..., Any], ignore: Iterable[str], exclude: Iterable[str]) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator cannot be an effect: calling it does nothing")
        self.name: str = getattr(function, "__name__", "effect")
        self._function = function
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        self._names = list(parameters)
        self._keywords = next((p.name for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
        self._is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters.values())
        self._ignored = self._known("ignore", ignore)
        self._excluded = self._known("exclude", exclude) | ({"self", "cls"} & set(self._names[:1]))
        self._left_out = self._ignored | self._excluded

    def bind(self, args: tuple[Any, ...], options: Arguments) -> Arguments:
        """Every argument by name, defaults too, so that how it was passed makes no difference."""
        if self._is_plain and len(args) + len(options) == len(self._names):
            arguments = dict(zip(self._names, args, strict=False)) | options
            if arguments.keys() == self._signature.parameters.keys():
                return arguments
        bound = self._signature.bind(*args, **options)
        bound.apply_defaults()
        extra: Arguments = bound.arguments.pop(self._keywords) if self._keywords else {}
        return bound.arguments | extra

    def namer(self, what: str, template: Template) -> Callable[[Arguments], str]:
        if callable(template):
            return self.adapt(template)
        fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
        self._known(what, [re.split(r"[.\[]", field)[0] for field in fields])
        return template.format_map

    def adapt(self, helper: Callable[..., Any]) -> Callable[[Arguments], Any]:
        """A helper gets the arguments that it names, or else all of them, as the effect itself would."""
        parameters = inspect.signature(helper).parameters.values()
        if all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters) and all(
            p.name in self._names or p.default is not p.empty for p in parameters
        ):
            names = [parameter.name for parameter in parameters if parameter.name in self._names]
            return lambda arguments: helper(**{name: arguments[name] for name in names})
        return functools.partial(self._call, helper)

    def call(self, arguments: Arguments) -> Any:
        return self._call(self._function, arguments)

    def encode_payload(self, arguments: Arguments) -> str:
        payload = {name: arguments[name] for name in arguments if name not in self._left_out}
        try:
            return values.encode(payload)
        except TypeError as error:
            culprit = next((name for name in payload if _try_encoding(payload[name]) is None), "the payload")
            raise TypeError(
                f"{self.name}: {culprit} cannot be recorded ({error}). "
                f"If it is no part of the effect, such as a client, pass exclude=[{culprit!r}]"
            ) from None

    def encode_ignored(self, arguments: Arguments) -> str | None:
        texts = {name: _try_encoding(arguments[name]) for name in self._ignored if name in arguments}
        return values.encode({name: text for name, text in texts.items() if text is not None}) if texts else None

    def with_first(self, arguments: Arguments, ignored: str | None) -> Arguments:
        """The arguments as the first attempt had them."""
        first = dict(arguments)
        for name, text in values.decode(ignored or "{}").items():
            if name in self._ignored and (name not in arguments or _try_encoding(arguments[name]) != text):
                first[name] = values.decode(text, self.type_of(name, type(arguments.get(name))))
        return first

    @functools.cached_property
    def result_type(self) -> Any:
        return self.type_of("return", Any)

    def type_of(self, name: str, default: Any) -> Any:
        """One annotation at a time, since another may name something that exists only for type checkers."""
        inner = inspect.unwrap(self._function)
        annotation = getattr(inner, "__annotations__", {}).get(name, default)
        with suppress(NameError, TypeError, AttributeError):
            holder = SimpleNamespace(__annotations__={name: annotation})
            return typing.get_type_hints(holder, getattr(inner, "__globals__", {}))[name]
        return default

    def _call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        named = {name: arguments[name] for name in self._names if name != self._keywords}
        if self._is_plain:
            return function(*named.values())
        if self._keywords:
            named[self._keywords] = {name: value for name, value in arguments.items() if name not in named}
        bound = inspect.BoundArguments(self._signature, typing.cast(Any, named))
        return function(*bound.args, **bound.kwargs)

    def _known(self, what: str, names: Iterable[str]) -> frozenset[str]:
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            if name not in self._names and not (self._keywords and name.isidentifier()):
                raise ValueError(f"{what}: {self.name} has no argument {name!r}; {suggest(name, self._names)}")
        return frozenset(names)


def _try_encoding(value: object) -> str | None:
    try:
        return values.encode(value)
    except TypeError:
        return None
