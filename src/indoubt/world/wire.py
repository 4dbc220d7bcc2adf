"""Puts the schedule's faults between each request and its stand-in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from indoubt.history.events import Hangup, HttpReply, Unserved
from indoubt.history.schedule import ERROR_STATUSES, Fault
from indoubt.world.call import Answer, Call, UnservedError
from indoubt.world.http import Connection, Request, Response
from indoubt.world.injector import Injector
from indoubt.world.journal import Journal
from indoubt.world.payload import UnreadablePayloadError


class StandIn(Protocol):
    def open(self, request: Request, site: str | None) -> Call: ...


@dataclass
class Withheld:
    """A request that will get no reply."""

    connection: Connection
    since: float


class Wire:
    def __init__(self, journal: Journal, injector: Injector, crash: Callable[[], None]) -> None:
        self.withheld: dict[int, Withheld] = {}
        self._journal = journal
        self._injector = injector
        self._crash = crash
        self._late: list[Call] = []

    def serve(self, actor: str, stand_in: StandIn, connection: Connection, request: Request, site: str | None) -> None:
        self.land_settled()
        try:
            call = stand_in.open(request, site)
            if fault := self._injector.fault_at(call.event, commits=call.commits):
                self._strike(actor, fault, call, connection)
            else:
                self._deliver(actor, self._perform(call), connection)
        except UnreadablePayloadError as error:
            self.report_unreadable(actor, str(error))
            connection.respond(Response.error(400, str(error)))
        except UnservedError as error:
            self._journal.record(Unserved(str(error)), actor)
            connection.respond(Response.error(400, "indoubt's stand-in cannot serve this request"))

    def report_unreadable(self, actor: str, what: str) -> None:
        self._journal.record(Unserved(f"the agent sent {actor} {what}"), actor)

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
        self.withheld.pop(seq).connection.close(reset=True)
        self._journal.record(Hangup(seq, "time_limit"), "runner")

    def _land(self, is_due: Callable[[Call], bool]) -> None:
        for call in [call for call in self._late if is_due(call)]:
            self._late.remove(call)
            call.perform()

    def _perform(self, call: Call) -> Answer:
        answer = call.perform()
        if call.commits:
            self.land_all()
        return answer

    def _deliver(self, actor: str, answer: Answer, connection: Connection) -> None:
        self._journal.record(answer.event, actor)
        connection.respond(answer.response)

    def _strike(self, actor: str, fault: Fault, call: Call, connection: Connection) -> None:
        if fault.phase == "after" and fault.kind != "late_commit":
            self._perform(call)
        self._injector.fire(call.event)
        match fault.kind:
            case "crash":
                self._crash()
            case "reset":
                connection.close(reset=True)
            case "error":
                status = fault.status or ERROR_STATUSES[fault.phase or "before"][0]
                headers = {"Retry-After": "1"} if status in ERROR_STATUSES["before"] else {}
                response = Response.error(status, "the service could not handle the request", headers)
                self._deliver(actor, Answer(response, HttpReply(call.event.seq, status)), connection)
            case "late_commit":
                self._late.append(call)
                self._withhold(call.event.seq, connection)
            case "timeout":
                self._withhold(call.event.seq, connection)

    def _withhold(self, seq: int, connection: Connection) -> None:
        def hang_up() -> None:
            if self.withheld.pop(seq, None):
                self._journal.record(Hangup(seq, "client"))

        self.withheld[seq] = Withheld(connection, self._journal.now())
        connection.on_hangup = hang_up
