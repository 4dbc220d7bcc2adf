"""A report in two sentences, and as Markdown for a pull request."""

import re

from indoubt.common.text import count, one_line, printable
from indoubt.history.report import Report
from indoubt.reports.advice import fix_for
from indoubt.reports.story import describe_event, describe_schedule, tell_story

_SKIPS = {
    "same_state": "they go on from the same files and service state as others, and so cannot differ",
    "rejoined": "their last fault comes after the agent is back on its clean path, and so is unlikely to differ",
}


REMARK_HEADINGS = {
    "inconclusive": "Inconclusive",
    "half_done": "Contained failure, left half done",
    "stuck": "Contained failure, stuck for good after a passing fault",
    "stopped": "Contained failure",
}


def headline(report: Report) -> str:
    if report.headline:
        return report.headline
    if report.findings:
        first, more = report.findings[0], len(report.findings) - 1
        others = f", and {count(more, 'other rule')} broke" if more else ""
        return one_line(f"Not safe to ship: {first.message}{others}.")
    return describe_pass(report) if report.passed else "The evidence cannot decide, so this is not a pass."


def describe_pass(report: Report) -> str:
    if report.left_out:
        unfinished = "" if report.verdict == "recovered" else " The job did not finish in all of them."
        made, left_out = count(report.runs, "run"), count(report.left_out, "schedule")
        return f"A partial check: no rule was broken in {made}, with {left_out} left out.{unfinished}"
    if report.verdict == "recovered":
        return "No rule was broken, and the job finished in every run."
    return "No rule was broken, but the job did not finish in every run."


def skips(report: Report) -> list[str]:
    return [f"Skipped {count(number, 'schedule')}: {_SKIPS[why]}." for why, number in report.skipped.items()]


def coverage_lines(report: Report) -> list[str]:
    lines = [f"Covered: {', '.join(report.covered)}."] if report.covered else []
    gaps = list(report.gaps)
    if report.left_out:
        gaps.append(f"{count(report.left_out, 'less likely schedule')}, left out by --max-runs")
    if report.not_covered:
        gaps.append(f"{count(report.not_covered, 'schedule')} with a fault that found nothing to strike")
    if gaps:
        lines.append(f"Not covered: {'; '.join(gaps)}.")
    if report.derived_runs:
        lines.append(
            f"Derived: in {count(report.derived_runs, 'run')}, a recording stood in for a worker that would have met "
            "the same replies. Every finding was replayed with real workers."
        )
    return [*skips(report), *map(one_line, lines)]


def coverage(report: Report) -> str:
    depth = f", with up to {count(report.depth, 'fault')} in each" if report.depth else ""
    parts = [f"Shard {report.shard}:"] if report.shard else []
    parts += [f"{count(report.runs, 'run')}{depth}, in {report.seconds:.1f} s.", *coverage_lines(report)]
    if report.next_step:
        parts.append(f"Verify next: {report.next_step}.")
    return " ".join(parts)


def render_markdown(report: Report) -> str:
    """Text from the agent appears only in fenced blocks, where it cannot be markup, a link or a mention."""
    counts = [f"| {verdict.replace('_', ' ')} | {number} |" for verdict, number in report.verdicts.items()]
    parts = [f"## indoubt: {report.verdict.replace('_', ' ')}", _fenced(f"{headline(report)}\n{coverage(report)}")]
    parts.append("\n".join(["| Verdict | Runs |", "|---|---:|", *counts]))
    for finding in report.findings:
        story = [one_line(f"  {event.actor} {describe_event(event, finding.history)}") for event in tell_story(finding)]
        lines = [one_line(finding.message), one_line(f"Smallest case: {describe_schedule(finding.schedule)}"), *story]
        lines += [f"Where: {finding.site}"] * bool(finding.site) + [
            f"Fix: {fix_for(finding)}",
            f"Replay: {finding.replay}",
        ]
        parts += [f"### `{finding.code}`", _fenced("\n".join(lines))]
    if doubts := [remark.message for remark in report.remarks if remark.kind == "inconclusive"]:
        parts += ["### Inconclusive", _fenced("\n".join(doubts[:10]))]
    return "\n\n".join(parts) + "\n"


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"
