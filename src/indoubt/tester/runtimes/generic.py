"""Any program: the sandbox holds it, and nothing more is known of it."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Runtime:
    """What can be done for a program because of its language. A subclass overrides what it can do better."""

    has_probe = False  # which gives it the virtual clock, and hooks, from its first line
    can_fork = False
    may_be_wrapper = True  # of the Python that does the work

    @property
    def init_interpreter(self) -> list[str]:
        """What the sandbox's first process runs in, if workers are to be forked from it."""
        return [sys.executable]

    @property
    def entry_package(self) -> str | None:
        """The user's package, even if it is installed among the libraries."""
        return None

    @property
    def script(self) -> Path | None:
        return None

    def library_versions(self) -> dict[str, str]:
        return {}

    def has_interpreter_of(self, other: Runtime) -> bool:
        return False

    def fork_entry(self, server: Runtime, in_view: Callable[[str], str]) -> dict[str, Any] | None:
        """What a fork of that runtime's server would run in this program's place, if one can."""
        return None

    def hooked_command(self, in_view: Callable[[str], str]) -> list[str] | None:
        """The command to run instead, if hooks are to reach functions in the program's own script."""
        return None
