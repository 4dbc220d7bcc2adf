"""`init`'s guarded runs. Each shows what the agent reaches for next, and the one after it has a stand-in for that."""

import copy
import functools
import math
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from indoubt.history.events import AnyEvent, HttpRequest, WorkerExit
from indoubt.history.schedule import Schedule
from indoubt.tester.boundaries.http.boundary import services_of
from indoubt.tester.boundaries.model.boundary import MODEL, dialect_of
from indoubt.tester.boundaries.model.table import Step
from indoubt.tester.contract.model import Contract
from indoubt.tester.drafting.model_author import ModelAuthor, Recording
from indoubt.tester.drafting.variables import Tables, add_entry, tables_for_variables
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.saved_state import find_saved_state, is_no_op
from indoubt.tester.inputs.contract_file import read_tables
from indoubt.tester.options import Options
from indoubt.tester.runner.guard_reports import entry_for
from indoubt.tester.runner.plan import Plan, RunOutcome
from indoubt.tester.runner.setup import Setup
from indoubt.tester.sandbox.attempts import BlockedAddress, UnansweredPort

MAX_RUNS = 12
SAVED_STATE_SECONDS = 15.0  # for the search, if the job does something even so

_PLAN = Plan(Schedule(), jumps=True, stops_idle_server=True)


@dataclass(frozen=True)
class Discovery:
    """The last run, and the contract that it had."""

    tables: Tables
    contract: Contract
    outcome: RunOutcome
    steps: list[Step]


def discover(
    agent: dict[str, Any], folder: Path, variables: Sequence[str], options: Options, recording: Recording | None
) -> Discovery:
    """`agent` is the start of the contract's [agent] table."""
    tables = tables_for_variables(folder, variables)
    tables["agent"] |= agent
    options = replace(options, keep_payloads=True)

    @functools.cache
    def discover_without(patterns: tuple[str, ...]) -> Discovery:
        start = copy.deepcopy(discover_without(()).tables if patterns else tables)
        start["agent"]["hide"] = list(patterns)
        return _run_until_nothing_is_new(start, folder, options, None)

    # State from a real run may hide any part of the job, and with it a service that nothing else shows.
    found = discover_without(())
    if any(isinstance(event, WorkerExit) for event in found.outcome.events):
        setup = Setup(found.contract, options)
        seconds = math.inf if is_no_op(found.outcome.events) else SAVED_STATE_SECONDS
        found = discover_without(find_saved_state(setup, lambda patterns: discover_without(patterns).outcome, seconds))
    # A real model costs money, so it is asked only once a made-up one has shown what the agent needs.
    return found if recording is None else _run_until_nothing_is_new(found.tables, folder, options, recording)


def _run_until_nothing_is_new(tables: Tables, folder: Path, options: Options, recording: Recording | None) -> Discovery:
    for _ in range(MAX_RUNS):
        author = ModelAuthor(recording)
        setup = Setup(read_tables(tables, folder, None), options, {MODEL: author})
        with closing(Pool(setup, traces_reads=True)) as pool:
            found = Discovery(tables, setup.contract, pool.run(_PLAN), author.steps)
        tables = _with_what_it_reached(found)
        if tables == found.tables or (recording is not None and recording.calls_left == 0):
            break
    return found


def _with_what_it_reached(found: Discovery) -> Tables:
    tables, seen = copy.deepcopy(found.tables), found.outcome.observations
    for attempt in seen.attempts:
        entry = None
        if isinstance(attempt, BlockedAddress) and attempt.port is not None:
            entry = entry_for(attempt.host, attempt.port)
        elif isinstance(attempt, UnansweredPort):
            entry = entry_for("localhost", attempt.port)
        if entry is not None:
            add_entry(tables, *entry)
    for command in seen.undeclared_servers:
        # The agent's own interpreter is written as the agent's command has it.
        is_same = os.path.basename(command[0]).startswith("python") and "python" in tables["agent"]["command"][0]
        words = [tables["agent"]["command"][0], *command[1:]] if is_same else command
        add_entry(tables, "mcp", Path(words[-1]).stem, {"command": words})
    for event in filter(_is_for_a_model, found.outcome.events):
        assert isinstance(event, HttpRequest)
        if MODEL not in tables and (host := services_of(found.contract)[event.service].host):
            del tables["services"][event.service]
            tables[MODEL] = {"host": host, "script": [{"say": ""}]}  # the author answers in place of the script
    return tables


def _is_for_a_model(event: AnyEvent) -> bool:
    is_on_its_path = isinstance(event, HttpRequest) and dialect_of(event.route) is not None
    return is_on_its_path and "model" in (getattr(event, "payload", None) or ())
