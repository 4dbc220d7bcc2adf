"""`indoubt init`."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import msgspec

from indoubt.cli import INCONCLUSIVE
from indoubt.common.inputs import InputError
from indoubt.common.text import count
from indoubt.history.events import Blocked, Unserved, WorkerExit
from indoubt.reports.terminal import Terminal
from indoubt.tester.boundaries.model.drafts import Draft, Recording
from indoubt.tester.drafting.contract_text import Observation, draft_contract
from indoubt.tester.drafting.discovery import watch_one_run
from indoubt.tester.options import Options
from indoubt.tester.runtimes.program import CannotStartError


def init(args: Namespace) -> int:
    path, terminal = Path(args.output), Terminal()
    if not args.command:
        raise InputError("name the agent after --, as in: indoubt init -- python agent.py")
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is never overwritten; choose another name with --output")
    draft = Draft(_recording(args))
    options = Options(draft=draft, unguarded=args.unguarded, keep_payloads=True)
    try:
        contract, outcome = watch_one_run(args.command, path.resolve().parent, args.service, _trigger(args), options)
    except CannotStartError as error:
        raise InputError(f"the agent could not be run: {error}") from None
    seen = Observation(contract, outcome.events, draft.steps, outcome.relays, outcome.model_host)
    problems = [f"the guard blocked {event.target}" for event in outcome.events if isinstance(event, Blocked)]
    problems += [event.problem for event in outcome.events if isinstance(event, Unserved)]
    for problem in problems:
        terminal.line(("Note: ", "bold"), problem)
    if not any(isinstance(event, WorkerExit) and event.code == 0 for event in outcome.events):
        terminal.show_agent_output(outcome.output)
    if outcome.listening_port and not args.trigger:
        request = f"'POST http://127.0.0.1:{outcome.listening_port}/PATH'"
        terminal.line(f"The agent is a server. Say how it gets its job: --trigger {request} --trigger-json '{{}}'")
        return INCONCLUSIVE
    if not (contract.services or contract.mcp):
        terminal.line("The agent reached no service, so nothing was written. Name its URL's variable with --service,")
        terminal.line('or declare its effect as a function: [effects.email] with function = "mail.send"')
        return INCONCLUSIVE
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(draft_contract(seen))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    terminal.line(
        f"Wrote {path}, with {count(len(seen.writes), 'likely effect')} and {count(len(draft.steps), 'model step')}."
    )
    terminal.line("Read it, then run:  ", (f"indoubt check {path}", "cyan"))
    return 0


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
