"""`indoubt check`, `replay` and `grade`."""

import os
import shutil
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from indoubt.checker import grade
from indoubt.cli import INCONCLUSIVE
from indoubt.contract.load import contract_for_command, load_contract
from indoubt.contract.model import Contract
from indoubt.explorer.check import Options, inconclusive, run_check
from indoubt.explorer.receipt import contract_from, receipt_of_check
from indoubt.explorer.tally import Tally
from indoubt.history.inputs import InputError
from indoubt.history.record import DamagedHistoryError, read_history
from indoubt.history.report import Report
from indoubt.history.schedule import Origin, read_schedule
from indoubt.reports.files import save_report
from indoubt.reports.json_report import render_json
from indoubt.reports.terminal import Terminal


def check(args: Namespace) -> int:
    if not args.service and not args.command:
        contract = load_contract(Path(args.path or "."))
    elif args.service and args.command and args.path is None:
        contract = contract_for_command(args.command, args.service, Path.cwd())
    else:
        raise InputError(
            "give either a contract, or both --service and a command: --service SHOP_URL -- python agent.py"
        )
    options = Options(
        depth=args.depth,
        max_runs=args.max_runs,
        random_runs=args.random,
        seed=args.seed,
        jobs=args.jobs,
        schedule=read_schedule(Path(args.schedule))[0] if args.schedule else None,
        cold=args.cold,
        unguarded=args.unguarded,
        keep_payloads=args.keep_payloads,
    )
    return _show(check_and_save(contract, options, Path(args.out)), args, timeline=bool(args.schedule))


def replay(args: Namespace) -> int:
    path = Path(args.schedule)
    schedule, origin = read_schedule(path)
    contract = contract_from(origin, path.parent) if args.path is None else load_contract(Path(args.path))
    is_same_agent = args.path is None and Path(origin.program or "").name == Path(contract.agent.command[0]).name
    options = Options(
        schedule=schedule,
        shrinks=False,
        cold=args.cold,
        unguarded=args.unguarded,
        keep_payloads=args.keep_payloads,
        program=str(path.parent.resolve() / origin.program) if origin.program and is_same_agent else None,
    )
    return _show(check_and_save(contract, options, Path(args.out)), args, timeline=True)


def grade_history(args: Namespace) -> int:
    try:
        history = read_history(Path(args.history))
    except DamagedHistoryError as error:
        return _show(inconclusive(f"the history is damaged: {error}"), args)
    tally = Tally()
    tally.add(history, grade(history))
    return _show(tally.report(), args)


def make_results_folder(out: Path) -> Path:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot hold the results ({error.strerror}); choose another with --out") from None
    return out


def check_and_save(contract: Contract, options: Options, out: Path) -> Report:
    make_results_folder(out)
    with Terminal(stderr=True).progress() as progress:
        report = run_check(contract, options, progress)
    flags = [flag for flag, is_set in (("--cold", options.cold), ("--unguarded", options.unguarded)) if is_set]
    origin = _origin(contract, options, out.resolve())
    if options.shrinks:  # a replay must not replace the receipt of the check that it came from
        receipt_of_check(report, origin, options).write(out / "receipt.json")
    save_report(report, out, origin, [*_own_command(), "replay", *flags], grade)
    return report


def _origin(contract: Contract, options: Options, out: Path) -> Origin:
    program = options.program or shutil.which(contract.agent.command[0])
    origin = Origin(program=os.path.relpath(program, out) if program else None)
    if contract.path is not None:
        origin.contract = os.path.relpath(contract.path, out)
    else:
        origin.folder = os.path.relpath(contract.folder, out)
        origin.command = contract.agent.command
        origin.services = [service.env for service in contract.services.values() if service.env]
    return origin


def _own_command() -> list[str]:
    """How to start this very indoubt from this folder, whether or not its environment is active."""
    script = Path(sys.executable).with_name("indoubt")
    if not script.is_file():
        return [sys.executable, "-m", "indoubt"]
    with suppress(ValueError):
        return [str(script.relative_to(Path.cwd()))] if script.parent != Path.cwd() else [str(script)]
    on_path = shutil.which("indoubt")
    return ["indoubt" if on_path and script.samefile(on_path) else str(script)]


def _show(report: Report, args: Namespace, *, timeline: bool = False) -> int:
    if args.json:
        sys.stdout.buffer.write(render_json(report))
        Terminal(stderr=True).show_agent_output(report.agent_output)
    else:
        Terminal().show_report(report, timeline=timeline)
    if report.verdict == "inconclusive":
        return INCONCLUSIVE
    return int(report.verdict == "unrecoverable" or (report.verdict != "recovered" and args.require is not None))
