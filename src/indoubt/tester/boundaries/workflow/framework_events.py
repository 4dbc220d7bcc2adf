"""The inner events that the probe announces, and the faults that strike them."""

from collections.abc import Callable
from typing import Any

from indoubt.history.events import BranchJoin, CheckpointSaved, CheckpointWrite, WorkerStart
from indoubt.tester.engine.engine import Supervisor, Wire
from indoubt.tester.engine.injector import Injector
from indoubt.tester.engine.journal import Journal

# A worker that waits for its checkpoint makes no further write, so it is killed after this long instead.
HELD_CHECKPOINT_SECONDS = 2.0

Say = Callable[[object], None]
OnReturn = Callable[[Any], None] | None


class WorkflowEvents:
    def __init__(self, journal: Journal, injector: Injector, wire: Wire, supervisor: Supervisor) -> None:
        self.damage: str | None = None  # to the newest checkpoint, as the next workers read it
        self._journal, self._injector, self._wire, self._supervisor = journal, injector, wire, supervisor
        self._numbers: dict[str, dict[str, int]] = {"checkpoint": {}, "task": {}}
        self._branches: set[str] = set()

    def hear(self, message: dict[str, Any], say: Say) -> OnReturn:
        if not self._supervisor.listen():
            return None
        match message["event"]:
            case "put":
                return self._put(message, say)
            case "get":
                say({"damage": self.damage})
            case "subgraph":
                if not self.kills(self._journal.record(WorkerStart(0, is_subgraph=True))):
                    say({})
            case "branch":
                self._branch(message, say)
        return None

    def kills(self, event: WorkerStart) -> bool:
        if self._wire.fault_at(event) is None:
            return False
        self._injector.fire(event)
        self._supervisor.kill()
        return True

    def number(self, kind: str, name: str) -> int:
        return self._numbers[kind].setdefault(name, len(self._numbers[kind]) + 1)

    def _put(self, message: dict[str, Any], say: Say) -> OnReturn:
        parent = message["parent"] and self.number("checkpoint", message["parent"])
        number, task = self.number("checkpoint", message["id"]), self.number("task", message["task"])
        event = self._journal.record(CheckpointWrite(number, task, parent, message["is_subgraph"]))
        fault = self._wire.fault_at(event)
        if fault is not None and (fault.kind == "lost" or fault.phase != "after"):
            self._injector.fire(event)
            # A lost write never finishes. The agent runs on as far as its durability lets it, and dies there.
            self._wire.dies_at_next_commit = fault.kind == "lost"
            self._supervisor.kill_in(HELD_CHECKPOINT_SECONDS) if fault.kind == "lost" else self._supervisor.kill()
            return None

        def on_saved(report: object) -> None:
            if report is None:
                return
            self.damage = None
            self._journal.record(CheckpointSaved(event.seq), "checkpoints")
            if fault is None:
                say({})
            else:
                self._injector.fire(event)
                self._supervisor.kill()

        say({})
        return on_saved

    def _branch(self, message: dict[str, Any], say: Say) -> None:
        # A branch that is resumed by itself is still a branch.
        self._branches.update(message["siblings"] if len(message["siblings"]) > 1 else ())
        fault = None
        if message["branch"] in self._branches:
            event = self._journal.record(BranchJoin(message["branch"], message["state"], message["siblings"]))
            if fault := self._wire.fault_at(event):
                self._injector.fire(event)
        if fault is not None and fault.kind == "crash":
            self._supervisor.kill()
        else:
            say({"fail": fault and fault.kind})
