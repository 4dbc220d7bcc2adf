"""Puts the schedule's faults between each call and whatever serves it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from indoubt.history.events import Hangup, HttpReply, ToolCall, ToolReply, Unserved
from indoubt.history.schedule import Fault
from indoubt.world.call import Answer, Call, Caller, Done, UnservedError
from indoubt.world.injector import Injector
from indoubt.world.journal import Journal


@dataclass
class Withheld:
    """A call that will get no reply."""

    caller: Caller
    since: float


class Wire:
    def __init__(self, journal: Journal, injector: Injector, listen: Callable[[], bool], crash: Callable[[], None]):
        """`listen` takes in what the worker has said so far, and tells whether it is still alive."""
        self.withheld: dict[int, Withheld] = {}
        self.under_way: set[int] = set()  # calls that a real server has yet to answer
        self._journal = journal
        self._injector = injector
        self._listen = listen
        self._crash = crash
        self._late: list[Call] = []

    def serve(self, actor: str, caller: Caller, open_call: Callable[[], Call]) -> None:
        # What the worker said before it made the call goes on record before the call does.
        if not self._listen():
            caller.sever(None)
            return
        self.land_settled()
        with self.serving(actor, caller):
            call = open_call()
            fault = self._injector.fault_at(call.event, commits=call.commits)
            if fault is None:
                self._perform(call, lambda answer: self._deliver(actor, answer, caller))
            elif fault.kind == "stream_cut" or (fault.phase == "after" and fault.kind != "late_commit"):
                self._perform(call, lambda answer: self._strike(actor, fault, call, caller, answer))
            else:
                self._strike(actor, fault, call, caller, None)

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

    def has_late_writes(self) -> bool:
        return bool(self._late)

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
            if self._listen() and self._journal.worker == call.event.actor:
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
                self._crash()
            case "reset" | "server_crash":
                caller.sever(fault)
            case "stream_cut" if answer is not None:
                caller.deliver(answer.response.cut_in_half())
            case "error":
                reply = ToolReply if isinstance(call.event, ToolCall) else HttpReply
                self._journal.record(reply(call.event.seq, caller.refuse(fault)), actor)
            case "late_commit" | "timeout":
                self._late += [call] * (fault.kind == "late_commit")
                self._withhold(call.event.seq, caller)

    def _withhold(self, seq: int, caller: Caller) -> None:
        def hang_up() -> None:
            if self.withheld.pop(seq, None):
                self._journal.record(Hangup(seq, "client"))

        self.withheld[seq] = Withheld(caller, self._journal.now())
        caller.withhold(hang_up)
