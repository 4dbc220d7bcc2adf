"""What a workflow stores during a run: its state files, its ledger, and a database that commands set up."""

from contextlib import ExitStack

from indoubt.history.events import Unserved
from indoubt.tester.contract.model import Workflow
from indoubt.tester.engine.calls import UnservedError
from indoubt.tester.engine.journal import Journal
from indoubt.tester.runner.state_files import StateFiles
from indoubt.tester.runner.upstreams import run_command
from indoubt.tester.runtimes.program import CannotStartError
from indoubt.tester.sandbox.sandbox import Lane


class Durables:
    def __init__(self, lane: Lane, journal: Journal, run_id: str) -> None:
        self._lane, self._journal, self._run_id = lane, journal, run_id
        self._workflow = lane.setup.contract.workflow or Workflow()
        self.files = StateFiles(self._workflow, lane.home, journal)
        self._tap = None
        if self._workflow.ledger is not None:
            from indoubt.tester.runner.ledger_tap import LedgerTap

            location = self._workflow.ledger.replace("{run_id}", run_id)
            self._tap = LedgerTap(location, lane.home, journal, keep_payloads=lane.setup.keep_payloads)

    def open(self, cleanup: ExitStack) -> None:
        self._run(self._workflow.setup)
        cleanup.callback(self._run, self._workflow.teardown)
        if self._tap is not None:
            cleanup.callback(self._tap.close)

    def look(self) -> None:
        if self._tap is not None:
            self._tap.look()

    def revoke(self, job: str | None) -> None:
        if self._tap is None:
            problem = 'a revocation is written to the agent\'s ledger. Add:\n  [workflow]\n  ledger = "effects.db"'
            self._journal.record(Unserved(problem), "runner")
        else:
            self._tap.revoke(job)

    def finish(self) -> None:
        if self._tap is not None:
            self._tap.finish()

    def _run(self, command: list[str] | None) -> None:
        try:
            if command:
                run_command(self._lane.setup, command, self._lane.home, run_id=self._run_id)
        except UnservedError as error:
            raise CannotStartError(str(error)) from None
