"""Python imports this at start-up, because the tester puts its folder first on PYTHONPATH."""

import os
import sys


def _boot() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    # A private name, so that the agent can still import its own copy of indoubt.
    package = type(sys)("_indoubt_probe")
    package.__path__ = [os.path.dirname(here)]
    sys.modules[package.__name__] = package
    if sys.hexversion >= 0x03090000:  # an older Python is held like any other program
        started = ""
        if "INDOUBT_HAND_OVER" in os.environ and "INDOUBT_HELPER" not in os.environ:
            module = __import__("_indoubt_probe.hand_over", fromlist=["*"])
            started = module.hand_over(os.environ["INDOUBT_HAND_OVER"])
        if folder := os.environ.get("INDOUBT_BYTECODE"):
            __import__("_indoubt_probe.bytecode", fromlist=["*"]).keep_bytecode_in(folder)
        if "INDOUBT_PROBE" in os.environ:
            _, imports, _ = __import__("_indoubt_probe.python.install", fromlist=["*"]).install()
            if started is not None:
                imports.begin_worker(started)

    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours


_boot()
