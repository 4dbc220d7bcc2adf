"""From a function's arguments to its key, its payload, and the calls to make with them."""

import functools
import inspect
import operator
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from indoubt.common.inputs import suggest
from indoubt.ledger import results, values
from indoubt.ledger.annotations import Declared
from indoubt.ledger.payloads import canonical, encode_payload, hidden
from indoubt.ledger.templates import Arguments, FormatTemplate, FunctionTemplate
lazy from indoubt.ledger.receivers import receiver_data

Template = str | Callable[..., str]

_RECEIVERS = ("self", "cls")


class Binding:
    def __init__(self, function: Callable[..., Any], ignore: Iterable[str], exclude: Iterable[str]) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator cannot be an effect: calling it does nothing")
        self.name: str = getattr(function, "__name__", "effect")
        self._function = function
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        self._names = list(parameters)
        self._name_set = set(parameters)
        self._keywords = next((p.name for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
        self._is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters.values())
        self._fixed = function.args if isinstance(function, functools.partial) else ()
        self._method, self._bound_to = _unbind(function)
        self._receiver = self._names[0] if self._names and self._names[0] in _RECEIVERS else None
        self._ignored = self._known("ignore", ignore)
        excluded = self._known("exclude", exclude)
        self._left_out = self._ignored | excluded | {self._receiver}
        has_receiver = self._receiver is not None or self._bound_to is not None
        self._compares_receiver = has_receiver and (self._ignored | excluded).isdisjoint(_RECEIVERS)
        self._excluded_attributes = frozenset(name.partition(".")[2] for name in self._ignored | excluded)
        self.result = Declared(self._method)

    @property
    def origin(self) -> str:
        """Where it is defined. A script has no name that lasts, and neither has the function around a local one."""
        module = getattr(self._method, "__module__", None) or ""
        name = getattr(self._method, "__qualname__", self.name).rpartition("<locals>.")[2]
        return f"{'' if module in ('__main__', '__mp_main__') else module}:{name}"

    def finder(self, what: str, where: str | Callable[..., Any]) -> Callable[[Arguments], Any]:
        """For an argument's name, or a helper."""
        if callable(where):
            return self.adapt(where)
        self._known(what, where)
        return operator.itemgetter(where)

    def bind(self, args: tuple[Any, ...], options: Arguments) -> Arguments:
        """Every argument by name, defaults too, so that how it was passed makes no difference."""
        if self._is_plain and len(args) + len(options) == len(self._names):
            arguments = dict(zip(self._names, args, strict=False))
            if not options:
                return arguments
            arguments |= options
            if arguments.keys() == self._name_set:
                return arguments
        bound = self._signature.bind(*args, **options)
        bound.apply_defaults()
        extra: Arguments = bound.arguments.pop(self._keywords) if self._keywords else {}
        return bound.arguments | extra

    def namer(self, what: str, template: Template) -> FormatTemplate | FunctionTemplate:
        if callable(template):
            return FunctionTemplate(what, self.adapt(template))
        namer = FormatTemplate(what, template)
        self._known(what, namer.names)
        return namer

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

    def compared(self, arguments: Arguments) -> Arguments:
        if self._left_out.isdisjoint(arguments):
            return arguments
        return {name: arguments[name] for name in arguments if name not in self._left_out}

    def encode_payload(self, arguments: Arguments) -> str:
        compared = self.compared(arguments)
        try:
            if not (self._compares_receiver or self._fixed):
                return encode_payload(compared)
            return values.encode_plain(canonical(compared) | self._unseen_inputs(arguments))
        except (TypeError, RecursionError) as error:
            culprit = next((name for name in compared if _digest_if_data(compared[name]) is None), "the payload")
            raise TypeError(
                f"{self.name}: {culprit} cannot be recorded ({error}). "
                f"If it is no part of the effect, such as a client, pass exclude=[{culprit!r}]"
            ) from None

    def encode_ignored(self, arguments: Arguments) -> str | None:
        stored = {name: results.store(arguments[name]) for name in sorted(self._ignored) if name in arguments}
        return values.encode_plain(stored) if stored else None

    def with_first(self, arguments: Arguments, ignored: str | None) -> Arguments:
        """The arguments as the first attempt had them, but for any that could not be stored."""
        first = dict(arguments)
        for name, stored in msgspec.json.decode(ignored or "{}").items():
            declared = Declared(self._method, name, type(arguments.get(name)))
            with suppress(results.AlteredError):
                if name in self._ignored and isinstance(stored, str):  # by version 1
                    first[name] = declared.decode(stored)
                elif name in self._ignored:
                    first[name] = results.rebuild(stored[0], stored[1], declared.find_class)
        return first

    def _unseen_inputs(self, arguments: Arguments) -> dict[str, Any]:
        """What the function gets besides its arguments: its object's data, and what `partial` has fixed."""
        inputs: dict[str, Any] = {}
        if self._compares_receiver:
            receiver = self._bound_to if self._receiver is None else arguments[self._receiver]
            inputs["self"] = receiver_data(self._method, receiver, self._excluded_attributes)
        if self._fixed:
            inputs["$partial"] = list(map(_digest_if_data, self._fixed))
        return inputs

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
            is_receivers = name.partition(".")[0] in _RECEIVERS and what in ("ignore", "exclude")
            if name not in self._names and not is_receivers and not (self._keywords and name.isidentifier()):
                raise ValueError(f"{what}: {self.name} has no argument {name!r}; {suggest(name, self._names)}")
        return frozenset(names)


def first_parameter(function: Callable[..., Any]) -> str:
    names = [name for name in inspect.signature(function).parameters if name not in _RECEIVERS]
    if not names:
        raise TypeError("a transactional function needs its connection as an argument, or from connection=")
    return names[0]


def _unbind(function: Any) -> tuple[Callable[..., Any], Any]:
    """The plain function behind a partial, a bound method or a callable object, and the object if there is one."""
    if isinstance(function, functools.partial):
        function = function.func
    if inspect.ismethod(function):
        return function.__func__, function.__self__
    if not hasattr(function, "__name__"):
        return type(function).__call__, function
    return function, None


def _digest_if_data(value: object) -> dict[str, str] | None:
    try:
        return hidden(value)
    except TypeError:
        return None
