"""Adds graded runs up, and keeps the best example of each finding."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from indoubt.history.record import History
from indoubt.history.report import WORST_FIRST, Finding, Grade, GradedRun, Remark, Report, Verdict, Violation
from indoubt.history.schedule import Schedule

MAX_KEPT_RUNS = 10_000
MAX_KEPT_BYTES = 8 * 2**20

_VIOLATION_BYTES = 250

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
    def __init__(self, on_finding: Callable[[Violation], None] | None = None) -> None:
        self._on_finding = on_finding
        self.verdicts: dict[Verdict, int] = dict.fromkeys(
            ("recovered", "contained_failure", "unrecoverable", "inconclusive"), 0
        )
        self.not_covered = 0
        self._runs: list[tuple[tuple[int, int], GradedRun]] = []
        self._kept_bytes = 0
        self._matrix: dict[str, dict[Verdict, int]] = {}
        self._examples: dict[object, _Example] = {}

    def add(self, history: History, grade: Grade, position: int = 0) -> None:
        run = GradedRun.of(history, grade.verdict, grade.violations, grade.reasons)
        self.add_packed(run, grade, position, lambda: history, is_explored=history.explored)

    def add_packed(
        self, run: GradedRun, grade: Grade, position: int, history: Callable[[], History], *, is_explored: bool = True
    ) -> None:
        """`history` is called only for a run that becomes an example."""
        self.verdicts[grade.verdict] += 1
        self.not_covered += is_explored and bool(grade.unfired)
        for fault in run.schedule.faults[-1:]:
            row = self._matrix.setdefault(" ".join(filter(None, (fault.event, fault.kind, fault.phase))), {})
            row[grade.verdict] = row.get(grade.verdict, 0) + 1
        rank = len(run.schedule.faults), position
        known = len(self._examples)
        for kind, violation in {kind_of(violation): violation for violation in reversed(grade.violations)}.items():
            if self._on_finding is not None and kind not in self._examples:
                self._on_finding(violation)
            if kind in self._examples and self._examples[kind].rank <= rank:
                self._examples[kind].entry.runs += 1
            else:
                self._keep(kind, _Example(rank, as_finding(violation, history())))
        for reason in grade.reasons:
            remark = Remark(kind="inconclusive", message=reason, schedule=run.schedule)
            if grade.verdict == "contained_failure":
                remark.kind = "half_done" if grade.half_done else "stuck" if grade.stuck else "stopped"
            self._keep((remark.kind, reason, None), _Example(rank, remark))
        if self._has_room() or len(self._examples) > known:
            self._keep_run(rank, run)

    def add_doubt(self, message: str) -> None:
        """One that is about the check, and no run of it."""
        self._keep(
            ("inconclusive", message, None),
            _Example((0, 0), Remark(kind="inconclusive", message=message, schedule=Schedule(), runs=0)),
        )

    def absorb(self, part: Report) -> None:
        """Add a shard's report. Every shard has the clean run, which counts once."""
        repeats_clean = any(not run.schedule.faults for _, run in self._runs[:1])
        for verdict, runs in part.verdicts.items():
            self.verdicts[verdict] += runs
        self.not_covered += part.not_covered
        for name, cells in part.fault_matrix.items():
            self._matrix[name] = dict(Counter(self._matrix.get(name)) + Counter(cells))
        known = len(self._examples)
        entries: list[Finding | Remark] = [*part.findings, *part.remarks]
        for entry in entries:
            kind = kind_of(entry) if isinstance(entry, Finding) else (entry.kind, entry.message, None)
            entry.runs -= repeats_clean and entry.runs > 0 and not entry.schedule.faults and kind in self._examples
            self._keep(kind, _Example((len(entry.schedule.faults), known), entry))
        examples = [entry.schedule for entry in entries]
        for run in part.graded_runs:
            if repeats_clean and not run.schedule.faults:
                self.verdicts[run.verdict] -= 1
            elif self._has_room() or run.schedule in examples:
                self._keep_run((len(run.schedule.faults), len(self._runs)), run)

    def report(self) -> Report:
        examples = sorted(self._examples.values(), key=lambda example: example.rank)
        entries = [example.entry for example in examples]
        verdicts = {verdict for verdict, runs in self.verdicts.items() if runs}
        if any(isinstance(entry, Remark) and entry.kind == "inconclusive" for entry in entries):
            verdicts.add("inconclusive")
        return Report(
            verdict=min(verdicts, key=WORST_FIRST.index, default="inconclusive"),
            runs=sum(self.verdicts.values()),
            verdicts=self.verdicts,
            findings=[entry for entry in entries if isinstance(entry, Finding)],
            remarks=[entry for entry in entries if isinstance(entry, Remark)],
            not_covered=self.not_covered,
            graded_runs=[run for _, run in sorted(self._runs, key=lambda ranked: ranked[0])],
            fault_matrix=dict(sorted(self._matrix.items())),
        )

    def _has_room(self) -> bool:
        return len(self._runs) < MAX_KEPT_RUNS and self._kept_bytes < MAX_KEPT_BYTES

    def _keep_run(self, rank: tuple[int, int], run: GradedRun) -> None:
        self._runs.append((rank, run))
        self._kept_bytes += len(run.packed_events) + _VIOLATION_BYTES * len(run.violations)

    def _keep(self, kind: object, example: _Example) -> None:
        if known := self._examples.get(kind):
            runs = known.entry.runs + example.entry.runs
            example = min(known, example, key=lambda candidate: candidate.rank)
            example.entry.runs = runs
        self._examples[kind] = example


def next_step(report: Report) -> str:
    """The narrowest thing that is worth verifying next."""
    if report.findings:
        return f"fix {report.findings[0].code}, and run its replay until it exits 0"
    if report.verdict == "inconclusive":
        return "clear up the first inconclusive remark"
    if report.left_out:
        return f"the rest of this depth, with --max-runs {report.runs + report.left_out}"
    if report.shard:
        return "the other shards, and then `indoubt merge`"
    if report.skipped.get("rejoined"):
        return "the schedules that were skipped as unlikely, with --prune sound"
    effects = report.history.contract.effects if report.history else {}
    if keyed := [name for name, effect in effects.items() if effect.honours_keys]:
        return f"that the real service honours the key of {keyed[0]}, which this pass assumes"
    return f"one more fault, with --depth {report.depth + 1}" if report.depth else "every single fault, with --depth 1"
