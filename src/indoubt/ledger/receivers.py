"""The data of `self` that a method reads. It is as much the effect's input as the arguments are.

The rest of an object, such as an agent's messages or its run's id, differs after a restart and does not matter.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from types import CodeType
from typing import Any

from indoubt.ledger.payloads import hidden

Path = tuple[str, ...]  # attributes, from `self` inwards; empty where the whole object is handed on

_LOADS_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_ONLY_WRITES = ("append", "extend", "add", "insert")
_MISSING = sentinel("_MISSING")


def receiver_data(method: Callable[..., Any], receiver: Any, excluded: frozenset[str]) -> dict[str, Any]:
    """As digests, since an object often holds keys. Clients, locks and whatever else is not data are left out."""
    kind = receiver if isinstance(receiver, type) else type(receiver)
    data: dict[str, Any] = {"$class": kind.__name__}
    for path in _paths_read(method, kind):
        for name in path[:1] or _attribute_names(receiver):
            if name not in excluded:
                data |= _first_data_on(receiver, (name, *path[1:]))
    return data


def _first_data_on(value: Any, path: Path) -> dict[str, Any]:
    """The innermost value on the path that is data."""
    steps: list[Any] = []
    for name in path:
        found = inspect.getattr_static(value, name, _MISSING)
        value = getattr(value, name, _MISSING) if inspect.ismemberdescriptor(found) else found
        if value is _MISSING or hasattr(type(value), "__get__"):
            break
        steps.append(value)
    for length in range(len(steps), 0, -1):
        with suppress(TypeError):
            return {".".join(path[:length]): hidden(steps[length - 1])}
    return {}


def _attribute_names(receiver: Any) -> list[str]:
    slots = [name for name, each in inspect.getmembers_static(type(receiver)) if inspect.ismemberdescriptor(each)]
    return [name for name in [*getattr(receiver, "__dict__", ()), *slots] if not name.startswith("__")]


@functools.lru_cache(maxsize=1024)
def _paths_read(method: Callable[..., Any], kind: type) -> set[Path]:
    """Through the other methods and properties that it uses, too."""
    methods, paths = [method], set()
    for each in methods:
        code = getattr(inspect.unwrap(each), "__code__", None)
        if code is None or not code.co_argcount:
            continue
        for path in _reads(code, code.co_varnames[0]):
            paths.add(path)
            member = inspect.getattr_static(kind, path[0], None) if path else None
            inner = getattr(member, "fget", None) or getattr(member, "func", member)
            if inspect.isfunction(inner) and inner not in methods:
                methods.append(inner)
    return paths


def _reads(code: CodeType, name: str) -> Iterator[Path]:
    """`self.calls += 1` and `self.sent.append(x)` keep books, and are no reads."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps, 1):
        loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # newer Pythons load two at once
        if not step.opname.startswith(_LOADS_VARIABLE) or name not in loaded:
            continue
        if loaded[-1] != name:
            if not step.opname.startswith("STORE"):
                yield ()
            continue
        path = tuple(each.argval for each in takewhile(lambda each: each.opname in _LOADS_ATTRIBUTE, steps[index:]))
        after = [each.opname for each in steps[index + len(path) :][:2]]
        is_assignment = after[0] in ("STORE_ATTR", "DELETE_ATTR") or after == ["COPY", "LOAD_ATTR"]
        if not is_assignment and not (len(path) > 1 and path[-1] in _ONLY_WRITES):
            yield path
    if "super" in code.co_names:  # which hands it on unseen
        yield ()
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and name in inner.co_freevars:
            yield from _reads(inner, name)
