"""What a function's library raises when its connection fails or times out. An agent's `except` names just that."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any

_TEXT = "injected by indoubt"
_URL = "https://stand-in.test/"

_Maker = Callable[[Any], BaseException]


def _request() -> Any:
    return importlib.import_module("httpx").Request("POST", _URL)


_REQUESTS: tuple[str, _Maker, _Maker] = ("requests", lambda m: m.ConnectionError(_TEXT), lambda m: m.ReadTimeout(_TEXT))
_URLLIB: tuple[str, _Maker, _Maker] = ("urllib.error", lambda m: m.URLError(_TEXT), lambda _: TimeoutError(_TEXT))
_BOTOCORE: tuple[str, _Maker, _Maker] = (
    "botocore.exceptions",
    lambda m: m.ConnectionClosedError(endpoint_url=_URL),
    lambda m: m.ReadTimeoutError(endpoint_url=_URL),
)


def _either_way(module: str, name: str) -> tuple[str, _Maker, _Maker]:
    return module, lambda m: getattr(m, name)(_TEXT), lambda m: getattr(m, name)(_TEXT)


# By package: the module that has its exceptions, its failure, and its timeout.
_LIBRARIES: dict[str, tuple[str, _Maker, _Maker]] = {
    "stripe": _either_way("stripe", "APIConnectionError"),
    "twilio": _REQUESTS,
    "github": _REQUESTS,
    "slack_sdk": _URLLIB,
    "sendgrid": _URLLIB,
    "boto3": _BOTOCORE,
    "botocore": _BOTOCORE,
    "smtplib": _either_way("smtplib", "SMTPServerDisconnected"),
    "psycopg": _either_way("psycopg", "OperationalError"),
    "psycopg2": _either_way("psycopg2", "OperationalError"),
    "redis": ("redis", lambda m: m.ConnectionError(_TEXT), lambda m: m.TimeoutError(_TEXT)),
    "requests": _REQUESTS,
    "httpx": (
        "httpx",
        lambda m: m.ReadError(_TEXT, request=_request()),
        lambda m: m.ReadTimeout(_TEXT, request=_request()),
    ),
    "aiohttp": ("aiohttp", lambda m: m.ServerDisconnectedError(), lambda m: m.ServerTimeoutError(_TEXT)),
    "urllib": _URLLIB,
    "subprocess": ("subprocess", lambda m: m.CalledProcessError(1, _TEXT), lambda m: m.TimeoutExpired(_TEXT, 0)),
}


def library_error(function: Any, *, is_timeout: bool) -> BaseException | None:
    """None if it is no known library's, and uses none."""
    used = _packages_behind(function, set())
    for package, (module, failure, timeout) in _LIBRARIES.items():
        if package in used:
            with suppress(ImportError, AttributeError):
                return (timeout if is_timeout else failure)(importlib.import_module(module))
    return None


def _packages_behind(function: Any, visited: set[Any]) -> set[str]:
    """Its own, or else those of what its body names, through the other functions of its module."""
    function = inspect.unwrap(function)
    if _package_of(function) in _LIBRARIES or not inspect.isfunction(function):
        return {_package_of(function)}
    visited.add(function)
    packages = set()
    for name in _names_in(function.__code__):
        value = function.__globals__.get(name)
        if name not in function.__globals__:
            packages.add(name.partition(".")[0])  # it may be imported in the body
        elif not inspect.isfunction(value) or value.__module__ != function.__module__:
            packages.add(_package_of(value))
        elif value not in visited:
            packages |= _packages_behind(value, visited)
    return packages


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _package_of(value: Any) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or type(value).__module__
    return str(name).partition(".")[0]
