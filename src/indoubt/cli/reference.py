"""`indoubt explain`, `schema` and `completion`."""

import textwrap
from argparse import Namespace

lazy import shtab

from indoubt.cli.parser import build_parser
from indoubt.common.inputs import InputError, suggest
from indoubt.common.text import print_json, print_table
from indoubt.reports.advice import usual_fix
from indoubt.reports.meanings import MEANINGS
from indoubt.tester.inputs.schema import contract_schema


def explain(args: Namespace) -> int:
    if args.code is None:
        print_table(("CODE", "MEANING"), MEANINGS.items())
        return 0
    code = args.code.upper().replace("-", "_")
    if code not in MEANINGS:
        raise InputError(f"no finding has the code {args.code!r}; {suggest(code, MEANINGS)}")
    print(code, textwrap.fill(MEANINGS[code], 100), textwrap.fill(f"Fix: {usual_fix(code)}", 100), sep="\n\n")
    return 0


def schema(_: Namespace) -> int:
    print_json(contract_schema())
    return 0


def completion(args: Namespace) -> int:
    print(shtab.complete(build_parser(), args.shell))
    return 0
