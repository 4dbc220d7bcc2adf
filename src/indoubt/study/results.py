"""Runs the cases, forges their records, and says how the checker judged each."""

from typing import Any

from indoubt.explorer.receipt import Receipt, Trace
from indoubt.history.events import LedgerTables
from indoubt.study.cases import CASES, run_cases
from indoubt.study.draft import Draft
from indoubt.study.forgeries import FORGERIES, Forgery


def run_study(database: str | None, *, cold: bool) -> Receipt:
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
    return Receipt(kind="study", provenance=provenance, results=results, traces=traces, options={"cold": cold})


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
