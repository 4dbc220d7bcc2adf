"""What every run starts from. Schema files, the seed and the job's producer each run once, under the guard."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec

from indoubt.history.events import Blocked, RunEnd, Unserved, WorkerExit
from indoubt.tester.boundaries.data.boundary import data_of
from indoubt.tester.boundaries.data.postgres.boundary import PostgresBoundary, find_schema_files
from indoubt.tester.boundaries.data.postgres.server import find_programs
from indoubt.tester.boundaries.data.proxy import own_host
from indoubt.tester.errors import CannotStartError
from indoubt.tester.runner.plan import RunOutcome, Seed
from indoubt.tester.runner.setup import Setup

MAX_SEEDING = "1h"
MAX_ROLES = 20

_MISSING_ROLE = re.compile(r'ERROR:  role "([^"]+)" does not exist')
_MOST_CHARS = 1500


class SeedError(CannotStartError):
    def __init__(self, message: str, outcome: RunOutcome) -> None:
        super().__init__(message)
        self.outcome = outcome


class _Step(NamedTuple):
    place: str
    command: list[str]


def make_seed(setup: Setup, run: Callable[[Setup, Seed | None], RunOutcome]) -> Seed | None:
    seed = None
    for place, command in _list_steps(setup):
        outcome = run(_as_agent(setup, command), seed)
        # A dump names the roles of the database that it came from.
        for _ in range(MAX_ROLES if place.endswith(".schema") else 0):
            if outcome.seed is not None or not (role := _MISSING_ROLE.search(outcome.output)):
                break
            command.insert(1, f'--command=CREATE ROLE "{role[1]}"')
            outcome = run(_as_agent(setup, command), seed)
        if outcome.seed is None:
            raise SeedError(f"{place}: {_describe_failure(outcome)}", outcome)
        seed = outcome.seed
    return seed


def _list_steps(setup: Setup) -> Iterator[_Step]:
    contract = setup.contract
    for number, (name, server) in enumerate(contract.tables.get(PostgresBoundary.TABLE, {}).items()):
        if files := find_schema_files(server, contract.folder):
            address = f"host={own_host(PostgresBoundary.TABLE, number)} user=postgres sslmode=disable"
            options = ["--no-psqlrc", "--quiet", "--output=/dev/null", "--set=ON_ERROR_STOP=1"]
            options += [f"--dbname={address} client_encoding=UTF8", *(f"--file={file}" for file in files)]
            yield _Step(f"postgres.{name}.schema", [str(find_programs() / "psql"), *options])
    for place, command in (("data.seed", data_of(contract).seed), ("agent.enqueue", contract.agent.enqueue)):
        if command:
            yield _Step(place, setup.resolve(command).command)


def _as_agent(setup: Setup, command: list[str]) -> Setup:
    agent = msgspec.structs.replace(
        setup.contract.agent,
        command=command,
        then=[],
        stdin=None,
        restarts=0,
        deadline=MAX_SEEDING,
        ready=None,
        trigger=None,
        enqueue=None,
    )
    contract = replace(setup.contract, agent=agent, workflow=None)
    return Setup(contract, replace(setup.options, program=None, schedule=None), setup.substitutes)


def _describe_failure(outcome: RunOutcome) -> str:
    for event in outcome.events:
        if isinstance(event, Unserved):
            return event.problem
        if isinstance(event, Blocked):
            return f"the guard blocked {event.target}. {event.advice}"
    output, end = outcome.output.strip(), outcome.events[-1]
    if (failure := re.search(r"(?m)^psql:(.*:\d+: (ERROR|error))", output)) is not None:
        return output[failure.start(1) :][:_MOST_CHARS]
    codes = [event.code for event in outcome.events if isinstance(event, WorkerExit)]
    ending = f"it exited {codes[-1]}" if codes else f"it never ended. {end.detail if isinstance(end, RunEnd) else ''}"
    return f"{ending}\n{output[-_MOST_CHARS:]}".strip()
