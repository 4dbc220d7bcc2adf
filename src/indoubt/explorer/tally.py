"""Adds graded runs up, and keeps the best example of each finding."""

from dataclasses import dataclass

import msgspec

from indoubt.history.record import History
from indoubt.history.report import WORST_FIRST, Finding, Grade, GradedRun, Remark, Report, Verdict, Violation

MAX_KEPT_RUNS = 10_000

Kind = tuple[str, str | None]


def kind_of(violation: Violation) -> Kind:
    return violation.code, violation.effect


def as_finding(violation: Violation, history: History, runs: int = 1) -> Finding:
    return Finding(**msgspec.structs.asdict(violation), schedule=history.schedule, history=history, runs=runs)


@dataclass
class _Example:
    rank: tuple[int, int]  # fewest faults, then first in the order of exploration, however the runs finished
    entry: Finding | Remark


class Tally:
    def __init__(self) -> None:
        self.verdicts: dict[Verdict, int] = dict.fromkeys(
            ("recovered", "contained_failure", "unrecoverable", "inconclusive"), 0
        )
        self.not_covered = 0
        self._runs: list[tuple[tuple[int, int], GradedRun]] = []
        self._matrix: dict[str, dict[Verdict, int]] = {}
        self._examples: dict[object, _Example] = {}

    def add(self, history: History, grade: Grade, position: int = 0) -> None:
        self.verdicts[grade.verdict] += 1
        self.not_covered += history.explored and bool(grade.unfired)
        for fault in history.schedule.faults[-1:]:
            row = self._matrix.setdefault(" ".join(filter(None, (fault.event, fault.kind, fault.phase))), {})
            row[grade.verdict] = row.get(grade.verdict, 0) + 1
        rank = len(history.schedule.faults), position
        if len(self._runs) < MAX_KEPT_RUNS:
            self._runs.append((rank, GradedRun(history, grade.verdict, grade.violations, grade.reasons)))
        for kind, violation in {kind_of(violation): violation for violation in reversed(grade.violations)}.items():
            self._keep(kind, _Example(rank, as_finding(violation, history)))
        for reason in grade.reasons:
            remark = Remark(kind="inconclusive", message=reason, schedule=history.schedule)
            if grade.verdict == "contained_failure":
                remark.kind = "half_done" if grade.half_done else "stuck" if grade.stuck else "stopped"
            self._keep((remark.kind, reason, None), _Example(rank, remark))

    def report(self) -> Report:
        examples = sorted(self._examples.values(), key=lambda example: example.rank)
        entries = [example.entry for example in examples]
        return Report(
            verdict=next((verdict for verdict in WORST_FIRST if self.verdicts[verdict]), "inconclusive"),
            runs=sum(self.verdicts.values()),
            verdicts=self.verdicts,
            findings=[entry for entry in entries if isinstance(entry, Finding)],
            remarks=[entry for entry in entries if isinstance(entry, Remark)],
            not_covered=self.not_covered,
            graded_runs=[run for _, run in sorted(self._runs, key=lambda ranked: ranked[0])],
            fault_matrix=dict(sorted(self._matrix.items())),
        )

    def _keep(self, kind: object, example: _Example) -> None:
        if known := self._examples.get(kind):
            runs = known.entry.runs + 1
            example = min(known, example, key=lambda candidate: candidate.rank)
            example.entry.runs = runs
        self._examples[kind] = example
