"""The points inside a framework that the probe announces: checkpoints, subgraphs and branches."""

from dataclasses import dataclass, field, replace

from indoubt.history.events import BranchJoin, CheckpointWrite, WorkerStart
from indoubt.tester.engine.calls import Call
from indoubt.tester.faults import CallType
from indoubt.tester.probe.protocol import BranchEnded, CheckpointWriting

SERVICE = "checkpoints"

CHECKPOINT = CallType("checkpoint.write", frozenset(), is_request=False)
STATE_FILE = replace(CHECKPOINT, is_past=True)
SUBGRAPH = CallType("worker.start", frozenset(), is_request=False)
BRANCH = CallType("branch.join", frozenset({"error", "silence"}), {"before": (None,)}, is_request=False)


@dataclass
class FrameworkState:
    """Checkpoints and tasks are numbered as they first appear, since their ids are random."""

    checkpoints: dict[str, int] = field(default_factory=dict)
    tasks: dict[str, int] = field(default_factory=dict)
    branches: set[str] = field(default_factory=set)
    damage: str | None = None  # to the newest checkpoint, as the next workers read it

    def checkpoint_call(self, writing: CheckpointWriting) -> Call:
        parent = None if writing.parent is None else _number(self.checkpoints, writing.parent)
        number, task = _number(self.checkpoints, writing.id), _number(self.tasks, writing.task)
        return Call(CHECKPOINT, CheckpointWrite(number, task, parent, writing.is_subgraph), SERVICE)

    def is_branch(self, ended: BranchEnded) -> bool:
        """One that is resumed by itself is still a branch."""
        if len(ended.siblings) > 1:
            self.branches.update(ended.siblings)
        return ended.branch in self.branches


def subgraph_call() -> Call:
    return Call(SUBGRAPH, WorkerStart(0, is_subgraph=True), SERVICE)


def branch_call(ended: BranchEnded) -> Call:
    return Call(BRANCH, BranchJoin(ended.branch, ended.state, ended.siblings), SERVICE)


def _number(numbers: dict[str, int], name: str) -> int:
    return numbers.setdefault(name, len(numbers) + 1)
