"""`indoubt.check`, and all that the commands and the pytest plugin share with it."""

import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from indoubt.checker import grade
from indoubt.contract.load import load_contract
from indoubt.contract.model import Contract
from indoubt.explorer.check import Options, Progress, run_check
from indoubt.explorer.receipt import contract_from, receipt_of_check
from indoubt.history.inputs import InputError
from indoubt.history.report import Report
from indoubt.history.schedule import Origin, Schedule, read_schedule
from indoubt.reports.files import is_findings_file, save_report

MAX_REGRESSIONS = 100


def check(
    path: str | os.PathLike[str] = ".",
    *,
    depth: int = 2,
    max_runs: int = 2000,
    jobs: int | None = None,
    schedule: str | os.PathLike[str] | None = None,
    cold: bool = False,
    unguarded: bool = False,
    out: str | os.PathLike[str] = ".indoubt",
) -> Report:
    """Crash-test the agent of a contract, or of the contract in a folder. A bad contract raises InputError."""
    written = None if schedule is None else read_schedule(Path(schedule))[0]
    options = Options(depth=depth, max_runs=max_runs, jobs=jobs, schedule=written, cold=cold, unguarded=unguarded)
    return check_and_save(load_contract(Path(path)), options, Path(out))


def prepare_replay(path: Path, contract_path: Path | None, options: Options) -> tuple[Contract, Options]:
    schedule, origin = read_schedule(path)
    options = replace(options, schedule=schedule, shrinks=False)
    if contract_path is not None:
        return load_contract(contract_path), options
    contract = contract_from(origin, path.parent)
    if origin.program and Path(origin.program).name == Path(contract.agent.command[0]).name:
        options = replace(options, program=str(path.parent.resolve() / origin.program))
    return contract, options


def make_results_folder(out: Path) -> Path:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot hold the results ({error.strerror}); choose another with --out") from None
    return out


def check_and_save(contract: Contract, options: Options, out: Path, progress: Progress = lambda *_: None) -> Report:
    origin = _origin(contract, options, make_results_folder(out).resolve())
    report = run_check(contract, replace(options, regressions=_saved_failures(out, origin)), progress)
    if options.shrinks:  # a replay must not replace the receipt of the check that it came from
        receipt_of_check(report, origin, options).write(out / "receipt.json")
    flags = [flag for flag, is_set in (("--cold", options.cold), ("--unguarded", options.unguarded)) if is_set]
    save_report(report, out, contract.folder.name, origin, [*_own_command(), "replay", *flags], grade)
    return report


def _saved_failures(out: Path, origin: Origin) -> tuple[Schedule, ...]:
    schedules = {}
    for path in sorted(filter(is_findings_file, out.iterdir())):
        schedule, its_origin = read_schedule(path)
        if schedule.faults and (its_origin.contract, its_origin.command) == (origin.contract, origin.command):
            schedules[schedule.fingerprint()] = schedule
    return tuple(schedules.values())[:MAX_REGRESSIONS]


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
