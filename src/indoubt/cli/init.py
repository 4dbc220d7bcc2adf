"""`indoubt init`."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import msgspec

from indoubt.cli import INCONCLUSIVE
from indoubt.common.inputs import InputError
from indoubt.common.text import count
from indoubt.history.events import Blocked, RunEnd, Unserved, WorkerExit
from indoubt.reports.live import LiveTimeline
from indoubt.reports.terminal import Terminal
from indoubt.tester.drafting.contract_text import draft_contract, first_writes
from indoubt.tester.drafting.discovery import Discovery, discover
from indoubt.tester.drafting.model_author import Recording
from indoubt.tester.errors import CannotStartError
from indoubt.tester.explorer.saved_state import describe_outside_reads, is_no_op
from indoubt.tester.options import Options
from indoubt.tester.sandbox.attempts import Listening, PrivateWrite


def init(args: Namespace) -> int:
    path, terminal = Path(args.output), Terminal()
    if not args.command:
        raise InputError("name the agent after --, as in: indoubt init -- python agent.py")
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is never overwritten; choose another name with --output")
    agent = {"command": args.command, "restarts": 0, "trigger": _trigger(args)}
    options = Options(unguarded=args.unguarded, watcher=LiveTimeline() if args.verbose else None)
    try:
        found = discover(agent, path.resolve().parent, args.service, options, _recording(args))
    except CannotStartError as error:
        raise InputError(f"the agent could not be run: {error}") from None
    _show_problems(found, terminal)
    ports = [each.port for each in found.outcome.observations.attempts if isinstance(each, Listening)]
    if ports and not args.trigger and not any(isinstance(event, WorkerExit) for event in found.outcome.events):
        request = f"'POST http://127.0.0.1:{ports[-1]}/PATH'"
        terminal.line(f"The agent is a server. Say how it gets its job: --trigger {request} --trigger-json '{{}}'")
        return INCONCLUSIVE
    if not found.contract.owners:
        terminal.line("The agent reached no service, so nothing was written. Name its URL's variable with --service,")
        terminal.line('or declare its effect as a function: [effects.email] with function = "mail.send"')
        return INCONCLUSIVE
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(draft_contract(found))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    effects, steps = count(len(first_writes(found)), "likely effect"), count(len(found.steps), "model step")
    terminal.line(f"Wrote {path}, with {effects} and {steps}.")
    terminal.line("Read it, then run:  ", (f"indoubt check {path}", "cyan"))
    return 0


def _show_problems(found: Discovery, terminal: Terminal) -> None:
    events, attempts = found.outcome.events, found.outcome.observations.attempts
    notes = [f"the guard blocked {event.target}" for event in events if isinstance(event, Blocked)]
    notes += [event.problem for event in events if isinstance(event, Unserved)]
    if isinstance(end := events[-1], RunEnd) and end.detail:
        notes.append(end.detail)
    if outside := next((each.path for each in attempts if isinstance(each, PrivateWrite)), None):
        notes.append(f"the agent writes outside its folder, to {outside}. That went to a private layer")
    if hidden := found.contract.agent.hide:
        notes.append(f"saved state makes the agent skip work, so each run starts without {' and '.join(hidden)}")
    if is_no_op(events) and (suspicion := describe_outside_reads(found.outcome)):
        notes.append(suspicion)
    for note in notes:
        terminal.line(("Note: ", "bold"), note)
    if not any(isinstance(event, WorkerExit) and event.code == 0 for event in events):
        terminal.show_agent_output(found.outcome.output)


def _recording(args: Namespace) -> Recording | None:
    if args.record is None:
        return None
    if not args.record.startswith(("http://", "https://")):
        raise InputError("--record takes the endpoint's base URL, such as https://api.openai.com/v1")
    return Recording(
        args.record, os.environ.get("OPENAI_API_KEY", ""), os.environ.get("ANTHROPIC_API_KEY", ""), args.max_calls
    )


def _trigger(args: Namespace) -> dict[str, Any] | None:
    try:
        return (
            {"request": args.trigger, "json": msgspec.json.decode(args.trigger_json or "null")}
            if args.trigger
            else None
        )
    except msgspec.DecodeError as error:
        raise InputError(f"--trigger-json: {error}") from None
