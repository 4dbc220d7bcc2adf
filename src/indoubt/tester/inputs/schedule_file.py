"""From a schedule's file to faults that are known to make sense."""

import json
from pathlib import Path

from indoubt.common.inputs import InputError, convert_table, read_text, refuse_newer
from indoubt.history.schedule import SCHEDULE_VERSION, Fault, Origin, Schedule, ScheduleFile
from indoubt.tester.boundaries.registry import CALL_TYPES
from indoubt.tester.faults import CATALOG, CallType


def read_schedule(path: Path) -> tuple[Schedule, Origin]:
    text = read_text(path)
    try:
        stored = convert_table(ScheduleFile, json.loads(text), "")
        refuse_newer(stored.version, SCHEDULE_VERSION)
        faults = [_read_fault(table, f"faults[{index}]") for index, table in enumerate(stored.faults)]
        return Schedule(str(stored.seed), faults), convert_table(Origin, stored.origin, "origin")
    except (InputError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def _read_fault(table: object, place: str) -> Fault:
    fault = convert_table(Fault, table, place)
    types = [each for each in CALL_TYPES if each.event == fault.event]
    for name in ("effect", "route", "tool", "identity", "branch", "path"):
        if getattr(fault, name) is not None and name not in _filters(fault, types):
            raise InputError(f"{place}.{name}: {fault.event} cannot be chosen by {name}")
    points: list[CallType | None] = [*types, None]
    kinds = [kind for kind, entry in CATALOG.items() if any(entry.strikes(fault.event, each) for each in points)]
    if fault.kind not in kinds:
        raise InputError(f"{place}.kind: {fault.event} takes only {', '.join(kinds)}")
    if problem := _find_problem_with_phase(fault, [each for each in types if each.is_request]):
        raise InputError(f"{place}.phase: {problem}")
    if fault.status is not None and fault.kind != "error":
        raise InputError(f"{place}.status: only an 'error' has a status")
    return fault


def _filters(fault: Fault, types: list[CallType]) -> tuple[str, ...]:
    if any(each.is_request and each.can_commit for each in types):
        return "effect", "identity", "tool" if fault.event == "tool.call" else "route"
    if any(each.is_local for each in types):
        return ("path",)
    return ("branch",) if fault.event == "branch.join" else ()


def _find_problem_with_phase(fault: Fault, requests: list[CallType]) -> str | None:
    entry = CATALOG[fault.kind]
    if fault.event.startswith("file.") and fault.phase == "after":
        return "a fault comes before a file operation. For the moment after it, strike the next one"
    if not requests:
        return None
    if not any(each.can_commit for each in requests):
        return (
            f"{fault.event} commits nothing, so it takes only the 'before' faults" if fault.phase == "after" else None
        )
    if (entry.applied, fault.phase) in (("never", "after"), ("always", "before")):
        return f"a write is {entry.applied} applied under {fault.kind}, so leave the phase out"
    # A tool's faults and a pause come before the call unless the schedule says otherwise.
    if entry.applied == "by_phase" and fault.phase is None and fault.event != "tool.call" and entry.worker != "stalls":
        return f"missing; say whether the {fault.kind} is 'before' or 'after' the write"
    if entry.sees == "error" and not any((fault.phase or "before") in each.errors for each in requests):
        return f"{fault.event} is never answered with an error once it is applied; use a reset or a timeout"
    return None
