"""What all the lanes of a check have in common."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from indoubt.tester.boundaries.model.drafts import Draft
from indoubt.tester.contract.model import Contract, Workflow
from indoubt.tester.net.certificates import Authority
from indoubt.tester.runtimes.program import Program, resolve_program


@dataclass(frozen=True)
class Setup:
    contract: Contract
    program: Program
    scratch: Path
    cold: bool = False
    isolate: bool = True
    unguarded: bool = False
    keep_payloads: bool = False
    recorded_program: str | None = None
    draft: Draft | None = None  # set by `init`, for which every host and MCP server is intercepted

    written_events: frozenset[str] = frozenset()  # those that a written schedule strikes

    @property
    def observes(self) -> list[str]:
        """Which of a framework's inner events the probe announces. A portable schedule needs no contract keys."""
        workflow, written = self.contract.workflow or Workflow(), self.written_events
        has_other_tools = self.contract.mcp or self.contract.functions
        wanted = {
            "tools": workflow.tools is True or ("tool.call" in written and not has_other_tools),
            "checkpoints": workflow.checkpoints == "langgraph" or "checkpoint.write" in written,
            "subgraphs": workflow.checkpoints == "langgraph" or "worker.start" in written,
            "branches": workflow.join is not None or "branch.join" in written,
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @property
    def can_fork(self) -> bool:
        return self.program.entry is not None and not self.cold

    @property
    def is_self_contained(self) -> bool:
        """Whether a run's state is all in its files and its stand-ins, and all lanes look alike."""
        contract = self.contract
        has_real_parts = contract.network.allow or contract.upstreams or any(mcp.url for mcp in contract.mcp.values())
        return (
            self.isolate
            and not (has_real_parts or contract.workflow)
            and all(effect.stub for effect in contract.effects.values())
        )

    @property
    def needs_turns(self) -> bool:
        """Whether two runs at once would meet at one address."""
        shares_server = any(upstream.url for upstream in self.contract.upstreams.values())
        return shares_server or (not self.isolate and bool(self.contract.own_ports))

    @cached_property
    def authority(self) -> Authority | None:
        is_needed = self.contract.hosts or self.draft is not None
        return Authority(self.scratch, also_system=bool(self.contract.network.allow)) if is_needed else None

    def resolve(self, words: list[str]) -> Program:
        key = tuple(words)
        if key not in self._programs:
            self._programs[key] = resolve_program(self.contract, words, self.recorded_program)
        return self._programs[key]

    @cached_property
    def _programs(self) -> dict[tuple[str, ...], Program]:
        return {}


def make_scratch() -> Path:
    """In memory if there is room, where an agent's fsync costs nothing. A kill loses no more there than on disk."""
    with suppress(OSError):
        memory = os.statvfs("/dev/shm")
        if memory.f_bavail * memory.f_frsize > 2**30 and not memory.f_flag & os.ST_NOEXEC:
            return Path(tempfile.mkdtemp(prefix="indoubt-", dir="/dev/shm")).resolve()
    # A socket's path must be short.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 40 else "/tmp"
    return Path(tempfile.mkdtemp(prefix="indoubt-", dir=parent)).resolve()
