"""Decides, for each event, whether the schedule has a fault for it."""

from collections.abc import Iterable

from indoubt.history.events import Event, FaultFired
from indoubt.history.schedule import Fault, Schedule
from indoubt.tester.engine.journal import Journal


class Injector:
    def __init__(self, schedule: Schedule, journal: Journal) -> None:
        self._faults = schedule.faults
        self._counts = [0] * len(schedule.faults)
        self._journal = journal
        self._due: dict[int, int] = {}
        self.has_fired = False

    def fault_at(self, event: Event, *, commits: bool = True) -> Fault | None:
        """Call once per event. Only one that commits can take a fault that comes after the commit."""
        for index, fault in enumerate(self._faults):
            if fault.counts(event):
                self._counts[index] += 1
                fits = commits or (fault.phase != "after" and fault.kind not in ("late_commit", "in_flight"))
                if self._counts[index] == fault.ordinal and fits:
                    self._due.setdefault(event.seq, index)
        return self._faults[self._due[event.seq]] if event.seq in self._due else None

    def catch_up(self, events: Iterable[Event]) -> bool:
        """Count the events of an earlier run. False if this schedule would have taken it another way."""
        for event in events:
            if not isinstance(event, FaultFired):
                self.fault_at(event)
            elif self._due.pop(event.target, None) == event.fault_id:
                self.has_fired = True
            else:
                return False
        return not self._due

    def fire(self, event: Event) -> None:
        index = self._due.pop(event.seq)
        fault = self._faults[index]
        self.has_fired = True
        self._journal.record(FaultFired(index, event.seq, fault.kind, fault.phase), "injector")
