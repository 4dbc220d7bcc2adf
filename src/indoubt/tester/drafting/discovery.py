"""`init`'s guarded runs. Each shows what the agent reaches for next, and the one after it has a stand-in for that."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from indoubt.history.events import WorkerExit
from indoubt.history.schedule import Schedule
from indoubt.tester.boundaries.model.boundary import MODEL
from indoubt.tester.drafting.learning import Discovery, with_what_it_reached
from indoubt.tester.drafting.model_author import ModelAuthor
from indoubt.tester.drafting.recording import Recording
from indoubt.tester.drafting.variables import Project, Tables, tables_for_variables
from indoubt.tester.executors.pool import Pool
from indoubt.tester.executors.seeding import SeedError
from indoubt.tester.explorer.saved_state import find_saved_state, is_no_op
from indoubt.tester.inputs.contract_file import CONTRACT_NAME, read_tables
from indoubt.tester.options import Options
from indoubt.tester.runner.plan import Plan
from indoubt.tester.runner.setup import Setup
from indoubt.tester.sandbox.attempts import FileRead

MAX_RUNS = 16
SAVED_STATE_SECONDS = 15.0  # for the search, if the job does something even so

PLAN = Plan(Schedule(), jumps=True, stops_idle_server=True)


class Discoverer:
    def __init__(self, folder: Path, options: Options, on_run: Callable[[], None]) -> None:
        self._folder, self._options, self._on_run = folder, replace(options, keep_payloads=True), on_run
        self._hand_off = 0
        self.last_tables: Tables = {}  # for a draft of an agent that could not be run

    def discover(self, given: Tables, variables: Sequence[str], recording: Recording | None) -> Discovery:
        """`given` is what the command line says of the contract."""
        agent = given["agent"]
        self.project = Project.read(self._folder, agent["command"])
        found = self.run(self._first_tables(given, variables))
        reads = (each.path for each in found.outcome.observations.attempts if isinstance(each, FileRead))
        if self.project.exported and str(self._folder / ".env") in reads:  # a library has loaded it
            self.project = Project.read(self._folder, agent["command"], loads_dotenv=True)
            found = self.run(self._first_tables(given, variables))
        found = self._without_saved_state(self._until_nothing_is_new(found, None))
        while is_no_op(found.outcome.events) and self._hand_off + 1 < found.author.hand_offs:
            self._hand_off += 1
            found = self._until_nothing_is_new(self.run(found.tables), None)
        # A real model costs money, so it is asked only once a made-up one has shown what the agent needs.
        return found if recording is None else self._until_nothing_is_new(self.run(found.tables, recording), recording)

    def run(self, tables: Tables, recording: Recording | None = None) -> Discovery:
        self._on_run()
        author = ModelAuthor(recording, tables["agent"].get("stdin") or "", self._hand_off)
        setup = Setup(read_tables(tables, self._folder, self._folder / CONTRACT_NAME), self._options, {MODEL: author})
        self.last_tables = {name: table for name, table in copy.deepcopy(tables).items() if name != MODEL}
        del self.last_tables["agent"]["restarts"]
        try:
            with closing(Pool(setup, traces_reads=True)) as pool:
                return Discovery(tables, setup.contract, pool.run(PLAN), author)
        except SeedError as error:  # it may only lack what the agent would
            mended = with_what_it_reached(Discovery(tables, setup.contract, error.outcome, author), self.project)
            if mended == tables:
                raise
        return self.run(mended, recording)

    def _first_tables(self, given: Tables, variables: Sequence[str]) -> Tables:
        tables = given | tables_for_variables(self.project, variables)
        tables["agent"] |= given["agent"] | {"restarts": 0}
        return tables | {MODEL: {"script": [{"say": ""}]}}  # the author answers in place of the script

    def _until_nothing_is_new(self, found: Discovery, recording: Recording | None) -> Discovery:
        without_guesses = found
        for _ in range(MAX_RUNS - 1):
            tables = with_what_it_reached(found, self.project)
            if tables == found.tables or (recording is not None and recording.calls_left == 0):
                break
            found = self.run(tables, recording)
            if not any("existing" in service for service in tables.get("services", {}).values()):
                without_guesses = found
        # A made-up object that did not help may only hide the real trouble, as by making the job seem done.
        return found if found.outcome.observations.writes else without_guesses

    def _without_saved_state(self, found: Discovery) -> Discovery:
        """State from a real run may hide any part of the job, and with it a service that nothing else shows."""
        if not any(isinstance(event, WorkerExit) for event in found.outcome.events):
            return found
        tried: dict[tuple[str, ...], Discovery] = {(): found}

        def without(patterns: tuple[str, ...]) -> Discovery:
            if patterns not in tried:
                tables = copy.deepcopy(found.tables)
                tables["agent"]["hide"] = list(patterns)
                tried[patterns] = self._until_nothing_is_new(self.run(tables), None)
            return tried[patterns]

        seconds = math.inf if is_no_op(found.outcome.events) else SAVED_STATE_SECONDS
        setup = Setup(found.contract, self._options)
        return without(find_saved_state(setup, lambda patterns: without(patterns).outcome, seconds))
