"""Writes a report, and the schedules and histories that it points to, into the --out folder."""

import hashlib
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

import msgspec

from indoubt.history.annotations import annotate, summarise
from indoubt.history.record import History, write_history
from indoubt.history.report import Code, Finding, Grade, Remark, Report
from indoubt.history.schedule import Origin, write_schedule
from indoubt.reports.json_report import render_json
from indoubt.reports.junit import render_junit
from indoubt.reports.page import render_html
from indoubt.reports.summary import render_markdown


def save_report(
    report: Report,
    folder: Path,
    title: str,
    origin: Origin,
    replay_command: Sequence[str],
    judge: Callable[[History], Grade],
) -> None:
    """Also fills in the report's file names and replay commands."""

    def save_history(stem: str, history: History) -> str:
        write_history(path := folder / f"{stem}.history.jsonl", annotate(history), summarise(history, judge(history)))
        return str(path)

    entries: list[Finding | Remark] = [*report.findings, *(each for each in report.remarks if each.schedule.faults)]
    for entry in entries:
        # Named for its content, so that a later check, or another agent's, never changes what a command replays.
        mark = hashlib.sha256(msgspec.json.encode([entry.schedule, origin])).hexdigest()[:6]
        words = f"{entry.code} {entry.effect or ''}" if isinstance(entry, Finding) else entry.kind
        stem = "-".join([*re.findall(r"[a-z0-9]+", words.lower()[:80]), mark])
        entry.schedule_file = str(folder / f"{stem}.schedule.json")
        write_schedule(Path(entry.schedule_file), entry.schedule, origin)
        entry.replay = shlex.join([*replay_command, entry.schedule_file])
        if isinstance(entry, Finding):
            entry.history_file = save_history(stem, entry.history)
    if report.history is not None:
        report.history_file = save_history("last" if report.history.schedule.faults else "clean", report.history)
    report.html_file = str(folder / "report.html")
    Path(report.html_file).write_text(render_html(report, title), encoding="utf-8")
    (folder / "summary.md").write_text(render_markdown(report), encoding="utf-8")
    (folder / "junit.xml").write_bytes(render_junit(report, title))
    (folder / "report.json").write_bytes(render_json(report))


def is_findings_file(path: Path) -> bool:
    starts = tuple(code.lower().replace("_", "-") for code in get_args(Code))
    return path.name.startswith(starts) and path.name.endswith(".schedule.json")
