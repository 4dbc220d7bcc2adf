"""`indoubt watch import`."""

import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import tomlkit
import tzlocal

from indoubt.common.inputs import MAX_INPUT_BYTES, InputError, at, read_text
from indoubt.common.text import count, format_size, warn
from indoubt.common.times import format_time
from indoubt.watch.config import load_config
from indoubt.watch.cron import check_zone
from indoubt.watch.crontab import Line, read_crontab, watched
from indoubt.watch.receipts import job_name


def import_crontab(args: Namespace) -> int:
    name = "standard input" if args.crontab == "-" else args.crontab
    try:
        original = sys.stdin.buffer.read() if args.crontab == "-" else Path(name).read_bytes()
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    printed = original  # after any error too, since `| crontab -` would install whatever it is given
    try:
        if len(original) > MAX_INPUT_BYTES:
            raise InputError(f"{name}: larger than the limit of {format_size(MAX_INPUT_BYTES)}")
        printed = _import(original.decode("utf-8-sig", "surrogateescape"), name, args).encode(errors="surrogateescape")
    except InputError as error:
        raise InputError(f"{error}. The crontab was printed unchanged") from None
    finally:
        sys.stdout.buffer.write(printed)
    return 0


def _import(text: str, name: str, args: Namespace) -> str:
    with at("--timezone"):
        zone = check_zone(args.timezone or tzlocal.get_localzone_name() or "UTC")
    output = Path(args.output).absolute()
    jobs = load_config(output).jobs if output.exists() else {}
    known = {job: (terms.cron or "", terms.timezone) for job, terms in jobs.items()}
    lines = read_crontab(text, name, zone, known, has_users=args.system)
    if not any(line.job for line in lines):
        raise InputError(f"{name} has no scheduled job")
    script = Path(sys.executable).with_name("indoubt")  # in full, since cron's PATH is short
    program, printed = [str(script)] if script.is_file() else [sys.executable, "-m", "indoubt"], []
    for line in lines:
        with at(f"{name}, line {line.number}"):
            printed.append(watched(line, program, str(output)) + "\n")
    news = [line for line in lines if line.job and known.get(line.job) != (line.cron, line.zone)]
    _write_config(output, news, args.receipts)
    for line in lines:
        if line.remark is not None:
            warn(line.remark)
        elif line.is_watched and line.job not in known:
            warn(f"line {line.number} is watched already; give it this --config, or its receipts will not be found")
    if absent := sorted(known.keys() - {line.job for line in lines}):
        warn(f"still expected, though not in this crontab: {', '.join(absent)}")
    print(f"Wrote {count(len(news), 'job')} to {output}. Install the crontab that was printed.", file=sys.stderr)
    return "".join(printed)


def _write_config(path: Path, lines: list[Line], receipts: str) -> None:
    """All else that it holds stays as it is, with its comments."""
    document: Any = tomlkit.parse(read_text(path) if path.exists() else tomlkit.dumps({"receipts": receipts}))
    tables = document.setdefault("jobs", tomlkit.table(is_super_table=True))
    spellings = {job_name(job): job for job in tables}
    for line in lines:
        schedule = {"cron": line.cron, "timezone": line.zone}
        if line.job in spellings:
            table = tables[spellings[line.job]]
            for key in ("every", "on_demand"):
                table.pop(key, None)
            table.update(schedule)
        else:
            tables[line.job] = schedule | {"since": format_time(time.time())}
    try:
        path.write_text(tomlkit.dumps(document), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; choose another with --output") from None
