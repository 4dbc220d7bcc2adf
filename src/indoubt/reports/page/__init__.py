"""The offline HTML report. Data travels as JSON, and the page puts it in the document only as text."""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

import msgspec

from indoubt.checker import find_doubt
from indoubt.common.text import printable
from indoubt.history.events import (
    AnyEvent,
    DatabaseCall,
    FaultFired,
    FileLock,
    FileWrite,
    ModelRequest,
    Outbound,
)
from indoubt.history.record import History
from indoubt.history.report import Finding, GradedRun, Remark, Report
from indoubt.history.schedule import Fault, Schedule
from indoubt.reports.advice import EXIT_CODE_NOTE, FLAKY_NOTE, fix_for
from indoubt.reports.story import describe_event, describe_schedule, tell_story
from indoubt.reports.summary import REMARK_HEADINGS, coverage, headline

# Runs are packed in groups, so that opening one unpacks only its own.
_RUNS_PER_PACK = 40


class Expectations(NamedTuple):
    """A table of what should have come out, and what did."""

    heading: str
    introduction: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[bool, tuple[str, ...]]]  # whether it is as expected, and its cells. The first may name a run


def render_html(report: Report, title: str, expectations: Sequence[Expectations] = ()) -> str:
    """With expectations, those say what passes, and a run's own verdict does not."""
    runs = list(report.graded_runs)
    findings = [_finding(finding, runs) for finding in report.findings]
    numbers = {run.schedule.fingerprint(): number for number, run in enumerate(runs) if run.name is None}
    data = {
        "title": title,
        "verdict": report.verdict,
        "headline": headline(report),
        "coverage": coverage(report),
        "verdicts": report.verdicts,
        "findings": findings,
        "remarks": [_remark(remark, runs) for remark in report.remarks],
        "notes": list(map(printable, report.notes)),
        "expectations": [table._asdict() for table in expectations],
        "isWhole": report.depth > 0 and not (report.left_out or report.shard),
        "unlisted": max(0, report.runs - len(report.graded_runs)),
        "runs": [_index_entry(run, numbers) for run in runs],
        "perPack": _RUNS_PER_PACK,
        "packs": [_pack(runs[start : start + _RUNS_PER_PACK]) for start in range(0, len(runs), _RUNS_PER_PACK)],
    }
    page, style, script = (
        files(__name__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    return Template(page).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )


def _finding(finding: Finding, runs: list[GradedRun]) -> dict[str, Any]:
    number = next((number for number, run in enumerate(runs) if run.schedule == finding.schedule), None)
    if number is None:  # it came from shrinking
        number = len(runs)
        runs.append(GradedRun.of(finding.history, "unrecoverable", [finding], []))
        runs[-1].name = "Smallest case"
    story = [[event.actor, _words(event, finding.history), event.seq == finding.seq] for event in tell_story(finding)]
    notes = {EXIT_CODE_NOTE: finding.rests_on_exit_code, FLAKY_NOTE: finding.flaky}
    return {
        "code": finding.code,
        "message": printable(finding.message),
        "seen": finding.runs,
        "story": story,
        "site": finding.site and printable(f"{finding.site}  {finding.line or ''}".rstrip()),
        "fix": fix_for(finding),
        "notes": [note for note, applies in notes.items() if applies],
        "replay": finding.replay,
        "run": number,
    }


def _remark(remark: Remark, runs: list[GradedRun]) -> dict[str, Any]:
    numbers = (number for number, run in enumerate(runs) if run.schedule == remark.schedule and remark.runs)
    return {
        "verdict": "inconclusive" if remark.kind == "inconclusive" else "contained_failure",
        "heading": REMARK_HEADINGS[remark.kind],
        "message": printable(remark.message),
        "seen": remark.runs,
        "run": next(numbers, None),
        "replay": remark.replay,
    }


def _index_entry(run: GradedRun, numbers: dict[tuple[bytes, ...], int]) -> list[object]:
    """Its verdict, the run that it is one fault deeper than, and its row and column in that run's matrix."""
    schedule = run.schedule
    if run.name is not None or not schedule.faults:
        return [run.verdict, None, run.name or "The clean run", ""]
    parent = numbers.get(Schedule(schedule.seed, schedule.faults[:-1]).fingerprint())
    if parent is None:
        return [run.verdict, None, printable(describe_schedule(schedule)), ""]
    return [run.verdict, parent, _point(schedule.faults[-1]), _strike(schedule.faults[-1])]


def _point(fault: Fault) -> str:
    target = fault.effect or fault.route or fault.tool or fault.branch or fault.event.replace(".", " ")
    if fault.path is not None:
        target = f"{target} {fault.path}"
    return printable(" ".join([target, *map(str, (fault.identity or {}).values()), f"#{fault.ordinal}"]))


def _strike(fault: Fault) -> str:
    parts = (fault.status or fault.kind.replace("_", " "), fault.phase, fault.job, fault.span)
    return " ".join(str(part) for part in parts if part)


def _pack(runs: list[GradedRun]) -> str:
    return base64.b64encode(gzip.compress(msgspec.json.encode([_detail(run) for run in runs]), 4, mtime=0)).decode()


def _detail(run: GradedRun) -> dict[str, Any]:
    history = run.history
    in_doubt = find_doubt(history)
    return {
        "title": run.name or printable(describe_schedule(history.schedule)),
        "violations": [[each.code, printable(each.message), each.seq] for each in run.violations],
        "reasons": [printable(reason) for reason in run.reasons],
        "events": [
            [*_lanes(event, history), _words(event, history), event.seq in in_doubt, event] for event in history.events
        ],
    }


def _words(event: AnyEvent, history: History) -> str:
    return printable(describe_event(event, history))


def _lanes(event: AnyEvent, history: History) -> tuple[str, str]:
    """Where its arrow starts and ends."""
    if isinstance(event, Outbound | ModelRequest | DatabaseCall):
        return event.actor, getattr(event, "service", "model")
    if isinstance(event, FileWrite | FileLock):
        return event.actor, "files"
    if event.name.endswith(".reply"):
        return event.actor, history.events[getattr(event, "request", 1) - 1].actor
    lane = history.events[event.target - 1].actor if isinstance(event, FaultFired) else event.actor
    return lane, lane
