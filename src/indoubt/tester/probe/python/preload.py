"""Work that libraries put off until first use, and that every fork would do again.

Each task only fills a cache from a library's own constants, so a parent that does it learns nothing of the agent.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from .hooks import after_import

Report = Callable[..., bool]

_MAX_PATTERN_LENGTH = 10_000


def perform(kind: str, *details: Any) -> None:
    if kind == "pattern":
        re.compile(*details)
    elif kind == "model":
        _find(*details).model_rebuild(raise_errors=False)
    elif kind == "hints":
        _find(details[0], "get_type_hints")(_find(*details[1:]), include_extras=True)


def watch_patterns(report: Report) -> None:
    compiler: Any = getattr(re, "_compiler", None) or vars(re)["sre_compile"]
    compile_pattern = compiler.compile

    def compile_and_report(pattern: Any, flags: int = 0) -> Any:
        if isinstance(pattern, str) and len(pattern) < _MAX_PATTERN_LENGTH:
            report("pattern", pattern, int(flags))
        return compile_pattern(pattern, flags)

    compiler.compile = compile_and_report


def watch_libraries(report: Report, is_library: Callable[[type], bool]) -> None:
    def reporting(module: Any, name: str, *task: str) -> None:
        work, seen = getattr(module, name, None), set()

        def work_and_report(kind: type, *args: Any, **options: Any) -> Any:
            if is_library(kind) and kind not in seen and report(*task, kind.__module__, kind.__qualname__):
                seen.add(kind)
            return work(kind, *args, **options) if work else None

        if work is not None:
            setattr(module, name, functools.wraps(work)(work_and_report))

    after_import("pydantic._internal._model_construction", lambda m: reporting(m, "complete_model_class", "model"))
    for name in ("openai._utils._transform", "anthropic._utils._transform"):
        after_import(name, lambda module: reporting(module, "get_type_hints", "hints", module.__name__))


def _find(module: str, qualified_name: str) -> Any:
    return functools.reduce(getattr, qualified_name.split("."), sys.modules[module])
