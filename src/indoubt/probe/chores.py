"""Work that libraries put off until first use, and that every fork would do again.

Each chore only fills a cache from a library's own constants, so a parent that does it learns nothing of the agent.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

Report = Callable[..., None]

_MAX_PATTERN_LENGTH = 10_000


def perform(kind: str, *details: Any) -> None:
    if kind == "import":
        importlib.import_module(details[0])
    elif kind == "pattern":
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


def watch_module(name: str, module: Any, report: Report, is_library: Callable[[type], bool]) -> None:
    """Called once a module has loaded."""
    if name == "pydantic._internal._model_construction":
        complete = module.complete_model_class

        @functools.wraps(complete)
        def complete_and_report(kind: type, *args: Any, **options: Any) -> Any:
            if is_library(kind):
                report("model", kind.__module__, kind.__qualname__)
            return complete(kind, *args, **options)

        module.complete_model_class = complete_and_report
    elif name in ("openai._utils._transform", "anthropic._utils._transform"):
        find_hints = module.get_type_hints

        @functools.wraps(find_hints)
        def find_hints_and_report(kind: type, *args: Any, **options: Any) -> Any:
            if kind not in seen and is_library(kind):
                report("hints", name, kind.__module__, kind.__qualname__)
            seen.add(kind)
            return find_hints(kind, *args, **options)

        seen: set[type] = set()
        module.get_type_hints = find_hints_and_report


def _find(module: str, qualified_name: str) -> Any:
    return functools.reduce(getattr, qualified_name.split("."), sys.modules[module])
