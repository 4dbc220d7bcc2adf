"""What a workflow stores during a run: its checkpoints, its state files, its ledger, and what its commands set up."""

from pathlib import Path
from typing import Any

from indoubt.history.events import CheckpointSaved, CheckpointWrite
from indoubt.tester.boundaries.base import Accepted, Boundary, Done, Needs, RunContext
from indoubt.tester.boundaries.outside_commands import run_in_view
from indoubt.tester.boundaries.probe_caller import ProbeCaller
from indoubt.tester.boundaries.workflow import framework_events
from indoubt.tester.boundaries.workflow.framework_events import CHECKPOINT, SERVICE, STATE_FILE, FrameworkState
from indoubt.tester.boundaries.workflow.state_files import StateFiles
from indoubt.tester.contract.model import Contract, Workflow
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.errors import CannotStartError, UnservedError
from indoubt.tester.net.endpoints import Endpoint
from indoubt.tester.probe import protocol
lazy from indoubt.tester.boundaries.workflow.ledger_tap import LedgerTap

_NEVER_ATTACHED = {
    "checkpoints": "workflow.checkpoints: no LangGraph saver wrote a checkpoint. Compile the graph with a "
    'checkpointer, or name the agent\'s own files, as in checkpoints = ["state.json"], or remove the key',
    "branches": "workflow.join: the agent ran no LangGraph node, and only those are seen as branches. Remove the key",
}


class WorkflowBoundary(Boundary):
    """Every run has one, since a written schedule may strike it whatever the contract says."""

    TABLE = "workflow"
    CALL_TYPES = (CHECKPOINT, STATE_FILE, framework_events.SUBGRAPH, framework_events.BRANCH)

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        workflow = contract.workflow or Workflow()
        declared = {"checkpoints": workflow.checkpoints == "langgraph", "branches": workflow.join is not None}
        wanted = {
            "checkpoints": declared["checkpoints"] or "checkpoint.write" in struck_events,
            "subgraphs": declared["checkpoints"] or "worker.start" in struck_events,
            "branches": declared["branches"] or "branch.join" in struck_events,
        }
        hooks = [name for name, is_wanted in wanted.items() if is_wanted]
        files = [workflow.ledger] if workflow.ledger and "://" not in workflow.ledger else []
        return Needs(
            endpoints=[Endpoint(cls.TABLE, is_for_probe=True)] if hooks else [],
            is_always_served=True,
            framework_hooks=hooks,
            required_hooks={name: problem for name, problem in _NEVER_ATTACHED.items() if declared[name]},
            is_self_contained=contract.workflow is None,
            opened_files=files if files or workflow.setup or workflow.teardown else None,
        )

    @classmethod
    def new_state(cls) -> FrameworkState:
        return FrameworkState()

    def __init__(self, context: RunContext, state: FrameworkState) -> None:
        super().__init__(context, state)
        self._state, self._workflow = state, context.contract.workflow or Workflow()
        self._writers: dict[Call, ProbeCaller] = {}
        self._run_command(self._workflow.setup)
        context.cleanup.callback(self._run_command, self._workflow.teardown)
        self._files = StateFiles(self._workflow, context.workspace)
        self._tap = None if self._workflow.ledger is None else self._open_tap(self._workflow.ledger)

    def accept(self, endpoint: str, accepted: Accepted) -> None:
        caller: ProbeCaller = ProbeCaller(self.context.reactor, accepted[0], lambda asked: self._answer(asked, caller))

    def perform(self, call: Call, done: Done) -> None:
        def on_written(report: protocol.CheckpointWritten | None) -> None:
            if report is not None:
                self._state.damage = None
                self.context.journal.record(CheckpointSaved(call.event.seq), SERVICE)
            done(None if report is None else Answer(protocol.Proceed()))

        if call.type is CHECKPOINT:
            self._writers.pop(call).ask(protocol.Proceed(), on_written)
        elif call.type is STATE_FILE:
            on_written(protocol.CheckpointWritten())
        else:
            done(Answer(protocol.Proceed()))

    def copy_ledger(self) -> None:
        if self._tap is not None:
            with self.context.answering_calls():
                self._tap.copy_new_entries()

    def find_state_file_write(self) -> Call | None:
        """A change is seen at the worker's next event, so it has been saved by then."""
        if not self._files.has_changed():
            return None
        numbers = [event.number for event in self.context.journal.events if isinstance(event, CheckpointWrite)]
        return Call(STATE_FILE, CheckpointWrite(len(numbers) + 1, parent=max(numbers, default=None)), SERVICE)

    def damage(self, kind: str) -> None:
        if self._files.damage(kind):
            self.context.report_damage()
        elif kind != "memory_loss":
            self._state.damage = kind  # which takes effect if a saver finds a checkpoint

    def revoke(self, job: str | None) -> None:
        if self._tap is None:
            problem = 'a revocation is written to the agent\'s ledger. Add:\n  [workflow]\n  ledger = "effects.db"'
            self.context.report_unserved("runner", problem)
        else:
            with self.context.answering_calls():
                self._tap.revoke(job)

    def copy_ledger_tables(self) -> None:
        if self._tap is not None:
            self._tap.finish()

    def _answer(self, asked: Any, caller: ProbeCaller) -> None:
        state, hooks = self._state, self.context.observations.hooks
        match asked:
            case protocol.CheckpointWriting():
                hooks.add("checkpoints")
                self._writers[call := state.checkpoint_call(asked)] = caller
                self.submit(SERVICE, caller, lambda: call)
            case protocol.CheckpointRead() if state.damage is not None:
                self.context.report_damage()
                caller.deliver(protocol.Damaged(state.damage))
            case protocol.SubgraphStarted():
                self.submit(SERVICE, caller, framework_events.subgraph_call)
            case protocol.BranchEnded():
                hooks.add("branches")
                if state.is_branch(asked):
                    self.submit(SERVICE, caller, lambda: framework_events.branch_call(asked))
                else:
                    caller.deliver(protocol.Proceed())
            case _:
                caller.deliver(protocol.Proceed())

    def _open_tap(self, location: str) -> LedgerTap:
        context, workspace = self.context, self.context.workspace
        location = location.replace("{run_id}", context.run_id)
        if "://" not in location:
            view = Path(workspace.our_path(workspace.workdir))
            if not (view / location).resolve().is_relative_to(view):
                raise CannotStartError(f"workflow.ledger: {location} is behind a link, and a run may not change it")
            workspace.note_write(f"{workspace.workdir}/{location}")
            location = str(view / location)
        tap = LedgerTap(location, context.journal, keep_payloads=context.keeps_payloads)
        context.cleanup.callback(tap.close)
        return tap

    def _run_command(self, command: list[str] | None) -> None:
        try:
            if command:
                run_in_view(self.context, command)
        except UnservedError as error:
            raise CannotStartError(str(error)) from None
