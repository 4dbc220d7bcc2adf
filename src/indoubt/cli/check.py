"""`indoubt check`, `merge`, `replay` and `grade`."""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from indoubt.api import check_and_save, merge_and_save, prepare_replay
from indoubt.checker import grade
from indoubt.cli import INCONCLUSIVE
from indoubt.common.inputs import InputError, suggest
from indoubt.history.events import FaultKind
from indoubt.history.record import DamagedHistoryError, read_history
from indoubt.history.report import Report
from indoubt.reports.json_report import render_json
from indoubt.reports.live import LiveTimeline
from indoubt.reports.terminal import Terminal
from indoubt.tester.contract.model import Contract
from indoubt.tester.explorer.check import CheckInterrupted, inconclusive
from indoubt.tester.explorer.shards import parse_shard
from indoubt.tester.explorer.tally import Tally
from indoubt.tester.faults import CATALOG
from indoubt.tester.inputs.contract_file import contract_for_command, load_contract
from indoubt.tester.inputs.schedule_file import read_schedule
from indoubt.tester.options import Options


def check(args: Namespace) -> int:
    if not (args.service or args.command or args.key_header):
        contract = load_contract(Path(args.path or "."))
    elif args.service and args.command and args.path is None:
        key_header = False if str(args.key_header).lower() == "false" else args.key_header
        contract = contract_for_command(args.command, args.service, Path.cwd(), key_header)
    else:
        raise InputError(
            "give either a contract, or both --service and a command: --service SHOP_URL -- python agent.py"
        )
    options = Options(
        depth=args.depth,
        max_runs=args.max_runs,
        faults=() if args.faults is None else _parse_kinds(args.faults),
        random_runs=args.random,
        seed=args.seed,
        prune=args.prune,
        shard=None if args.shard is None else parse_shard(args.shard),
        jobs=args.jobs,
        cluster=args.cluster,
        schedule=read_schedule(Path(args.schedule))[0] if args.schedule else None,
        cold=args.cold,
        unguarded=args.unguarded,
        keep_payloads=args.keep_payloads,
        watcher=LiveTimeline() if args.verbose else None,
    )
    try:
        report = check_with_progress(contract, options, Path(args.out), resumes=not args.fresh)
    except CheckInterrupted as stopped:
        _show(stopped.report, args)
        raise
    return _show(report, args, timeline=bool(args.schedule))


def merge(args: Namespace) -> int:
    return _show(merge_and_save([Path(place) for place in args.places], Path(args.out)), args)


def replay(args: Namespace) -> int:
    options = Options(cold=args.cold, unguarded=args.unguarded, keep_payloads=args.keep_payloads)
    options = replace(options, watcher=LiveTimeline() if args.verbose else None)
    contract, options = prepare_replay(Path(args.schedule), args.path and Path(args.path), options)
    return _show(check_with_progress(contract, options, Path(args.out)), args, timeline=True)


def grade_history(args: Namespace) -> int:
    try:
        history = read_history(Path(args.history))
    except DamagedHistoryError as error:
        return _show(inconclusive(f"the history is damaged: {error}"), args)
    tally = Tally()
    tally.add(history, grade(history))
    return _show(tally.report(), args)


def check_with_progress(contract: Contract, options: Options, out: Path, *, resumes: bool = True) -> Report:
    if options.watcher is not None:
        return check_and_save(contract, options, out, resumes=resumes)
    terminal = Terminal(stderr=True)
    with terminal.progress() as progress:
        options = replace(options, on_finding=None if options.schedule else terminal.announce)
        return check_and_save(contract, options, out, progress, resumes=resumes)


def _parse_kinds(text: str) -> tuple[FaultKind, ...]:
    names = text.lower().replace(",", " ").split()
    for name in names or [""]:
        if name not in CATALOG:
            raise InputError(f"--faults: there is no kind {name!r}; {suggest(name, CATALOG)}")
    return tuple(kind for kind in CATALOG if kind in names)


def _show(report: Report, args: Namespace, *, timeline: bool = False) -> int:
    if args.json:
        sys.stdout.buffer.write(render_json(report))
        Terminal(stderr=True).show_agent_output(report.agent_output)
    else:
        Terminal().show_report(report, timeline=timeline, matrix=getattr(args, "verbose", False))
    if report.verdict == "inconclusive":
        return INCONCLUSIVE
    return int(report.verdict == "unrecoverable" or (report.verdict != "recovered" and args.require is not None))
