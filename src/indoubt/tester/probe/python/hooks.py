"""Changes to a module, made once it has loaded: loading it just to change it would cost every agent."""

from __future__ import annotations

import importlib._bootstrap
import sys
from collections.abc import Callable
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def after_import(name: str, change: Callable[[Any], None]) -> None:
    if not _waiting:
        bootstrap: Any = importlib._bootstrap
        load = bootstrap._load_unlocked

        def load_and_change(spec: Any) -> Any:
            module = load(spec)
            for waiting in _waiting.get(spec.name, ()):
                waiting(module)
            return module

        bootstrap._load_unlocked = load_and_change
    _waiting.setdefault(name, []).append(change)
    if name in sys.modules:
        change(sys.modules[name])
