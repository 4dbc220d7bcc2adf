"""`indoubt init`."""

import os
import select
import shlex
import sys
from argparse import Namespace
from itertools import count as count_from
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from indoubt.cli import INCONCLUSIVE
from indoubt.common.inputs import InputError
from indoubt.common.text import count
from indoubt.reports.live import LiveTimeline
from indoubt.reports.terminal import Terminal
from indoubt.tester.contract.model import MAX_STDIN_BYTES
from indoubt.tester.drafting.contract_text import is_untouched_and_unfinished
from indoubt.tester.drafting.draft import Draft, make_draft
from indoubt.tester.drafting.recording import Recording
from indoubt.tester.options import Options

STDIN_PATIENCE_SECONDS = 2.0  # a pipe that a CI job or an editor leaves open may never be written to


def init(args: Namespace) -> int:
    path, terminal = Path(args.output), Terminal()
    commands = [list(words) for is_mark, words in groupby(args.command, "--then".__eq__) if not is_mark]
    if not commands:
        raise InputError("name the agent after --, as in: indoubt init -- python agent.py")
    is_ours = path.is_file() and not path.is_symlink() and is_untouched_and_unfinished(path.read_text(errors="replace"))
    if os.path.lexists(path) and not is_ours:
        raise InputError(f"{path} exists, and is never overwritten; choose another name with --output")
    agent = {"command": commands[0], "then": commands[1:], "stdin": _piped_input(), "trigger": _trigger(args)}
    agent["enqueue"], seed = _split("--enqueue", args.enqueue), _split("--seed", args.seed)
    given = {"agent": agent} | ({"data": {"seed": seed}} if seed else {})
    options = Options(unguarded=args.unguarded, watcher=LiveTimeline() if args.verbose else None)
    runs = count_from(1)
    with Terminal(stderr=True).status(is_wanted=not args.verbose) as show:
        on_run = lambda: show(f"Running the agent under the guard: run {next(runs)}")  # noqa: E731
        draft = make_draft(given, path.resolve().parent, args.service, options, _recording(args), on_run)
    if sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty():
        _ask_about_keys(draft)
    try:
        with path.open("w" if is_ours else "x", encoding="utf-8") as file:
            file.write(draft.text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    _show(draft, path, terminal)
    return INCONCLUSIVE if draft.causes else 0


def _show(draft: Draft, path: Path, terminal: Terminal) -> None:
    for cause in draft.causes:
        terminal.paragraph("Problem: ", cause.words, indent="")
        terminal.show_agent_output(cause.output)
    for note in draft.notes:
        terminal.line(("Note: ", "bold"), note)
    if draft.causes:
        terminal.line(f"Wrote {path} as far as the run got. Mend that and run `indoubt init` again, or edit the draft.")
        return
    effects = draft.tables["effects"]
    terminal.line(f"Wrote {path}, and a clean run of it works. It has {count(len(effects), 'effect')}:")
    for name, effect in effects.items():
        if rows := effect.get("table") or effect.get("redis_key"):
            terminal.line(f"  {name}: changes to {rows}")
        else:
            terminal.line(f"  {name}: {effect.get('request') or effect.get('tool') or 'mail'}, at {effect['service']}")
    if state := draft.tables.get("data", {}).get("state"):
        terminal.line(f"It takes these for the agent's own state, and does not judge them: {', '.join(state)}")
    terminal.line("Read it, then run:  ", (f"indoubt check {path}", "cyan"))


def _ask_about_keys(draft: Draft) -> None:
    for service, (header, argument) in draft.unconfirmed_keys.items():
        question = (
            f"The agent sends {service} its {header or argument}. Do that service's docs say that it drops a repeat?"
        )
        try:
            answer = input(f"{question} [yes/no/Enter if unsure] ").strip().lower()
        except EOFError:
            return
        if answer in ("y", "yes"):
            draft.tables["services"][service] |= {"key_header": header} if header else {"key_argument": argument}
        elif answer in ("n", "no"):
            draft.tables["services"][service]["key_header"] = False
        else:
            continue
        for effect in draft.tables["effects"].values():
            if effect.get("service") == service:
                effect.pop("unconfirmed_key", None)


def _split(option: str, command: str | None) -> list[str] | None:
    try:
        return shlex.split(command or "") or None
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None


def _piped_input() -> str | None:
    if sys.stdin is None or sys.stdin.isatty() or not select.select([sys.stdin], [], [], STDIN_PATIENCE_SECONDS)[0]:
        return None
    data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    if len(data) > MAX_STDIN_BYTES:
        raise InputError(f"stdin: more than the limit of {MAX_STDIN_BYTES // 2**20} MiB; have the agent read a file")
    try:
        return data.decode() or None
    except UnicodeDecodeError as error:
        raise InputError(f"stdin: byte {error.start} is not UTF-8 text; have the agent read a file") from None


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
