"""What one run is to do, and what came of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from indoubt.history.events import AnyEvent
from indoubt.history.schedule import Schedule
from indoubt.tester.boundaries.learning import Calibration, Observations
from indoubt.tester.engine.workers import RestartRules
from indoubt.tester.runner.lives import Life, Lives
from indoubt.tester.runner.savepoint import Savepoint
from indoubt.tester.runner.setup import Setup
from indoubt.tester.sandbox.workspace import SavedFile


@dataclass(frozen=True)
class Seed:
    """What every run starts from, beyond what the database servers hold."""

    world: bytes  # a pickled WorldState
    files: list[SavedFile]


@dataclass(frozen=True)
class Plan:
    """A schedule, and the shortcuts that it may take."""

    schedule: Schedule
    calibration: Calibration = field(default_factory=Calibration)
    forks: bool = False
    jumps: bool = False
    shift_seconds: float = 0.0
    restart_seconds: float = 1.0  # on the virtual clock
    resume: Savepoint | None = None
    saves: bool = False
    run_id: str | None = None  # a new one by default
    hidden: tuple[str, ...] = ()  # patterns of files that it starts without, beyond the contract's
    finds_concurrency: bool = False
    kills_at_rest: bool = False
    usual_calls: int = 0  # in a clean run
    is_seeding: bool = False
    lives: Lives | None = None  # which it adds to, and plays where it can
    chosen_lives: Mapping[int, Life | None] = field(default_factory=dict)  # by a worker's number; None for a real one
    finds_sites: bool = False  # also in Node, where that is slow
    stops_idle_server: bool = False  # one that listens, and has no trigger to give it a job


@dataclass
class RunOutcome:
    """The output and the observations may hold secrets. They are for learning from clean runs, and stay in memory."""

    events: list[AnyEvent]
    cpu_seconds: float
    savepoints: list[Savepoint]
    run_id: str
    output: str
    observations: Observations
    seed: Seed | None = None  # of a run that seeds, if it succeeded
    is_derived: bool = False  # one of its workers was played from a recording


def restart_rules(setup: Setup, plan: Plan) -> RestartRules:
    contract = setup.contract
    return RestartRules(
        restarts=contract.agent.restarts,
        steps=1 + len(contract.agent.then),
        seconds=plan.restart_seconds if plan.jumps else 0.0,
        jobs=frozenset(contract.jobs),
        records_resume=contract.workflow is not None or bool(contract.longest_key_lifetime),
        key_lifetime=0.0 if setup.options.cold else contract.longest_key_lifetime,
        kills_at_rest=plan.kills_at_rest,
        is_server=contract.agent.trigger is not None,
    )
