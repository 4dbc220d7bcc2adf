"""Receipts: the evidence of a check or a study, kept so that `verify` can produce it again and compare."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from indoubt.checker import grade
from indoubt.common.inputs import InputError, read_text, refuse_newer
from indoubt.history.record import MAX_HISTORY_BYTES, History, Provenance
from indoubt.history.report import Report
from indoubt.history.schedule import Origin, Schedule
from indoubt.history.timeline import compare_timelines
from indoubt.tester.contract.model import Contract
from indoubt.tester.inputs.contract_file import contract_for_command, load_contract
from indoubt.tester.options import Options

RECEIPT_VERSION = 2

_KEPT_OPTIONS = ("depth", "max_runs", "faults", "random_runs", "seed", "prune", "shard", "cold", "unguarded")


class Trace(Struct):
    verdict: str
    codes: list[str]
    history: History

    @classmethod
    def of(cls, history: History) -> Trace:
        graded = grade(history)
        return cls(graded.verdict, sorted({violation.code for violation in graded.violations}), history)


class CheckReceipt(Struct, kw_only=True):
    version: int = RECEIPT_VERSION
    kind: Literal["check", "study"]
    provenance: Provenance
    results: dict[str, Any]
    traces: dict[str, Trace]
    origin: Origin | None = None
    options: dict[str, Any] = {}
    schedule: Schedule | None = None

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.encode(self) + b"\n")


def read_receipt(path: Path) -> CheckReceipt:
    try:
        receipt = msgspec.json.decode(read_text(path, MAX_HISTORY_BYTES), type=CheckReceipt)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: not a whole receipt: {error}") from None
    refuse_newer(receipt.version, RECEIPT_VERSION, f"{path}: version")
    if unknown := sorted(receipt.options.keys() - set(_KEPT_OPTIONS)):
        raise InputError(f"{path}: this indoubt has no option {unknown[0]!r}; run the check again for a new receipt")
    return receipt


def kept_options(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _KEPT_OPTIONS}


def options_of(kept: dict[str, Any], schedule: Schedule | None = None) -> Options:
    return Options(schedule=schedule, **kept)


def receipt_of_check(report: Report, origin: Origin, options: Options) -> CheckReceipt:
    histories = {f"{finding.code} {finding.effect or ''}".strip(): finding.history for finding in report.findings}
    histories |= {"run": report.history} if report.history else {}
    return CheckReceipt(
        kind="check",
        provenance=(report.history and report.history.provenance) or Provenance(),
        results={"verdict": report.verdict, "codes": sorted({finding.code for finding in report.findings})},
        traces={name: Trace.of(history) for name, history in histories.items()},
        origin=origin,
        options=kept_options(options),
        schedule=options.schedule,
    )


def contract_from(origin: Origin, folder: Path) -> Contract:
    """`folder` holds the file that the origin came from."""
    if origin.command:
        return contract_for_command(origin.command, origin.services, folder / (origin.folder or "."), origin.key_header)
    return load_contract(folder / origin.contract if origin.contract else Path())


def find_differences(stored: CheckReceipt, fresh: CheckReceipt) -> Iterator[str]:
    was, now = stored.provenance, fresh.provenance
    if was.contract != now.contract:
        yield "the contract has changed"
    for name in sorted(was.sources.keys() | now.sources.keys()):
        if was.sources.get(name) != now.sources.get(name):
            yield f"the source file {name} has changed"
    for name in sorted(stored.traces.keys() | fresh.traces.keys()):
        if name not in stored.traces or name not in fresh.traces:
            yield f"{name} is in only one of the receipt and the new run"
            continue
        old, new = stored.traces[name], fresh.traces[name]
        if difference := compare_timelines(old.history, new.history):
            yield f"the trace of {name} differs: {difference}"
        elif (old.history.contract, old.history.schedule) != (new.history.contract, new.history.schedule):
            yield f"the terms or schedule of {name} differ"
        elif (
            not (old.verdict, old.codes)
            == (new.verdict, new.codes)
            == msgspec.structs.astuple(Trace.of(old.history))[:2]
        ):
            yield f"the grade of {name} is not what its trace earns"
    for before, after in zip_longest(
        sorted(stored.results.items()), sorted(msgspec.to_builtins(fresh.results).items())
    ):
        if before != after:
            yield f"the result {(before or after)[0]!r} differs"
