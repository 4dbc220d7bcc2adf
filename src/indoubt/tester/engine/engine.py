"""Puts the schedule's faults between each call and whatever serves it. Inputs go in, and commands come out.

Invariants:
- It does no I/O, and knows no boundary. What a fault means comes from the catalog alone.
- A reply is recorded only if it is sent, and nothing is sent to a worker that is not running.
- A write that is late lands after the next write, and before that write's reply.
- Only the current worker's calls are served. Those of another copy wait for its turn.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from indoubt.history.events import Hangup, Outbound, Reply, Unserved
from indoubt.history.schedule import Fault, Schedule
from indoubt.tester.engine import commands, inputs
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.engine.commands import Command
from indoubt.tester.engine.injector import Injector
from indoubt.tester.engine.journal import Journal
from indoubt.tester.engine.workers import RestartRules, Worker, Workers
from indoubt.tester.faults import CATALOG, OTHER_ANSWERS, route_of

# A worker that waits for its lost checkpoint makes no further effect, so it is killed after this long instead.
HELD_CHECKPOINT_SECONDS = 2.0
GRACE_SECONDS = 10.0  # from SIGTERM to SIGKILL, as in `docker stop`

_HOLDS_PER_ROUTE = 3


@dataclass
class _Outage:
    fault: Fault
    calls_left: float


class Engine:
    """The state of one run's calls and workers."""

    def __init__(
        self, schedule: Schedule, rules: RestartRules, journal: Journal, *, finds_concurrency: bool = False
    ) -> None:
        """The journal may hold the start of an earlier run, up to a moment between two workers.

        A call that is answered at once overlaps with no other. To find concurrency, some wait until the worker rests.
        """
        self.injector = Injector(schedule, journal)
        self.injector.catch_up(journal.events)
        self.workers = Workers(rules, self.injector, journal)
        self.performing: set[Call] = set()
        self.withheld: dict[Call, float] = {}  # calls that will get no reply, and since when
        self._journal, self._rules = journal, rules
        self._late: list[Call] = []
        self._landing: set[Call] = set()
        self._behind_landing: list[Call] = []
        self._outages: dict[str, _Outage] = {}
        self._key_holders: dict[Call, Fault] = {}
        self.concurrent_routes: set[str] = set()
        self._holds: Counter[str] | None = Counter() if finds_concurrency else None

    def handle(self, given: inputs.Input) -> list[Command]:
        ordered = list(self._handle(given))
        worker = self.workers.by_name.get(self.workers.current)
        while worker is not None and worker.held and worker.state != "paused":
            ordered += self._handle(worker.held.pop(0))
            worker = self.workers.by_name[self.workers.current]
        return ordered

    def has_faults_in_progress(self) -> bool:
        return bool(self._late or self._outages or self.workers.copies or self.workers.spare_restarts)

    @property
    def awaits_rest(self) -> bool:
        """Whether it is to be told AtRest."""
        worker = self.workers.by_name[self.workers.current]
        return worker.state == "paused" or (worker.state == "running" and bool(worker.after_rest or worker.last_call))

    @property
    def has_timers(self) -> bool:
        """Whether TimePassed could change anything."""
        return bool(self._late) or any(worker.dies_at < math.inf for worker in self.workers.by_name.values())

    def next_settling(self) -> float | None:
        return min((call.event.time + call.settle for call in self._late if call.settle is not None), default=None)

    def _handle(self, given: inputs.Input) -> Iterator[Command]:
        workers = self.workers
        match given:
            case inputs.TimePassed():
                yield from self._pass_time()
            case inputs.CallPerformed(call, answer):
                yield from self._performed(call, answer)
            case inputs.CallArrived(name) | inputs.WorkerSaid(name) | inputs.WorkerEnded(name) if (
                workers.by_name[name].state == "paused"
            ):
                workers.by_name[name].held.append(given)
            case inputs.CallArrived(name, call):
                yield from self._arrive(workers.by_name[name], call)
            case inputs.WorkerSaid(name, said):
                workers.record_said(workers.by_name[name], said)
            case inputs.AtRest():
                yield from self._go_on_from_rest(workers.by_name[workers.current])
            case inputs.WorkerWaits():
                yield from workers.give_turn_back()
            case inputs.WorkerGone(name):
                self._forget_withheld(name)
                yield from self._land_overtaken(workers.by_name[name])
            case inputs.WorkerEnded(name):
                yield from workers.end(workers.by_name[name], given)
            case inputs.ReadyToStart():
                yield from workers.start_next()
            case inputs.WorkerStarted():
                yield from workers.add(given)
            case inputs.StopRequested(name, end):
                workers.by_name[name].stop = end
                yield from self._kill(workers.by_name[name])
            case inputs.StateDamaged():
                workers.note_damage()
            case inputs.FaultRendered(call, reply):
                self._journal.record(reply, call.service)
            case inputs.CallerLeft(call) if call in self.withheld:
                del self.withheld[call]
                self._journal.record(Hangup(call.event.seq, "client"), call.worker)
            case inputs.WaitedTooLong(call):
                del self.withheld[call]
                self._journal.record(Hangup(call.event.seq, "time_limit"), "runner")
                yield commands.Render(call, "disconnect")
            case inputs.CannotServe(actor, problem):
                self.performing.clear()
                self._landing.clear()
                self._journal.record(Unserved(problem), actor)
                yield from self._release()
            case inputs.Finishing():
                yield from self._land(list(self._late))

    def _arrive(self, worker: Worker, call: Call) -> Iterator[Command]:
        if worker.state != "running":
            yield commands.Render(call, "disconnect")
            return
        if call.worker:  # it is on record, and was held
            yield from self._perform(call)
            return
        call.worker = worker.name
        self._journal.record(call.event, worker.name)
        fault = self.injector.fault_at(call.event, call.type)
        if fault is not None and CATALOG[fault.kind].starts_copy and not self.workers.can_be_copied(worker):
            fault = None
        if fault is not None and CATALOG[fault.kind].also == "revokes_job":
            self.injector.fire(call.event)
            yield commands.RevokeJob(fault.job)
            fault = None
        if fault is None and call.service in self._outages:
            yield from self._fail_in_outage(worker, call)
        elif fault is None and (holder := self._holder_of_key(call)):
            self.workers.spare_restarts += holder.worker != worker.name
            yield commands.Render(call, "in_flight", self._key_holders.pop(holder))
            yield from self._land([holder])
        elif self._looks_for_concurrency(worker, call):
            worker.after_rest.append(inputs.CallArrived(worker.name, call))
        elif fault is None or call.type.is_past or CATALOG[fault.kind].is_applied_first(fault):
            call.fault = fault
            yield from self._perform(call)
        else:
            yield from self._strike(worker, call, fault)

    def _holder_of_key(self, call: Call) -> Call | None:
        key = getattr(call.event, "key", None)
        for holder in self._key_holders if key else ():
            if holder in self._late and (holder.service, getattr(holder.event, "key", None)) == (call.service, key):
                return holder
        return None

    def _looks_for_concurrency(self, worker: Worker, call: Call) -> bool:
        if self._holds is None or not call.type.is_request:
            return False
        held = [route_of(each.call.event) for each in worker.after_rest]
        if held:
            self.concurrent_routes.update(held, [route_of(call.event)])
        self._holds[route_of(call.event)] += 1
        return self._holds[route_of(call.event)] <= _HOLDS_PER_ROUTE

    def _go_on_from_rest(self, worker: Worker) -> Iterator[Command]:
        worker.held += worker.after_rest
        worker.after_rest.clear()
        if worker.state == "paused":
            yield from self.workers.hand_over()
        elif worker.last_call is not None and worker.last_call.fault is not None:
            self.injector.fire(worker.last_call.event)
            yield from self._kill(worker, worker.last_call.fault)

    def _land_overtaken(self, worker: Worker) -> Iterator[Command]:
        """A request that was sent is handled, whatever has become of its sender."""
        sent = [each.call for each in worker.after_rest if isinstance(each, inputs.CallArrived)]
        worker.after_rest.clear()
        writes = [call for call in sent if call.commits and call.type.can_land_late]
        self._late += writes
        yield from self._land(writes)

    def _perform(self, call: Call) -> Iterator[Command]:
        self.performing.add(call)
        yield commands.Perform(call)

    def _performed(self, call: Call, answer: Answer | None) -> Iterator[Command]:
        self.performing.discard(call)
        if call in self._landing:
            self._landing.remove(call)
        elif answer is not None:
            call.answer = answer
            self._behind_landing.append(call)
            if call.commits:
                yield from self._land(list(self._late))
        yield from self._release()

    def _land(self, calls: list[Call]) -> Iterator[Command]:
        for call in calls:
            self._late.remove(call)
            self._landing.add(call)
            yield commands.Perform(call)

    def _release(self) -> Iterator[Command]:
        while self._behind_landing and not self._landing:
            yield from self._reply(self._behind_landing.pop(0))

    def _reply(self, call: Call) -> Iterator[Command]:
        worker, (fault, call.fault) = self.workers.by_name[call.worker], (call.fault, None)
        if worker.dies_at_next_effect and isinstance(call.event, Outbound) and call.event.role == "write":
            yield from self._kill(worker)
        if worker.state == "paused":
            call.fault = fault
            worker.held.append(inputs.CallPerformed(call, call.answer))
        elif worker.state != "running" or call.answer is None:
            return
        elif fault is not None and not _would_hide_a_failure(call, fault):
            yield from self._strike(worker, call, fault)
        else:
            if call.answer.event is not None:
                self._journal.record(call.answer.event, call.service)
            yield commands.Deliver(call)

    def _strike(self, worker: Worker, call: Call, fault: Fault) -> Iterator[Command]:
        entry = CATALOG[fault.kind]
        if entry.worker == "dies" and (call.type.is_local or (call.type.is_request and self._rules.kills_at_rest)):
            # Its other threads first go as far as they can, so that what the kill leaves is the same every time.
            call.fault, worker.last_call = fault, worker.last_call or call
            return
        self.injector.fire(call.event)
        if entry.applied == "late":
            self._late.append(call)
        if entry.also == "holds_key":
            self._key_holders[call] = fault
        if entry.worker != "lives":
            yield from self._strike_worker(worker, call, fault)
        elif entry.also in ("outage", "attempts_outage"):
            calls = call.max_attempts if entry.also == "attempts_outage" else fault.span
            self._outages[call.service] = _Outage(fault, calls or math.inf)
            yield from self._fail_in_outage(worker, call)
        elif entry.sees in OTHER_ANSWERS:
            call.wants = entry.sees
            yield from self._perform(call)
        else:
            if entry.sees == "silence" and call.type.is_request:
                self.withheld[call] = self._journal.now()
            yield commands.Render(call, entry.sees, fault)

    def _strike_worker(self, worker: Worker, call: Call, fault: Fault) -> Iterator[Command]:
        fate = CATALOG[fault.kind].worker
        unfinished = inputs.CallPerformed(call, call.answer) if call.answer else inputs.CallArrived(worker.name, call)
        if fate == "dies":
            yield from self._kill(worker, fault)
        elif fate == "dies_at_next_effect":
            worker.dies_at_next_effect = True
            yield from self._kill_later(worker, HELD_CHECKPOINT_SECONDS)
        elif fate == "gets_sigterm":
            worker.has_had_sigterm = True
            worker.after_rest.append(unfinished)
            yield commands.SendSigterm(worker.name)
            yield from self._kill_later(worker, GRACE_SECONDS)
        elif fate == "is_overtaken":
            worker.after_rest.append(unfinished)
        else:
            worker.held.insert(0, unfinished)
            self.workers.pause(worker, stalls=fate == "stalls")

    def _kill_later(self, worker: Worker, seconds: float) -> Iterator[Command]:
        worker.dies_at = min(worker.dies_at, self._journal.now() + seconds)
        yield commands.SetTimer(worker.name, seconds)

    def _fail_in_outage(self, worker: Worker, call: Call) -> Iterator[Command]:
        outage = self._outages[call.service]
        outage.calls_left -= 1
        if outage.calls_left == 0:
            del self._outages[call.service]
        if outage.calls_left == 0 and CATALOG[outage.fault.kind].also == "attempts_outage":
            yield from self._kill(worker)  # on the last attempt, to see whether a restart resets them
        else:
            yield commands.Render(call, "error", outage.fault)

    def _pass_time(self) -> Iterator[Command]:
        now = self._journal.now()
        yield from self._land([call for call in self._late if now >= call.event.time + _or_never(call.settle)])
        for worker in self.workers.by_name.values():
            if now >= worker.dies_at:
                yield from self._kill(worker)

    def _kill(self, worker: Worker, fault: Fault | None = None) -> Iterator[Command]:
        if worker.state == "running":
            self._forget_withheld(worker.name)
            loses_unsynced = fault is not None and CATALOG[fault.kind].also == "loses_unsynced"
            yield from self.workers.kill(worker, loses_unsynced=loses_unsynced)

    def _forget_withheld(self, worker: str) -> None:
        self.withheld = {call: since for call, since in self.withheld.items() if call.worker != worker}


def _or_never(seconds: float | None) -> float:
    return math.inf if seconds is None else seconds


def _would_hide_a_failure(call: Call, fault: Fault) -> bool:
    """Garbage in the shape of a success would say that a write was applied, when it was not."""
    reply = call.answer and call.answer.event
    has_failed = call.commits and isinstance(reply, Reply) and reply.outcome != "applied"
    return has_failed and CATALOG[fault.kind].sees == "garbage"
