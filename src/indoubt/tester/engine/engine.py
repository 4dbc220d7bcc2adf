"""Puts the schedule's faults between each call and whatever serves it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from indoubt.history.events import Event, Hangup, HttpReply, ToolCall, ToolReply, Unserved
from indoubt.history.schedule import Fault
from indoubt.tester.engine.calls import Answer, Call, Caller, Done, UnservedError
from indoubt.tester.engine.injector import Injector
from indoubt.tester.engine.journal import Journal


@dataclass
class Withheld:
    """A call that will get no reply."""

    caller: Caller
    since: float


class Supervisor(Protocol):
    """What the wire needs done to the worker."""

    def listen(self) -> bool:
        """Take in what it has said so far, and tell whether it is still alive."""

    def kill(self) -> None: ...

    def kill_in(self, seconds: float) -> None: ...

    def pause(self, on_wake: Callable[[], None]) -> None: ...

    def revoke(self, job: str | None) -> None: ...


@dataclass
class _Outage:
    calls_left: float
    then_crash: bool = False


class Wire:
    def __init__(self, journal: Journal, injector: Injector, supervisor: Supervisor) -> None:
        self.withheld: dict[int, Withheld] = {}
        self.under_way: set[int] = set()  # calls that a real server has yet to answer
        self.dies_at_next_commit = False
        self._journal = journal
        self._injector = injector
        self._supervisor = supervisor
        self._late: list[Call] = []
        self._outages: dict[str, _Outage] = {}

    def serve(self, actor: str, caller: Caller, open_call: Callable[[], Call]) -> None:
        # What the worker said before it made the call goes on record before the call does.
        if not self._supervisor.listen():
            caller.sever(None)
            return
        self.land_settled()
        with self.serving(actor, caller):
            call = open_call()
            fault = self.fault_at(call.event, commits=call.commits)
            if fault is None and actor in self._outages:
                self._fail_in_outage(actor, call, caller)
            elif fault is None:
                self._perform(call, lambda answer: self._deliver(actor, answer, caller))
            elif fault.kind in ("stream_cut", "invalid_output") or (
                fault.phase == "after" and fault.kind != "late_commit"
            ):
                self._perform(call, lambda answer: self._strike(actor, fault, call, caller, answer))
            else:
                self._strike(actor, fault, call, caller, None)

    def fault_at(self, event: Event, *, commits: bool = True) -> Fault | None:
        """A revocation is made here and now, and the event then goes on as if nothing had happened."""
        fault = self._injector.fault_at(event, commits=commits)
        if fault is None or fault.kind != "revoke":
            return fault
        self._injector.fire(event)
        self._supervisor.revoke(fault.job)
        return None

    @contextmanager
    def serving(self, actor: str, caller: Caller | None = None) -> Iterator[None]:
        try:
            yield
        except UnservedError as error:
            self.report_unserved(actor, str(error))
            if caller is not None:
                caller.reject()

    def report_unserved(self, actor: str, problem: str) -> None:
        self.under_way.clear()
        self._journal.record(Unserved(problem), actor)

    def has_faults_in_progress(self) -> bool:
        return bool(self._late or self._outages)

    def next_settling(self) -> float | None:
        return min((call.event.time + call.settle for call in self._late if call.settle is not None), default=None)

    def land_settled(self) -> None:
        now = self._journal.now()
        self._land(lambda call: call.settle is not None and now >= call.event.time + call.settle)

    def land_all(self) -> None:
        self._land(lambda _: True)

    def cut_off(self, seq: int) -> None:
        """Give up on a client that would otherwise keep us waiting in real time."""
        self.withheld.pop(seq).caller.sever(None)
        self._journal.record(Hangup(seq, "time_limit"), "runner")

    def _land(self, is_due: Callable[[Call], bool]) -> None:
        for call in [call for call in self._late if is_due(call)]:
            self._late.remove(call)
            with self.serving("runner"):
                call.perform(lambda _: None)

    def _perform(self, call: Call, then: Done) -> None:
        def done(answer: Answer) -> None:
            self.under_way.discard(call.event.seq)
            if call.commits:
                self.land_all()
            if self.dies_at_next_commit and getattr(call.event, "role", None) == "write":
                self._supervisor.kill()
            if self._supervisor.listen() and self._journal.worker == call.event.actor:
                then(answer)

        self.under_way.add(call.event.seq)
        call.perform(done)

    def _deliver(self, actor: str, answer: Answer, caller: Caller) -> None:
        self._journal.record(answer.event, actor)
        caller.deliver(answer.response)

    def _strike(self, actor: str, fault: Fault, call: Call, caller: Caller, answer: Answer | None) -> None:
        self._injector.fire(call.event)
        match fault.kind:
            case "crash":
                self._supervisor.kill()
            case "pause":
                deliver = partial(self._deliver, actor, caller=caller)
                self._supervisor.pause(partial(deliver, answer) if answer else partial(self._perform, call, deliver))
            case "reset" | "server_crash":
                caller.sever(fault)
            case "stream_cut" if answer is not None:
                caller.deliver(answer.response.cut_in_half())
            case "stale_read":
                self._perform(
                    call if call.stale is None else Call.at_once(call.event, call.stale),
                    partial(self._deliver, actor, caller=caller),
                )
            case "outage" | "exhaustion":
                is_exhaustion = fault.kind == "exhaustion"
                self._outages[actor] = _Outage(
                    (call.max_attempts if is_exhaustion else fault.span) or math.inf, is_exhaustion
                )
                self._fail_in_outage(actor, call, caller)
            case "error" | "denial" | "invalid_output" | "refusal" | "in_flight":
                self._late += [call] * (fault.kind == "in_flight")
                self._refuse(actor, fault, call, caller, answer)
            case "late_commit" | "timeout":
                self._late += [call] * (fault.kind == "late_commit")
                self._withhold(call.event.seq, caller)

    def _refuse(self, actor: str, fault: Fault, call: Call, caller: Caller, answer: Answer | None) -> None:
        status = caller.refuse(fault)
        # A 2xx whose body cannot be read is still the service's word that the write was applied.
        shows = getattr(answer.event, "shows", []) if answer and status < 300 else []
        reply = ToolReply if isinstance(call.event, ToolCall) else HttpReply
        self._journal.record(reply(call.event.seq, status, shows, status < 300 and not shows), actor)

    def _fail_in_outage(self, actor: str, call: Call, caller: Caller) -> None:
        outage = self._outages[actor]
        outage.calls_left -= 1
        if outage.calls_left == 0:
            del self._outages[actor]
        if outage.calls_left == 0 and outage.then_crash:  # on the last attempt, to see whether a restart resets them
            self._supervisor.kill()
        else:
            self._refuse(actor, Fault(event="http.request", ordinal=1, kind="error"), call, caller, None)

    def _withhold(self, seq: int, caller: Caller) -> None:
        def hang_up() -> None:
            if self.withheld.pop(seq, None):
                self._journal.record(Hangup(seq, "client"))

        self.withheld[seq] = Withheld(caller, self._journal.now())
        caller.withhold(hang_up)
