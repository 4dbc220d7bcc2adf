"""Python functions as effects.

A function with source is wrapped where it is defined, inside all its decorators: `@tool` or a retry would otherwise
have captured it before anything could replace it, and they are part of what is being tested.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
import importlib.machinery
import inspect
from collections.abc import Generator
from typing import Any, NoReturn

from ..protocol import FunctionCalled, FunctionEnded, FunctionMissing, HookAttached, Proceed, Raise
from .hooks import after_import
from .library_errors import library_error
from .link import Link
from .origins import Origins
from .sites import find_site

_DECORATOR = "_indoubt_effect"

# Yields None to ask for the real function's outcome, as (returned, value).
_Protocol = Generator[None, "tuple[bool, Any]", Any]


class Functions:
    def __init__(self, paths: list[str], link: Link, origins: Origins) -> None:
        self._paths = paths
        self._link = link
        self._origins = origins
        self._wrapped: set[str] = set()

    def install(self) -> None:
        vars(builtins)[_DECORATOR] = lambda path: functools.partial(self.wrap, path)
        loader: Any = importlib.machinery.SourceFileLoader
        get_code = loader.get_code

        def get_wrapped_code(source: Any, name: str) -> Any:
            module = inspect.getmodulename(source.path) if name == "__main__" else name
            if not any(path.startswith((f"{module}.", f"{name}.")) for path in self._paths):
                return get_code(source, name)
            tree = ast.parse(source.get_data(source.path), source.path)
            for prefix in {module, name}:
                self._decorate(tree.body, f"{prefix}.")
            return compile(ast.fix_missing_locations(tree), source.path, "exec", dont_inherit=True)

        loader.get_code = get_wrapped_code
        for path in self._paths:
            parts = path.split(".")
            for count in range(1, len(parts)):
                after_import(".".join(parts[:count]), functools.partial(self._replace, path, parts[count:]))

    def _decorate(self, body: list[ast.stmt], prefix: str) -> None:
        for node in body:
            if isinstance(node, ast.ClassDef):
                self._decorate(node.body, f"{prefix}{node.name}.")
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and prefix + node.name in self._paths:
                call = ast.Call(ast.Name(_DECORATOR, ast.Load()), [ast.Constant(prefix + node.name)], [])
                node.decorator_list.append(ast.copy_location(call, node))
                self._wrapped.add(prefix + node.name)

    def _replace(self, path: str, names: list[str], module: Any) -> None:
        """For one that is written in C, inherited, or defined elsewhere."""
        if path in self._wrapped:
            return
        owner = functools.reduce(lambda holder, name: getattr(holder, name, None), names[:-1], module)
        if inspect.ismodule(owner) and owner is not module:
            return  # it has a turn of its own
        if callable(getattr(owner, names[-1], None)):
            setattr(owner, names[-1], self.wrap(path, getattr(owner, names[-1])))
            self._wrapped.add(path)
        elif owner is not None:
            self._link.note(FunctionMissing(path, [name for name in vars(owner) if name[:1] != "_"][:500]))

    def wrap(self, path: str, function: Any, hook: str | None = None) -> Any:
        self._link.note(HookAttached(hook or path))

        def call(*args: Any, **options: Any) -> Any:
            protocol = self._announce(path, function, _name_arguments(function, args, options))
            try:
                next(protocol)
                try:
                    outcome = True, function(*args, **options)
                except BaseException as error:
                    outcome = False, error
                protocol.send(outcome)
            except StopIteration as end:
                return end.value

        async def call_async(*args: Any, **options: Any) -> Any:
            protocol = self._announce(path, function, _name_arguments(function, args, options))
            try:
                next(protocol)
                try:
                    outcome = True, await function(*args, **options)
                except BaseException as error:
                    outcome = False, error
                protocol.send(outcome)
            except StopIteration as end:
                return end.value

        return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)

    def _announce(self, path: str, function: Any, arguments: dict[str, Any]) -> _Protocol:
        with self._link.conversation("function") as ask:
            answer = ask(FunctionCalled(path, arguments, find_site(self._origins)), default=_as_json, skipkeys=True)
            if isinstance(answer, Proceed):
                has_returned, value = yield None
                answer = ask(FunctionEnded(has_returned, value not in (None, False, [], ())))
                if isinstance(answer, Proceed):
                    if not has_returned:
                        raise value
                    return value
        if isinstance(answer, Raise):
            is_timeout = answer.exception == "builtins.TimeoutError"
            if answer.prefers_librarys and (error := library_error(function, is_timeout=is_timeout)):
                raise error
            raise_injected(answer)
        return answer.value


def raise_injected(answer: Raise) -> NoReturn:
    module, _, name = answer.exception.rpartition(".")
    raise getattr(importlib.import_module(module or "builtins"), name)("injected by indoubt")


def _name_arguments(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    try:
        signature = inspect.signature(function)
    except ValueError:
        return {"args": args, **options}
    bound = signature.bind(*args, **options)
    bound.apply_defaults()
    arguments = {name: value for name, value in bound.arguments.items() if name not in ("self", "cls")}
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments.update(arguments.pop(parameter.name))
    return arguments


def _as_json(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    # An address in a repr would make each attempt look like another effect.
    return type(value).__name__ if " at 0x" in str(value) else str(value)
