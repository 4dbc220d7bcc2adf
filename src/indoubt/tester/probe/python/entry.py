"""Runs a script, module or command as `python` itself would."""

from __future__ import annotations

import builtins
import importlib.machinery
import json
import os
import runpy
import sys
from types import ModuleType
from typing import Any


def run_entry(entry: dict[str, Any], *, adds_folder: bool) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    kind, target = entry["kind"], entry["target"]
    sys.argv = [target if kind == "script" else kind, *entry["arguments"]]
    if adds_folder:
        folder = os.path.dirname(os.path.realpath(target)) if kind == "script" else os.getcwd()
        sys.path.insert(0, "" if kind == "-c" else folder)
    if kind == "-m":
        vars(runpy)["_run_module_as_main"](target)
    elif kind == "-c":
        exec(compile(target, "<string>", "exec", dont_inherit=True), vars(main))
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", os.path.abspath(target))
        vars(main).update(__file__=loader.path, __cached__=None, __loader__=loader)
        exec(loader.get_code("__main__") or "", vars(main))


def take_folder_off_path() -> bool:
    """Whether Python would add the script's folder, which -P and PYTHONSAFEPATH forbid."""
    return sys.path[0] == "" and sys.path.pop(0) == ""


def main() -> None:
    """For a new interpreter whose script holds a function effect: Python reads a script with no hook to change it."""
    run_entry(json.loads(sys.argv[1]), adds_folder=take_folder_off_path())
