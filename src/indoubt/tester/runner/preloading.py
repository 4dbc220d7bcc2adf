"""What a check's fork servers are, and what they load ahead. The workers themselves report it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from indoubt.tester.runtimes.generic import Runtime

MAX_PRELOAD_TASKS = 5_000  # an agent that compiles a new pattern in every run must not grow its parent for ever
SANDBOX_FOLDER = "\0"  # stands for that folder in a variable, since it may differ between sandboxes

PreloadTask = tuple[Any, ...]


@dataclass(frozen=True)
class ForkServer:
    """The interpreter that it runs in."""

    runtime: Runtime
    variables: Mapping[str, str] = field(default_factory=dict)  # those that a wrapper sets for it


class Preloading:
    """Shared by all the runs of a check."""

    def __init__(self, server: ForkServer | None = None) -> None:
        self.server = server
        self.behind_wrapper: ForkServer | None = None  # what could become the server
        self.limit: str | None = None  # why some libraries load in every worker
        self._tasks: dict[PreloadTask, None] = {}  # in the order that workers did them
        self._is_cut = False

    @property
    def tasks(self) -> list[PreloadTask]:
        return list(self._tasks)

    def add(self, task: PreloadTask) -> None:
        if len(self._tasks) < MAX_PRELOAD_TASKS and not self._is_cut:
            self._tasks.setdefault(task)

    def note_wrapped(self, found: ForkServer) -> None:
        """The last interpreter to start is taken for the agent's, and any earlier one for a launcher's."""
        if self.behind_wrapper is None or not found.runtime.has_interpreter_of(self.behind_wrapper.runtime):
            self.behind_wrapper, self.limit, self._tasks = found, None, {}

    def note_limit(self, library: str, reason: str) -> None:
        self.limit = self.limit or f"Every worker loads {library} itself, and what it imports later, because {reason}."

    def cut(self, library: str, reason: str) -> bool:
        """Drop that library and all that follows it. False if that has been done already."""
        tasks = self.tasks
        position = next((at for at, task in enumerate(tasks) if task[:2] == ("import", library)), None)
        if position is None:
            return False
        self._tasks, self._is_cut, self.limit = dict.fromkeys(tasks[:position]), True, None
        self.note_limit(library, reason)
        return True
