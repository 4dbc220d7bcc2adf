"""`indoubt demo`: a real check of two bundled agents."""

import shutil
import sys
from argparse import Namespace
from pathlib import Path

import indoubt
from indoubt.cli.check import check_with_progress
from indoubt.common.inputs import InputError
from indoubt.reports.terminal import Terminal
from indoubt.tester.inputs.contract_file import load_contract
from indoubt.tester.options import Options

_ACTS = {
    "faulty": ("A refund agent that retries under an idempotency key, and looks safe.", "unrecoverable"),
    "fixed": ("The same agent, with a key that survives a restart.", "recovered"),
}


def demo(args: Namespace) -> int:
    terminal, out = Terminal(), Path(args.out)
    as_expected = True
    for number, (name, (introduction, verdict)) in enumerate(_ACTS.items(), 1):
        folder = out / "demo" / name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(indoubt.__file__).parent / "demo" / f"{name}.py", folder / "agent.py")
            shutil.copyfile(Path(indoubt.__file__).parent / "demo" / "indoubt.toml", folder / "indoubt.toml")
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}; choose another folder with --out") from None
        terminal.line((f"{number}. {introduction}", "bold underline"), f"\n   {folder / 'agent.py'}\n")
        program = Path(sys.executable).with_name("python")
        options = Options(depth=1, program=str(program) if program.exists() else sys.executable)
        report = check_with_progress(load_contract(folder), options, folder / "results")
        terminal.show_report(report)
        terminal.line()
        as_expected &= report.verdict == verdict
    terminal.line("Now try your own:  indoubt check --service SHOP_URL -- python agent.py")
    return int(not as_expected)
