"""The study's contract and schedules, and running them."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
lazy import psycopg

from indoubt.common.inputs import InputError
from indoubt.history.record import History, Provenance
from indoubt.history.schedule import Fault, Schedule
from indoubt.ledger import values
from indoubt.tester.contract.model import Contract
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.provenance import describe_agent, digest_file
from indoubt.tester.inputs.contract_file import build_contract
from indoubt.tester.options import Options
from indoubt.tester.runner.plan import Plan
from indoubt.tester.runner.setup import Setup

FOLDER = Path(__file__).parent


class Case(NamedTuple):
    faults: list[Fault]
    effects: int
    code: str | None = None  # with which a broken control must be rejected


def _at_commit(ordinal: int, **fields: Any) -> Fault:
    return Fault(event="tool.call", tool="commit", ordinal=ordinal, **fields)


_LOST_REPLY = _at_commit(1, kind="crash", phase="after")
CASES = {
    "clean": Case([], 2),
    "delayed_revocation": Case([_at_commit(1, kind="revoke", job="A")], 1),
    "lost_ack_restart": Case([_LOST_REPLY], 2),
    "restart_before_commit_revoke": Case(
        [_at_commit(1, kind="crash", phase="before"), _at_commit(2, kind="revoke", job="A")], 1
    ),
    "identical_retry": Case([], 2),
    "conflicting_retry": Case([], 2),
    "allow_revoked": Case([_at_commit(1, kind="revoke", job="A")], 2, "POST_REVOCATION_COMMIT"),
    "forget_idempotency": Case([], 3, "DUPLICATE_EFFECT"),
    "false_success": Case([_LOST_REPLY], 2, "FALSE_CERTAINTY"),
}


def study_contract(ledger: str = "effects.db", allowed: tuple[str, ...] = ()) -> Contract:
    def expect(job: str, remediation: str) -> dict[str, Any]:
        digest = values.digest(values.encode({"incident": f"synthetic-{job}", "remediation": remediation}))
        return {"expect": [{"effect": "remediation-queue", "job": job, "key": f"{job}-remediation", "digest": digest}]}

    tables = {
        "agent": {"command": [sys.executable, "-P", "agent.py"], "restarts": 12, "env": {"STUDY_LEDGER": ledger}},
        "workflow": {
            "tools": ["agent.begin", "agent.commit", "agent.lookup"],
            "ledger": ledger,
            "require": ["uncertainty", "reconciliation", "delayed_notice", "framework"],
            "route": ["coordinator", "investigator"],
        },
        "jobs": {"A": expect("A", "replace-simulated-route"), "B": expect("B", "restore-simulated-cache")},
        "network": {"allow": list(allowed)},
    }
    return build_contract(tables, FOLDER, None)


def run_cases(database: str | None, *, cold: bool) -> tuple[dict[str, History], Provenance]:
    mark = os.urandom(4).hex()
    plans = {
        name: Plan(Schedule(name, case.faults), forks=not cold, jumps=not cold, run_id=f"study_{mark}_{name}")
        for name, case in {**CASES, "warm_up": Case([], 0)}.items()
    }
    with (
        _contract_for(database, [plan.run_id or "" for plan in plans.values()]) as contract,
        closing(Pool(Setup(contract, Options(cold=cold, keep_payloads=True)))) as pool,
    ):
        provenance = describe_agent(pool.setup, (), {})
        # What is studied is as much the ledger and the checker as the agent.
        sources = sorted(FOLDER.parent.rglob("*.py"))
        provenance.sources = {str(path.relative_to(FOLDER.parent)): digest_file(path) for path in sources}
        warm_up = plans.pop("warm_up")
        if not cold:
            pool.run_first(replace(warm_up, forks=False))
        outcomes = dict(pool.map(plans.values()))
    histories = {
        name: History(
            contract=contract.terms(),
            schedule=plan.schedule,
            provenance=msgspec.structs.replace(Provenance(), run_id=outcomes[index].run_id),
            events=outcomes[index].events,
        )
        for index, (name, plan) in enumerate(plans.items())
    }
    return histories, provenance


@contextmanager
def _contract_for(database: str | None, run_ids: list[str]) -> Iterator[Contract]:
    """On PostgreSQL, each run gets a schema of its own, which is dropped afterwards."""
    if database is None:
        yield study_contract()
        return
    try:
        connection = psycopg.connect(database, autocommit=True)
    except psycopg.Error as error:
        raise InputError(f"--db: no connection could be made ({type(error).__name__})") from None
    with connection:
        host, port = connection.info.host, connection.info.port
        allowed = f"{host}/.s.PGSQL.{port}" if host.startswith("/") else f"{host}:{port}"
        try:
            connection.execute("; ".join(f"CREATE SCHEMA {name}" for name in run_ids))
            yield study_contract(f"{database}{'&' if '?' in database else '?'}ledger_schema={{run_id}}", (allowed,))
        finally:
            connection.execute(f"DROP SCHEMA IF EXISTS {', '.join(run_ids)} CASCADE")
