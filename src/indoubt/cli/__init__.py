"""The `indoubt` command. Each subcommand loads its code only when it runs, so that start-up stays quick."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
lazy import traceback

from indoubt.cli.parser import build_parser
lazy from indoubt.common.inputs import InputError
lazy from indoubt.reports.terminal import Terminal

BAD_USAGE = 2
INCONCLUSIVE = 3

_NEED_LINUX = ("check:check", "check:replay", "init:init", "demo:demo", "study:study", "study:verify")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    parser = build_parser()
    args = parser.parse_args(words[:split])
    if args.handler is None:
        parser.print_help()
        return BAD_USAGE
    args.command = words[split + 1 :]
    module, _, function = args.handler.partition(":")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # cron may give an ASCII locale
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if args.handler in _NEED_LINUX:  # before their code loads, which it cannot on Windows
            importlib.import_module("indoubt.tester.support").need_linux()
        code: int = getattr(importlib.import_module(f"indoubt.cli.{module}"), function)(args)
    except InputError as error:
        Terminal(stderr=True).line(("error: ", "bold red"), str(error))
        return BAD_USAGE
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:
        # Python's own exit code for this is 1, which would read as a finding.
        traceback.print_exc()
        return INCONCLUSIVE
    return code
