"""Shrinks each finding to its fewest faults, and replays it before anyone is told."""

from collections.abc import Callable, Iterator

import msgspec

from indoubt.history.record import History
from indoubt.history.report import Finding, Grade
from indoubt.history.schedule import Fingerprint, Schedule
from indoubt.tester.explorer.tally import as_finding, kind_of

RunAll = Callable[[list[Schedule]], Iterator[tuple[int, History, Grade]]]


def shrink(finding: Finding, run_all: RunAll, tried: set[Fingerprint]) -> Finding:
    """`tried` holds schedules that have run already, and so are known to be no smaller example."""
    while True:
        options = {schedule.fingerprint(): schedule for schedule in _smaller(finding.schedule)}
        results = sorted(run_all([options[new] for new in options if new not in tried]), key=lambda result: result[0])
        smaller = (
            as_finding(violation, history, finding.runs)
            for _, history, grade in results
            for violation in grade.violations
            if kind_of(violation) == kind_of(finding) and not grade.unfired
        )
        if (better := next(smaller, None)) is None:
            return finding
        finding = better


def replay(findings: list[Finding], run_all: RunAll) -> list[Finding]:
    """Each as its replay shows it. Flaky is one that its own schedule did not bring back at the first try."""
    schedules = {finding.schedule.fingerprint(): finding.schedule for finding in findings}
    again = {
        (history.schedule.fingerprint(), kind_of(violation)): (violation, history)
        for _, history, grade in run_all(list(schedules.values()))
        for violation in reversed(grade.violations)
    }
    replayed = []
    for finding in findings:
        shown = again.get((finding.schedule.fingerprint(), kind_of(finding)))
        replayed.append(as_finding(*shown, finding.runs) if shown else msgspec.structs.replace(finding, flaky=True))
    return replayed


def _smaller(schedule: Schedule) -> Iterator[Schedule]:
    for dropped in range(len(schedule.faults)):
        before, after = schedule.faults[:dropped], schedule.faults[dropped + 1 :]
        yield Schedule(schedule.seed, before + after)
        # The dropped fault caused a retry, so the later faults' events may now come one sooner.
        sooner = [msgspec.structs.replace(fault, ordinal=max(1, fault.ordinal - 1)) for fault in after]
        yield Schedule(schedule.seed, before + sooner)
