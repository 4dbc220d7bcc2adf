"""What a report says of how its check was run, and of what the clean run did that the user may not expect."""

from collections.abc import Iterator

from indoubt.history.events import WorkerExit
from indoubt.history.report import Report
from indoubt.tester.boundaries.registry import DATABASES
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.baseline import Baseline
from indoubt.tester.explorer.code_fix import locate_in_code
from indoubt.tester.explorer.coverage import find_gaps, list_covered
from indoubt.tester.explorer.tally import next_step
from indoubt.tester.runner.blocked_hosts import describe_entry, entry_for_attempt
from indoubt.tester.sandbox.attempts import AbsentSocket, Listening, UnansweredPort

MAX_NAMED = 3


def describe_check(report: Report, pool: Pool, baseline: Baseline) -> None:
    if pool.spec.has_namespaces:
        report.guard = "namespace"
    else:
        report.guard = "seccomp" if pool.spec.has_filter else "unguarded"
    report.workers = "forked" if baseline.plan.forks and pool.can_fork else "fresh"
    report.notes = [*baseline.notes, *_notes_on_files(pool), *_notes_on_clean_run(pool, baseline)]
    if report.workers == "forked" and pool.preloading.limit is not None:
        report.notes.append(pool.preloading.limit)
    elif pool.setup.hands_over and pool.preloading.server is None and baseline.outcome.observations.has_handshake:
        report.notes.append(
            "Each worker starts a new interpreter, because its environment is made during the run, or it is started "
            "in a way that a fork cannot copy. A lasting environment, such as a .venv, makes the check much faster."
        )
    for finding in report.findings:
        locate_in_code(finding, pool.setup.contract)
    if baseline.can_explore and pool.setup.options.schedule is None:
        report.covered, report.gaps = list_covered(report), list(find_gaps(pool, baseline))
    report.next_step = next_step(report)
    if not baseline.can_explore and not baseline.history.doubts:
        report.agent_output = baseline.outcome.output


def _notes_on_files(pool: Pool) -> Iterator[str]:
    paths = [write.path for write in pool.outside_writes]
    if paths:
        yield (
            f"The agent writes outside its folder, to {_name_some(paths)}. "
            "Each run did that in a private layer, so your files are unchanged."
        )


def _name_some(paths: list[str]) -> str:
    return ", ".join(paths[:MAX_NAMED]) + (" and more" if len(paths) > MAX_NAMED else "")


def _notes_on_clean_run(pool: Pool, baseline: Baseline) -> Iterator[str]:
    contract, events, seen = pool.setup.contract, baseline.outcome.events, baseline.outcome.observations
    if baseline.can_explore and (changed := [name for name in seen.changed_files if not name.endswith(".log")]):
        yield (
            f"Each run started from your own {_name_some(changed)}, which the agent then changes. "
            "If that is left from an earlier run, part of the job may go untested; list it under [agent] hide."
        )
    bound = {each.port for each in seen.attempts if isinstance(each, Listening)}
    for attempt in seen.attempts:
        is_absent = isinstance(attempt, AbsentSocket | UnansweredPort)
        if is_absent and (entry := entry_for_attempt(attempt)) and entry[0] in DATABASES:
            yield f"The agent looked for its {entry[0]}, and found none. {describe_entry(*entry)}"
        elif isinstance(attempt, UnansweredPort) and attempt.port not in bound:
            yield f"The agent tried localhost:{attempt.port}, where nothing listens. That path is untested."
    leftovers = max((event.leftover_processes for event in events if isinstance(event, WorkerExit)), default=0)
    if leftovers and len(pool.setup.programs) == 1 and contract.agent.trigger is None:
        yield f"Processes that outlived the agent were killed: {leftovers} in the clean run."
    if not baseline.can_explore:
        for lines in sorted(seen.guessed_reads)[:5]:
            yield f"A read was answered with {{}}. If the agent needs more, add:\n  {lines}"
