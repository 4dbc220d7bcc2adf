"""What a check has covered and what it has not, so that a pass says no more than it knows."""

import json
import os
from collections.abc import Iterator

from indoubt.history.events import Outbound
from indoubt.history.report import Report
from indoubt.tester.boundaries.files.boundary import MAX_FILE_POINTS, MAX_WRITES_IN_A_ROW
from indoubt.tester.boundaries.repeats import MAX_REPEATS
from indoubt.tester.contract.model import Workflow
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.baseline import Baseline
from indoubt.tester.faults import CATALOG

_ELSEWHERE = {"file.write crash": "kills at file writes", "worker.exit crash": "redelivery"}
_ELSEWHERE |= {"database.commit crash": "kills at commits", "database.query reset": "dropped database connections"}


def list_covered(report: Report) -> list[str]:
    tried = {tuple(name.split()[:2]) for name in report.fault_matrix}
    families = (
        _ELSEWHERE.get(f"{event} {kind}", entry.family)
        for kind, entry in CATALOG.items()
        for event, tried_kind in sorted(tried)
        if tried_kind == kind
    )
    return sorted(dict.fromkeys(families), key=lambda family: family != "kills")


def find_gaps(pool: Pool, baseline: Baseline) -> Iterator[str]:
    yield from _faults_that_were_off(pool)
    contract, seen = pool.setup.contract, baseline.outcome.observations
    calls = [event for event in baseline.outcome.events if isinstance(event, Outbound)]
    made = {name for call in calls if call.role == "write" for name in call.effects}
    if unmade := [name for name in contract.effects if name not in made]:
        yield f"{', '.join(unmade)}, which the clean run did not make and the job does not require"
    if undeclared := sorted({call.route for call in calls if call.role == "undeclared_write"}):
        yield f"whether {', '.join(undeclared)} is ever lost, since no effect declares it"
    tables = (table for transaction in seen.transactions for table, _ in transaction)
    if state := sorted({table.route for table in tables if table.is_state}):
        yield f"what the agent writes to {', '.join(state)} (state)"
    if contract.network.allow:
        yield f"whatever the agent does at {', '.join(contract.network.allow)} (allow)"
    if seen.repeated_routes:
        yield f"{', '.join(sorted(seen.repeated_routes)[:3])} after {MAX_REPEATS} in a row"
    if seen.has_queue_library:
        yield "faults inside the queue library's own bookkeeping"
    if seen.long_written_files:
        yield f"writes to {', '.join(sorted(seen.long_written_files)[:3])} after {MAX_WRITES_IN_A_ROW} in a row"


def describe_file_limit(baseline: Baseline) -> str | None:
    if (path := baseline.outcome.observations.file_past_limit) is None:
        return None
    pattern = f"{os.path.dirname(path)}/*" if "/" in path else path
    return (
        f"the agent changes files more than the limit of {MAX_FILE_POINTS:,} times, so no fault struck the later "
        f"changes, as to {path}. If no restart depends on such files, add under [agent]:\n"
        f"  ignore_writes = [{json.dumps(pattern)}]"
    )


def _faults_that_were_off(pool: Pool) -> Iterator[str]:
    agent, options = pool.setup.contract.agent, pool.setup.options
    workflow = pool.setup.contract.workflow or Workflow()
    if options.depth == 0:
        yield "any fault (--depth 0)"
        return
    if options.faults:
        yield f"any fault but {', '.join(options.faults)} (--faults)"
        return
    if not pool.spec.has_filter:
        yield "faults at files (--unguarded)"
    if workflow.ledger and "://" not in workflow.ledger:
        yield f"faults inside {workflow.ledger}, which the check reads itself"
    if not agent.overlap:
        yield "two copies at once (overlap = false)"
    if not agent.redeliver:
        yield "redelivery (redeliver = false)"
    if not agent.machine_loss:
        yield "machine loss (off without machine_loss = true)"
    if off := [
        words for name, words in (("outage", "outages"), ("overlap", "long pauses")) if name not in workflow.faults
    ]:
        yield f"{' and '.join(off)} (off without [workflow] faults)"
    if options.depth == 1:
        yield "two faults in one run (--depth 1)"
