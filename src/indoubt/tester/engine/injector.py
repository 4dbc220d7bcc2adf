"""Decides, for each event, whether the schedule has a fault for it."""

from collections.abc import Iterable

from indoubt.history.events import AnyEvent, FaultFired
from indoubt.history.schedule import Fault, Schedule
from indoubt.tester.engine.journal import Journal
from indoubt.tester.faults import CallType, fits


class Injector:
    """Counts events against a schedule, and records each fault that fires."""

    def __init__(self, schedule: Schedule, journal: Journal) -> None:
        self._faults = schedule.faults
        self._counts = [0] * len(schedule.faults)
        self._journal = journal
        self._due: dict[int, int] = {}  # by the event's seq, the fault's position
        self.has_fired = False

    def fault_at(self, event: AnyEvent, call_type: CallType | None = None) -> Fault | None:
        """Call once for each event."""
        for index in self._count(event):
            if fits(self._faults[index], event, call_type):
                self._due[event.seq] = index
                return self._faults[index]
        return None

    def fire(self, event: AnyEvent) -> None:
        index = self._due.pop(event.seq)
        fault = self._faults[index]
        self.has_fired = True
        self._journal.record(FaultFired(index, event.seq, fault.kind, fault.phase), "injector")

    def catch_up(self, events: Iterable[AnyEvent]) -> bool:
        """Count the events of an earlier run. False if this schedule might have taken it another way."""
        for event in events:
            if not isinstance(event, FaultFired):
                if reached := self._count(event):
                    self._due[event.seq] = reached[0]
            elif self._due.pop(event.target, None) == event.fault_id:
                self.has_fired = True
            else:
                return False
        return not self._due

    def _count(self, event: AnyEvent) -> list[int]:
        reached = []
        for index, fault in enumerate(self._faults):
            if fault.counts(event):
                self._counts[index] += 1
                if self._counts[index] == fault.ordinal:
                    reached.append(index)
        return reached
