"""Python functions as effects. The probe announces each call on a line of its own, and does as it is told."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from indoubt.history.events import ToolCall, ToolReply
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.effect_store import Desk, Write
from indoubt.tester.boundaries.payload import digest, fill
from indoubt.tester.boundaries.workflow.framework_events import WorkflowEvents
from indoubt.tester.contract.model import seconds
from indoubt.tester.engine.calls import Answer, Call, Done
from indoubt.tester.engine.engine import Wire
from indoubt.tester.net.pipes import Lines, Pipe
from indoubt.tester.net.reactor import Reactor


class FunctionCaller:
    def __init__(
        self, reactor: Reactor, line: socket.socket, desk: Desk, wire: Wire, workflow: WorkflowEvents, project: Path
    ) -> None:
        self.pipe = Pipe.over(reactor, line, Lines(self._hear))
        self._project = f"{project}/"
        self._desk = desk
        self._workflow = workflow
        self._wire = wire
        self._raises = "builtins.ConnectionError"
        self._on_return: Callable[[Any], None] | None = None

    def deliver(self, response: Any) -> None:
        self._say(response)

    def refuse(self, fault: Fault) -> int:
        if fault.kind == "invalid_output":
            self._say({"return": "\x00 <invalid output"})
            return 502
        if fault.kind == "denial":
            self._say({"raise": "builtins.PermissionError"})
            return 403
        self.sever(fault)
        return 500  # an exception does not tell whether the work was done

    def sever(self, fault: Fault | None) -> None:
        self._say({"raise": self._raises})

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        # The function's own timeout is in the body that is not running, so it is over at once.
        on_hangup()
        self._say({"raise": "builtins.TimeoutError"})

    def reject(self) -> None:
        self._say({"raise": "builtins.RuntimeError"})

    def _say(self, message: object) -> None:
        self.pipe.send(msgspec.json.encode(message) + b"\n")

    def _hear(self, line: bytes | None) -> None:
        if self._on_return is not None:
            on_return, self._on_return = self._on_return, None
            on_return(None if line is None else msgspec.json.decode(line))
        elif line is not None:
            message = msgspec.json.decode(line)
            if "event" in message:
                self._on_return = self._workflow.hear(message, self._say)
            else:
                self._wire.serve(self._desk.service, self, lambda: self._open(message))

    def _open(self, message: dict[str, Any]) -> Call:
        desk, arguments = self._desk, message["arguments"]
        event = ToolCall(
            desk.service,
            message["function"],
            "read",
            site=message["site"] and message["site"].removeprefix(self._project),
        )
        if listed := desk.listed_by(event.route):
            desk.open_lookup(event, listed, arguments)
            is_real = not desk.effects[listed[0]].stub
            return Call(
                event, lambda done: self._run(event, None, done) if is_real else done(self._list(event, arguments))
            )
        if desk.effect_for(event.route) is None:  # one of the workflow's tools, which runs as it is
            event.role, event.route, event.digest = "relay", event.route.rpartition(".")[2], digest(arguments)
            desk.journal.record(event)
            return Call(event, lambda done: self._run(event, None, done))
        write = desk.open_write(event, arguments, None)
        self._raises = write.effect.raises or self._raises
        if not write.effect.stub:
            return Call(event, lambda done: self._run(event, write, done))
        return Call(event, lambda done: done(self._stub(write)), seconds(write.effect.settle))

    def _list(self, event: ToolCall, arguments: dict[str, Any]) -> Answer:
        # Its other arguments, such as a connection, filter nothing.
        known = {name for record in self._desk.records.by_id.values() for name in record.payload}
        body, shows = self._desk.look_up(event, {name: arguments[name] for name in arguments.keys() & known})
        return Answer({"return": body}, ToolReply(event.seq, 200, shows))

    def _stub(self, write: Write) -> Answer:
        record = self._desk.earlier(write) or self._desk.commit(write)
        value = fill(write.effect.reply, record.shown()) if write.effect.reply is not None else record.id
        shows = [record.id] if record.identity == write.event.identity else []
        return Answer({"return": value}, ToolReply(write.event.seq, 200 if shows else 422, shows))

    def _run(self, event: ToolCall, write: Write | None, done: Done) -> None:
        def on_return(report: dict[str, Any] | None) -> None:
            if report is None:
                self._wire.under_way.discard(event.seq)
                if write is not None:
                    self._wire.report_unserved(
                        event.service, f"the worker died inside {event.route}, which is not stubbed"
                    )
                return
            shows = []
            if report["returned"] and write is not None:
                shows = [(self._desk.earlier(write) or self._desk.commit(write)).id]
            elif report["returned"] and report["is_true"] and event.role == "lookup":
                shows = self._desk.look_up(event, dict(event.identity))[1]
            done(Answer({"own": True}, ToolReply(event.seq, 200 if report["returned"] else 500, shows)))

        self._on_return = on_return
        self._say({"run": True})
