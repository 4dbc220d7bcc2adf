"""`indoubt watch run`. Whatever is wrong with the config or the receipts, the command runs."""

import os
import signal
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from indoubt.common.inputs import InputError, read_text
from indoubt.common.text import warn
from indoubt.watch.config import Config, find_config
from indoubt.watch.receipts import MAX_RECEIPT_BYTES, field_named
from indoubt.watch.runs import Watch, WatchedRun

RECEIPT_VARIABLE = "INDOUBT_RECEIPT"

_SAYABLE = ("verdict", "content", "next_expects", "safe_since", "evidence", "note")
_SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FORWARDED = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]


def run(args: Namespace) -> int:
    if args.misplaced or not args.command:
        raise InputError("name the command after --, as in: indoubt watch run backup -- ./backup.sh")
    try:
        config = _config(args)
        as_lines = False if args.db and not args.receipts else None
        watch = Watch(args.receipts or args.db, config=config, generation=args.generation, as_lines=as_lines)
    except Exception as error:
        warn(f"no receipt will be written: {error}")
        return _execute(args.command, {})
    with watch.run(args.job, every=args.every, valid_for=args.valid_for) as report, _scratch_file() as said:
        code = _execute(args.command, {RECEIPT_VARIABLE: str(said)} if said else {})
        report.verdict = "NO_WORK" if code == args.no_work_exit else "OK"
        if said is not None and said.exists():
            _take_words(said, report)
        if code not in (0, args.no_work_exit):
            report.verdict = "FAIL"
        report.exit_code = code
    return code


def _config(args: Namespace) -> Config:
    try:
        return find_config(args.config, args.job)
    except InputError as error:
        if not (args.receipts or args.db):
            raise
        warn(str(error))
        return Config()


def _execute(command: list[str], variables: dict[str, str]) -> int:
    """The exit code that a shell would give."""
    children: list[subprocess.Popen[bytes]] = []
    early: list[int] = []

    def forward(number: int, _: object) -> None:
        if not children:
            early.append(number)
        elif number != signal.SIGINT or not os.isatty(0):  # a terminal has sent Ctrl-C to the command itself
            children[0].send_signal(number)

    for number in _FORWARDED:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the command must inherit
            signal.signal(number, forward)
    try:
        children.append(subprocess.Popen(command, env=os.environ | variables, close_fds=False))
    except OSError as error:
        warn(f"{command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    for number in early:
        children[0].send_signal(number)
    code = children[0].wait()
    return code if code >= 0 else 128 - code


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
