"""`-v`: each run's events and the agent's output, as they happen."""

from collections.abc import Sequence

from indoubt.common.text import one_line
from indoubt.history.events import AnyEvent, FaultFired
from indoubt.history.record import History, Terms
from indoubt.history.schedule import Schedule
from indoubt.reports.story import describe_event, describe_schedule
from indoubt.reports.terminal import Terminal

MAX_LINE_CHARACTERS = 2000


class LiveTimeline:
    """It writes to stderr, so that --json keeps stdout to itself."""

    def __init__(self) -> None:
        self._terminal = Terminal(stderr=True)
        self._history = History(contract=Terms(), schedule=Schedule())
        self._runs = 0

    def begin_run(self, schedule: Schedule, events: Sequence[AnyEvent]) -> None:
        self._runs += 1
        self._history = History(contract=Terms(), schedule=schedule)
        self._terminal.line((f"\nRun {self._runs}: {one_line(describe_schedule(schedule))}", "bold"))
        for event in events:
            self.show_event(event)

    def show_event(self, event: AnyEvent) -> None:
        self._history.events.append(event)
        words = one_line(f"{event.actor:<11} {describe_event(event, self._history)}")
        self._terminal.line(
            (f"  {event.time:8.2f}s  ", "dim"), (words, "yellow" if isinstance(event, FaultFired) else "")
        )

    def show_output(self, process: str, lines: bytes) -> None:
        text = lines.decode(errors="replace").splitlines()
        self._terminal.line("\n".join(f"{'':13}{process:<11} | {line[:MAX_LINE_CHARACTERS]}" for line in text))
