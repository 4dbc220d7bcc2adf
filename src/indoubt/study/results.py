"""Runs the cases, forges their records, and says how the checker judged each."""

from typing import Any

from indoubt.checker import grade
from indoubt.history.events import LedgerTables
from indoubt.history.report import Report
from indoubt.study.cases import CASES, run_cases
from indoubt.study.draft import Draft
from indoubt.study.forgeries import FORGERIES, Forgery
from indoubt.tester.explorer.receipt import CheckReceipt, Trace
from indoubt.tester.explorer.tally import Tally


def run_study(database: str | None, *, cold: bool) -> CheckReceipt:
    histories, provenance = run_cases(database, cold=cold)
    traces = {name: Trace.of(history) for name, history in histories.items()}
    cases = [_case(name, trace) for name, trace in traces.items()]
    # Only a good record can be forged.
    forgeries = [_forge(forgery, traces[forgery.case]) for forgery in FORGERIES if all(c["as_expected"] for c in cases)]
    passed = bool(forgeries) and all(forgery["expected"] in forgery["codes"] for forgery in forgeries)
    results = {
        "passed": passed,
        "database": "postgresql" if database else "sqlite",
        "cases": cases,
        "forgeries": forgeries,
    }
    return CheckReceipt(kind="study", provenance=provenance, results=results, traces=traces, options={"cold": cold})


def as_report(receipt: CheckReceipt, seconds: float) -> Report:
    tally = Tally()
    for position, trace in enumerate(receipt.traces.values()):
        tally.add(trace.history, grade(trace.history), position)
    report, results = tally.report(), receipt.results
    for run in report.graded_runs:
        run.name = run.schedule.seed
    report.graded_runs.sort(key=lambda run: list(CASES).index(run.name or ""))
    expected = sum(case["as_expected"] for case in results["cases"])
    caught = sum(forgery["expected"] in forgery["codes"] for forgery in results["forgeries"])
    cases, forgeries = f"{expected} of {len(CASES)} cases", f"{caught} of {len(FORGERIES)} forgeries"
    report.headline = f"{cases} were judged as published, and {forgeries} were rejected."
    report.findings, report.remarks = [], []  # those of the broken controls, which nobody is to fix
    report.seconds = seconds
    return report


def _case(name: str, trace: Trace) -> dict[str, Any]:
    effects = sum(len(event.messages) for event in trace.history.events if isinstance(event, LedgerTables))
    accepted, code = trace.verdict in ("recovered", "contained_failure"), CASES[name].code
    as_expected = effects == CASES[name].effects and (accepted if code is None else code in trace.codes)
    return {
        "id": name,
        "accepted": accepted,
        "effects": effects,
        "codes": trace.codes,
        "verdict": trace.verdict,
        "as_expected": as_expected,
    }


def _forge(forgery: Forgery, trace: Trace) -> dict[str, Any]:
    draft = Draft(trace.history)
    forgery.forge(draft)
    return {"name": forgery.name, "expected": forgery.code, "codes": draft.judge()[1]}
