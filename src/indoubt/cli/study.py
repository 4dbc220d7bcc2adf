"""`indoubt study` and `indoubt verify`."""

import importlib.util
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from indoubt.api import make_results_folder
from indoubt.common.inputs import InputError
from indoubt.common.text import count, one_line, print_json, print_table
from indoubt.history.schedule import Origin
from indoubt.reports.page import Expectations, render_html
from indoubt.study.cases import CASES
from indoubt.study.results import as_report, run_study
from indoubt.tester.explorer.check import run_check
from indoubt.tester.explorer.receipt import (
    CheckReceipt,
    contract_from,
    find_differences,
    options_of,
    read_receipt,
    receipt_of_check,
)


def study(args: Namespace) -> int:
    path, started = make_results_folder(Path(args.out)) / "study-receipt.json", time.monotonic()
    receipt = _run_study(args.db, cold=args.cold)
    receipt.write(path)
    results, seconds = receipt.results, round(time.monotonic() - started, 2)
    page = path.with_name("study-report.html")
    page.write_text(
        render_html(as_report(receipt, seconds), "the recovery study", _expectations(results)), encoding="utf-8"
    )
    if args.json:
        print_json(results | {"seconds": seconds, "receipt": str(path)})
        return int(not results["passed"])
    cases, forgeries = results["cases"], results["forgeries"]
    print_table(
        ("CASE", "EFFECTS", "VERDICT", "CODES"),
        ((c["id"], c["effects"], c["verdict"], " ".join(c["codes"])) for c in cases),
    )
    for is_control, outcome in ((False, "cases accepted"), (True, "broken controls rejected with their codes")):
        group = [case["as_expected"] for case in cases if (CASES[case["id"]].code is not None) == is_control]
        print(f"{sum(group)} of {len(group)} {outcome}")
    missed = [forgery["name"] for forgery in forgeries if forgery["expected"] not in forgery["codes"]]
    print(
        f"{len(forgeries) - len(missed)} of {len(forgeries)} forgeries rejected with their codes",
        *missed,
        sep="\n  missed: ",
    )
    print(f"Took {seconds:.1f} s. Receipt: {path}\nReport: {page}")
    return int(not results["passed"])


def verify(args: Namespace) -> int:
    path = Path(args.receipt)
    stored = read_receipt(path)
    if stored.kind == "check":
        origin = stored.origin or Origin()
        options = options_of(stored.options, stored.schedule)
        options = replace(options, program=origin.program and str(path.parent.resolve() / origin.program))
        fresh = receipt_of_check(run_check(contract_from(origin, path.parent), options), origin, options)
    elif (stored.results.get("database") == "postgresql") != bool(args.db):
        raise InputError(
            f"{path} is from {stored.results.get('database')}; --db goes with postgresql, and only with it"
        )
    else:
        fresh = _run_study(args.db, cold=bool(stored.options.get("cold")))
    differences = list(find_differences(stored, fresh))
    for difference in differences:
        print(one_line(f"Not verified: {difference}"))
    if not differences:
        print(
            f"Verified: the sources are unchanged, and a new run gave the same {len(fresh.traces)} traces and results."
        )
    return int(bool(differences))


def _expectations(results: dict[str, Any]) -> list[Expectations]:
    def outcome(codes: list[str], effects: int | None = None) -> str:
        verdict = f"rejected with {', '.join(codes)}" if codes else "accepted"
        return verdict if effects is None else f"{verdict}; {count(effects, 'effect')}"

    columns, cases, controls = ("Case", "Expected", "Got"), [], []
    for case in results["cases"]:
        _, effects, code = CASES[case["id"]]
        got = outcome(case["codes"], case["effects"]) if case["accepted"] or case["codes"] else case["verdict"]
        row = case["as_expected"], (case["id"], outcome([code] if code else [], effects), got)
        if code is None:
            cases.append(row)
        else:
            controls.append(row)
    forgeries = [
        (each["expected"] in each["codes"], (each["name"], outcome([each["expected"]]), outcome(each["codes"])))
        for each in results["forgeries"]
    ]
    forged = "Each is a good record with one lie put into it, which the checker must find."
    return [
        Expectations(
            "Cases", "A sound agent meets each fault, and the checker must accept its record.", columns, cases
        ),
        Expectations(
            "Broken controls", "These agents are broken on purpose, so a rejection is a pass.", columns, controls
        ),
        Expectations("Forgeries", forged, ("Forgery", *columns[1:]), forgeries),
    ]


def _run_study(database: str | None, *, cold: bool) -> CheckReceipt:
    needed = ["langgraph", "pydantic_ai", *["psycopg"] * bool(database)]
    if absent := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise InputError(
            f"the study needs {' and '.join(absent)}: install indoubt with its [study] and [postgres] extras"
        )
    return run_study(database, cold=cold)
