"""`indoubt watch import`."""

import sys
import time
from argparse import Namespace
from pathlib import Path

import tomli_w
import tzlocal

from indoubt.common.inputs import InputError, at, read_text
from indoubt.common.text import count, warn
from indoubt.common.times import format_time
from indoubt.watch.cron import check_zone
from indoubt.watch.crontab import read_crontab, watched


def import_crontab(args: Namespace) -> int:
    name = "standard input" if args.crontab == "-" else args.crontab
    text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if args.crontab == "-" else read_text(Path(name))
    with at("--timezone"):
        zone = check_zone(args.timezone or tzlocal.get_localzone_name() or "UTC")
    lines, output = list(read_crontab(text, name, zone, has_users=args.system)), Path(args.output).absolute()
    since = format_time(time.time())
    jobs = {line.job: {"cron": line.cron, "timezone": line.zone, "since": since} for line in lines if line.job}
    if not jobs:
        raise InputError(f"{name} has no scheduled job")
    try:
        with output.open("xb") as file:
            tomli_w.dump({"receipts": args.receipts, "jobs": jobs}, file)
    except OSError as error:
        raise InputError(f"{output}: {error.strerror}; choose another with --output") from None
    script = Path(sys.executable).with_name("indoubt")  # in full, since cron's PATH is short
    for line in lines:
        print(watched(line, [str(script)] if script.is_file() else [sys.executable, "-m", "indoubt"], str(output)))
        if line.remark is not None:
            warn(line.remark)
    print(f"Wrote {count(len(jobs), 'job')} to {output}. Install the crontab that was printed.", file=sys.stderr)
    return 0
