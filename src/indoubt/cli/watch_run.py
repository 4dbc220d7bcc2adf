"""`indoubt watch run`. Whatever is wrong with the config or the receipts, the command runs."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from indoubt.common.inputs import InputError, read_text
from indoubt.common.text import warn
from indoubt.watch.config import Config, find_config
from indoubt.watch.job_output import JobOutput
from indoubt.watch.job_process import as_exit_code, end_like, run_job
from indoubt.watch.receipts import MAX_RECEIPT_BYTES, field_named
from indoubt.watch.runs import Watch, WatchedRun

RECEIPT_VARIABLE = "INDOUBT_RECEIPT"

_SAYABLE = ("verdict", "content", "next_expects", "safe_since", "evidence", "note")


def run(args: Namespace) -> int:
    if args.misplaced or not args.command:
        raise InputError("name the command after --, as in: indoubt watch run backup -- ./backup.sh")
    try:
        config = _config(args)
        as_lines = False if args.db and not args.receipts else None
        watch = Watch(args.receipts or args.db, config=config, generation=args.generation, as_lines=as_lines)
    except Exception as error:
        warn(f"no receipt will be written: {error}")
        return end_like(run_job(args.command, {}))
    watched = watch.run(args.job, every=args.every, valid_for=args.valid_for, produces=args.produces)
    output = None if args.no_output else JobOutput()
    with watched as report, _scratch_file() as said:
        code = run_job(args.command, {RECEIPT_VARIABLE: str(said)} if said else {}, output)
        report.verdict = "NO_WORK" if code == args.no_work_exit else "OK"
        if said is not None and said.exists():
            _take_words(said, report)
        if code not in (0, args.no_work_exit):
            report.verdict = "FAIL"
        if report.verdict == "FAIL" and output is not None:
            report.note = report.note or output.tail()
        report.exit_code = as_exit_code(code)
    watch.close()
    return end_like(code)


def _config(args: Namespace) -> Config:
    try:
        return find_config(args.config, args.job)
    except InputError as error:
        if not (args.receipts or args.db):
            raise
        warn(str(error))
        return Config()


@contextmanager
def _scratch_file() -> Iterator[Path | None]:
    with ExitStack() as stack:
        path = None
        with suppress(OSError):
            folder = tempfile.TemporaryDirectory(prefix="indoubt-", ignore_cleanup_errors=True)
            path = Path(stack.enter_context(folder)) / "receipt.json"
        yield path


def _take_words(path: Path, report: WatchedRun) -> None:
    try:
        for key, value in msgspec.json.decode(read_text(path, MAX_RECEIPT_BYTES), type=dict[str, object]).items():
            if (name := field_named(key)) is None or name not in _SAYABLE:
                raise ValueError(f"{key}: expected one of {', '.join(_SAYABLE)}")
            setattr(report, name, value)
    except (InputError, ValueError, msgspec.DecodeError, RecursionError) as error:
        # It may have tried to say FAIL.
        report.verdict, report.note = "FAIL", f"${RECEIPT_VARIABLE} cannot be read: {error}"[:500]
        warn(report.note)
