"""`indoubt.check`, and all that the commands and the pytest plugin share with it."""

import hashlib
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import msgspec

from indoubt.checker import grade
from indoubt.common.inputs import InputError, suggest
from indoubt.history.report import Report
from indoubt.history.schedule import Origin, Schedule
from indoubt.reports.files import is_findings_file, save_report
from indoubt.tester.boundaries.http.boundary import services_of
from indoubt.tester.contract.model import Contract
from indoubt.tester.explorer.check import CheckInterrupted, run_check
from indoubt.tester.explorer.exploration import Progress
from indoubt.tester.explorer.receipt import contract_from, kept_options, options_of, receipt_of_check
from indoubt.tester.explorer.shards import Shard, merge_reports, parse_shard, read_shards
from indoubt.tester.inputs.contract_file import load_contract
from indoubt.tester.inputs.schedule_file import read_schedule
from indoubt.tester.options import Options, Pruning

MAX_REGRESSIONS = 100


def check(
    path: str | os.PathLike[str] = ".",
    *,
    depth: int = 2,
    max_runs: int | None = None,
    jobs: int | None = None,
    schedule: str | os.PathLike[str] | None = None,
    cold: bool = False,
    unguarded: bool = False,
    prune: Pruning = "sound",
    shard: str | None = None,
    cluster: str | None = None,
    out: str | os.PathLike[str] = ".indoubt",
) -> Report:
    """Crash-test the agent of a contract, or of the contract in a folder. A bad contract raises InputError."""
    written = None if schedule is None else read_schedule(Path(schedule))[0]
    options = Options(depth=depth, max_runs=max_runs, jobs=jobs, schedule=written, cold=cold, unguarded=unguarded)
    if prune not in get_args(Pruning):
        raise InputError(f"prune: {suggest(prune, get_args(Pruning))}")
    options = replace(options, prune=prune, shard=None if shard is None else parse_shard(shard), cluster=cluster)
    return check_and_save(load_contract(Path(path)), options, Path(out))


def prepare_replay(path: Path, contract_path: Path | None, options: Options) -> tuple[Contract, Options]:
    schedule, origin = read_schedule(path)
    options = replace(options, schedule=schedule, is_replay=True)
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


def check_and_save(
    contract: Contract, options: Options, out: Path, progress: Progress = lambda *_: None, *, resumes: bool = True
) -> Report:
    if options.schedule is not None and (options.shard or options.cluster):
        raise InputError("--schedule runs one schedule, here; it does not go with --shard or --cluster")
    if options.is_replay and ((out / "receipt.json").exists() or any(out.glob("progress-*"))):
        out /= "replay"  # or its one run would replace the report that it came from
    origin = _origin(contract, options, make_results_folder(out).resolve())
    # Named for the check, so that several can share a folder.
    mark = hashlib.sha256(msgspec.json.encode([origin, options.shard])).hexdigest()[:8]
    progress_file = out / f"progress-{mark}.jsonl"
    if not resumes:
        progress_file.unlink(missing_ok=True)
    # A shard has its own schedules, and would count another's saved failures a second time.
    regressions = () if options.shard else _saved_failures(out, origin)
    try:
        report = run_check(contract, replace(options, regressions=regressions, progress_file=progress_file), progress)
    except CheckInterrupted as stopped:
        _write_files(stopped.report, out, contract.folder.name, origin, options)
        raise
    if options.shard:
        (number, total), here = options.shard, _origin(contract, options, Path.cwd())
        kept = kept_options(options)
        Shard(number=number, of=total, title=contract.folder.name, origin=here, options=kept, report=report).write(out)
    return _save(report, out, contract.folder.name, origin, options)


def merge_and_save(places: list[Path], out: Path) -> Report:
    shards = read_shards(places)
    first, folder = shards[0], make_results_folder(out).resolve()
    paths = {name: getattr(first.origin, name) for name in ("contract", "program", "folder")}
    moved = {name: os.path.relpath(path, folder) for name, path in paths.items() if path is not None}
    options = options_of(first.options | {"shard": None})
    report = merge_reports([shard.report for shard in shards])
    return _save(report, out, first.title, msgspec.structs.replace(first.origin, **moved), options)


def _save(report: Report, out: Path, title: str, origin: Origin, options: Options) -> Report:
    if not options.is_replay:
        receipt_of_check(report, origin, options).write(out / "receipt.json")
    _write_files(report, out, title, origin, options)
    return report


def _write_files(report: Report, out: Path, title: str, origin: Origin, options: Options) -> None:
    flags = [flag for flag, is_set in (("--cold", options.cold), ("--unguarded", options.unguarded)) if is_set]
    save_report(report, out, title, origin, [*_own_command(), "replay", *flags], grade)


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
        origin.services = [service.env for service in services_of(contract).values() if service.env]
        origin.key_header = next(service.key_header for service in services_of(contract).values())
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
