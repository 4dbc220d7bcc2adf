"""The report for people. Whatever came from the agent is printed as text, never as markup or escapes."""

import io
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from rich.console import Console
from rich.text import Text
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from indoubt.common.text import count, one_line, printable
from indoubt.history.events import AnyEvent, FaultFired
from indoubt.history.record import History
from indoubt.history.report import Finding, Remark, Report, Violation
from indoubt.reports.advice import EXIT_CODE_NOTE, FLAKY_NOTE, fix_for
from indoubt.reports.story import describe_event, describe_schedule, tell_story
from indoubt.reports.summary import REMARK_HEADINGS, coverage_lines, describe_pass

MAX_REMARKS = 8
PIPE_PROGRESS_SECONDS = 3.0
USUAL_OUTPUT_LINES, MAX_OUTPUT_LINES = 12, 60

_STYLES = {"recovered": "green", "contained_failure": "yellow", "unrecoverable": "red", "inconclusive": "magenta"}


class Terminal:
    def __init__(self, *, stderr: bool = False, file: IO[str] | None = None) -> None:
        self._console = Console(file=file, stderr=stderr, soft_wrap=True, highlight=False)

    def line(self, *parts: str | tuple[str, str]) -> None:
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        self._console.print(Text.assemble(*((printable(text), style) for text, style in styled)))

    def show_report(self, report: Report, *, timeline: bool = False, matrix: bool = False) -> None:
        if timeline and report.history is not None:
            self.line(("Timeline: ", "bold"), describe_schedule(report.history.schedule))
            self._events(report.history.events, report.history, {finding.seq for finding in report.findings})
            self.line()
        for finding in report.findings:
            self._finding(finding, with_story=not timeline)
        remarks = sorted(report.remarks, key=lambda remark: list(REMARK_HEADINGS).index(remark.kind))
        for remark in remarks[:MAX_REMARKS]:
            self._remark(remark)
        if len(remarks) > MAX_REMARKS:
            self.line(f"{len(remarks) - MAX_REMARKS} more such remarks are in report.json.\n")
        self.show_agent_output(report.agent_output)
        for note in report.notes:
            self.paragraph("Note: ", note, indent="")
        if matrix:
            self._fault_matrix(report)
        self._summary(report)

    def show_agent_output(self, output: str) -> None:
        if lines := output.strip().splitlines()[-_lines_worth_showing(output) :]:
            self.line(("The agent's last output:", "bold"))
            self.line("".join(f"  | {line[:300]}\n" for line in lines))

    @contextmanager
    def status(self, *, is_wanted: bool) -> Iterator[Callable[[str], None]]:
        """One line that is replaced as the work goes on. A pipe gets none."""
        if not (is_wanted and self._console.is_terminal):
            yield lambda _: None
            return
        with self._console.status("") as status:
            yield status.update

    @contextmanager
    def progress(self) -> Iterator[Callable[[int, int, int], None]]:
        if not self._console.is_terminal:
            yield self._progress_in_lines()
            return
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=self._console, transient=True, refresh_per_second=8) as bar:
            task = bar.add_task("Clean runs", total=None)

            def update(depth: int, finished: int, total: int) -> None:
                change = bar.update if finished else bar.reset
                change(task, description=f"Depth {depth}", completed=finished, total=total)

            yield update

    def announce(self, violation: Violation) -> None:
        """As soon as it is found. The report that follows has the whole of it."""
        self.line(("Found ", "bold"), (violation.code, "bold red"), f": {one_line(violation.message)}")

    def _progress_in_lines(self) -> Callable[[int, int, int], None]:
        due = time.monotonic() + PIPE_PROGRESS_SECONDS

        def update(depth: int, finished: int, total: int) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + PIPE_PROGRESS_SECONDS
                self.line(f"Depth {depth}: {finished:,} of {count(total, 'run')}")

        return update

    def _finding(self, finding: Finding, *, with_story: bool) -> None:
        self.line((finding.code, "bold red"), "  ", (one_line(finding.message), "bold"))
        if with_story:
            seen = count(finding.runs, "run")
            self.line(f"  Seen in {seen}. Smallest case: {one_line(describe_schedule(finding.schedule))}.\n")
            self._events(tell_story(finding), finding.history, {finding.seq})
            self.line()
        if finding.site:
            self.line(("  Where:  ", "bold"), one_line(finding.site))
        if finding.line:
            self.line(" " * 12, one_line(finding.line)[:300])
        self.paragraph("Fix:    ", fix_for(finding))
        if finding.rests_on_exit_code:
            self.paragraph("Note:   ", EXIT_CODE_NOTE)
        if finding.flaky:
            self.paragraph("Note:   ", FLAKY_NOTE)
        self._replay(finding)

    def _remark(self, remark: Remark) -> None:
        style = "bold magenta" if remark.kind == "inconclusive" else "bold yellow"
        self.line((REMARK_HEADINGS[remark.kind] + (f" ({count(remark.runs, 'run')})" if remark.runs else ""), style))
        starts_with_key = "." in remark.message.partition(" ")[0]
        self.paragraph("", remark.message if starts_with_key else remark.message[:1].upper() + remark.message[1:])
        if remark.schedule.faults:
            self.line(f"  First seen with: {one_line(describe_schedule(remark.schedule))}")
        self._replay(remark)

    def _replay(self, entry: Finding | Remark) -> None:
        if entry.replay:
            self.line(("  Replay: ", "bold"), (entry.replay, "cyan"))
        self.line()

    def _events(self, events: Iterable[AnyEvent], history: History, broken: set[int]) -> None:
        events = list(events)
        width = max((len(event.actor) for event in events), default=0)
        for event in events:
            style = "bold red" if event.seq in broken else "yellow" if isinstance(event, FaultFired) else ""
            words = one_line(f"{event.actor:<{width}}  {describe_event(event, history)}")
            mark = "  <- breaks the rule" if event.seq in broken else ""
            self.line((f"  {event.time:8.2f}s  ", "dim"), (words + mark, style))

    def paragraph(self, label: str, text: str, indent: str = "  ") -> None:
        """Prose is wrapped. An indented line is something to copy, and stays whole."""
        width = max(40, min(self._console.width, 110) - len(indent + label))
        lines = [
            part
            for line in text.split("\n")
            for part in (
                [line]
                if line[:1] == " "
                else textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
            )
        ]
        self.line((indent + label, "bold"), f"\n{indent}{' ' * len(label)}".join(lines))

    def _fault_matrix(self, report: Report) -> None:
        if len(report.fault_matrix) < 2:
            return
        heading = "Runs by their last fault"
        width = max(map(len, [heading, *report.fault_matrix]))
        self.line((f"{heading:<{width}}  recovered  contained failure  unrecoverable  inconclusive", "bold"))
        for name, row in report.fault_matrix.items():
            cells = [
                (f"{row.get(verdict) or '.':>{size}}", _STYLES[verdict] if row.get(verdict) else "dim")
                for verdict, size in zip(report.verdicts, (11, 19, 15, 14), strict=True)
            ]
            self.line(f"{name:<{width}}", *cells)
        self.line()

    def _summary(self, report: Report) -> None:
        counts = ", ".join(f"{number:,} {name.replace('_', ' ')}" for name, number in report.verdicts.items() if number)
        depth = f" to depth {report.depth}" if report.depth else ""
        took = f" in {report.seconds:.1f} s" if report.seconds else ""
        shard = f" of shard {report.shard}" if report.shard else ""
        self.line(f"{count(report.runs, 'run')}{shard}{depth}{took}: {counts}.")
        for line in coverage_lines(report):
            self.paragraph("", line, indent="")
        if report.guard == "unguarded":
            self.line("Unguarded: nothing held the agent's connections, or reported them.")
        if report.html_file:
            self.line("Report: ", (report.html_file, "cyan"))
        if report.next_step:
            self.line(f"Verify next: {report.next_step}.")
        if report.passed:
            meaning = describe_pass(report)
        else:
            meaning = (
                f"{count(len(report.findings), 'finding')}."
                if report.verdict == "unrecoverable"
                else "This is not a pass."
            )
        self.line((f"Verdict: {report.verdict.replace('_', ' ')}.", f"bold {_STYLES[report.verdict]}"), f" {meaning}")


def _lines_worth_showing(output: str) -> int:
    """The last traceback, whole unless it is very long."""
    _, heading, rest = output.strip().rpartition("Traceback (most recent call last):")
    return min(max(len(rest.splitlines()) if heading else 0, USUAL_OUTPUT_LINES), MAX_OUTPUT_LINES)


def render_plain(report: Report) -> str:
    Terminal(file=(text := io.StringIO())).show_report(report)
    return text.getvalue()
