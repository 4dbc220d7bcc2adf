"""`indoubt watch`, apart from `run` and `import`."""

import getpass
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from indoubt.cli.parser import typed_job
from indoubt.common.durations import format_duration, parse_duration
from indoubt.common.inputs import InputError, at
from indoubt.common.text import count, one_line, print_json, print_table, warn
from indoubt.common.times import format_time, parse_time
from indoubt.ledger.backend import is_server, open_backend
from indoubt.ledger.errors import Denied
from indoubt.store.base import StoreError
from indoubt.watch.audit import Audit, Clock, choose_clock, judge_all, judge_jobs, own_receipt, told_failures
from indoubt.watch.config import CONFIG_NAME, Config, default_location, find_config
from indoubt.watch.connect import is_plain, open_receipt_store
from indoubt.watch.history import with_standing
from indoubt.watch.plain import FileReceiptStore
from indoubt.watch.plans import describe
from indoubt.watch.receipt_store import ANY_SEALS, MAX_HISTORY, JobRecord, ReceiptStore
from indoubt.watch.rules import SKEW_TOLERANCE_SECONDS
from indoubt.watch.sources import fetch, host_of, is_url
lazy from indoubt.watch.markers import keep_markers

_MOST_NAMES_LISTED = 10


def audit(args: Namespace) -> int:
    named = [typed_job(job) for jobs in args.expect for job in jobs.split(",") if job.strip()]
    if args.expect and not named:
        raise InputError("--expect names no job")
    config = find_config(args.config)
    if args.doubt_limit is not None:
        with at("--doubt-limit"):
            config.doubt_limit = parse_duration(args.doubt_limit, may_be_zero=True)
    if args.ping is not None and not is_url(args.ping):
        raise InputError("--ping: expected an http:// or https:// URL")
    expected = named if named and args.config is None else [*named, *config.jobs]
    with _opened(args, config, create=bool(expected) and args.now is None) as receipt_store:
        receipt_store.is_what_if = args.now is not None
        clock = _clock(args, receipt_store, args.clock or config.clock)
        # From when it was edited, or a daily audit would hold a job to its old schedule for a day more.
        edited = min(clock.now, config.changed + (0 if receipt_store.is_what_if else clock.offset))
        problems = _keep_schedules(receipt_store, config, edited)
        reading = receipt_store.read(clock.now, checks_seals=not args.quick)
        reading.problems += problems
        report = judge_all(receipt_store, reading, config, clock, expected)
        if receipt_store.is_what_if:
            _tell_others(report, args.markers, args.ping)
        else:
            _leave_receipt(receipt_store, report, config.keep)
            _tell_others(report, args.markers or config.markers, args.ping or config.ping)
        if args.json:
            print_json(report)
        else:
            _print_audit(report)
        sys.stdout.flush()  # a failure counts as told only once it has been
        if not receipt_store.is_what_if and (failures := told_failures(report)):
            with _warning("the next audit will tell of the same failures"):
                receipt_store.note_reported(failures)
    return int(not report.ok)


def history(args: Namespace) -> int:
    config = find_config(args.config)
    with _opened(args, config, create=False) as receipt_store:
        receipt_store.is_what_if = args.now is not None
        job_record, receipts = receipt_store.history(args.job, min(args.last, MAX_HISTORY))
        if job_record == JobRecord():
            raise InputError(f"{receipt_store.name} has no job named {args.job!r}")
        clock = _clock(args, receipt_store, config.clock)
        (job,) = judge_jobs(receipt_store, {args.job: job_record}, config, clock.now)
    entries, plan = with_standing(receipts, job_record.summary.last, job), job_record.plan
    if args.json:
        print_json({"job": job, "plan": plan, "misses": job_record.summary.misses, "receipts": entries})
        return 0
    print(one_line(f"{job.job} is {job.state}: {job.detail}"))
    for version in plan.versions:
        print(f"from {format_time(version.start)}: {describe(version.terms)}")
    for miss in job_record.summary.misses:
        print(f"missed {count(miss.count, 'due')} from {format_time(miss.first)}")
    for each in plan.acknowledgements:
        print(one_line(f"acknowledged {format_time(each.through)} by {each.by}: {each.note or 'no note'}"))
    rows = (
        (
            entry.number,
            format_time(entry.receipt.at),
            entry.receipt.verdict,
            entry.standing + (f" by {entry.superseded_by}" if entry.superseded_by else ""),
            entry.receipt.generation or "-",
            entry.receipt.clock or "-",
            entry.receipt.note or "",
        )
        for entry in entries
    )
    print_table(("NO.", "AT", "VERDICT", "STANDING", "GENERATION", "CLOCK", "NOTE"), rows)
    return 0


def schedule(args: Namespace) -> int:
    config = find_config(args.config or CONFIG_NAME)
    with _opened(args, config, create=True) as receipt_store:
        changed = receipt_store.schedule(
            config.jobs, _date_of_change(args, receipt_store), getpass.getuser(), is_new=True
        )
        if config.generations and is_server(receipt_store.name):
            warn("generations are not sent; the server reads them from its own --config")
    for job in changed:
        print(one_line(f"{job}: {describe(config.jobs[job])}"))
    print(f"{count(len(changed), 'schedule')} recorded, {len(config.jobs) - len(changed)} unchanged.")
    return 0


def acknowledge(args: Namespace) -> int:
    with _opened(args, find_config(args.config), create=False) as receipt_store:
        seals = ANY_SEALS if args.broken_seals else None
        receipt_store.acknowledge(args.job, _date_of_change(args, receipt_store), getpass.getuser(), args.note, seals)
    accepted = "failures, hung runs and broken seals" if args.broken_seals else "failures and hung runs"
    print(one_line(f"Acknowledged the missed dues, {accepted} of {args.job} so far."))
    return 0


@contextmanager
def _opened(args: Namespace, config: Config, *, create: bool) -> Iterator[ReceiptStore]:
    try:
        location, as_lines = (args.db, False) if args.db else default_location(config)
        if args.receipts is not None:
            location, as_lines = args.receipts, is_plain(args.receipts)
        ledger = open_backend(args.db, create=False) if as_lines and args.db else None
        with closing(open_receipt_store(location, as_lines=as_lines, create=create, ledger=ledger)) as receipt_store:
            yield receipt_store
    except (StoreError, Denied, LookupError, ValueError) as error:
        raise InputError(str(error)) from None


def _clock(args: Namespace, receipt_store: ReceiptStore, choice: str | None) -> Clock:
    if args.now is None:
        return choose_clock(receipt_store, choice)
    with at("--now"):
        now = parse_time(args.now)
    return Clock("--now", now, now - time.time())


def _date_of_change(args: Namespace, receipt_store: ReceiptStore) -> float:
    now = _clock(args, receipt_store, None).now
    if now > receipt_store.now() + SKEW_TOLERANCE_SECONDS:
        raise InputError("--now: this is stored, and a date in the future would hide what is still to happen")
    return now


@contextmanager
def _warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except Denied:  # a reader may not write, and the server leaves receipts of its own audits
        pass
    except StoreError as error:
        warn(f"{consequence}: {error}")


def _keep_schedules(receipt_store: ReceiptStore, config: Config, now: float) -> list[str]:
    try:
        if receipt_store.is_what_if:
            receipt_store.assume(config.jobs, now)
        elif config.jobs:
            receipt_store.schedule(config.jobs, now, None, is_new=False)
    except (StoreError, Denied) as error:
        if not isinstance(receipt_store, FileReceiptStore):
            return [f"the config's schedules differ from the recorded ones, and cannot be recorded: {error}"]
        warn(f"no history of the schedules is kept: {error}")
    return []


def _leave_receipt(receipt_store: ReceiptStore, report: Audit, keep: float | None) -> None:
    with _warning("the audit's own receipt could not be written"):
        receipt_store.record(own_receipt(report))
    if keep is not None:
        with _warning("old receipts could not be dropped"):
            receipt_store.drop_older(keep)


def _tell_others(report: Audit, markers: str | None, ping: str | None) -> None:
    try:
        if markers is not None:
            keep_markers(Path(markers), report.jobs)
    except OSError as error:
        report.problems.append(f"the markers could not be written: {error}")
    try:
        if ping is not None:
            fetch(ping)
    except (OSError, ValueError) as error:
        report.problems.append(f"{host_of(ping or '')} could not be pinged: {error}")
    report.ok &= not report.problems


def _print_audit(report: Audit) -> None:
    width = max((len(job.state) for job in report.jobs), default=0)
    name_width = min(40, max((len(job.job) for job in report.jobs), default=0))
    lines = []
    for job in report.jobs:
        seal = f" [{job.seal}]" if job.last_receipt is not None else ""
        lines.append(f"{job.state:{width}}  {job.job:{name_width}}  {'; '.join([job.detail, *job.notes])}{seal}")
    for doubt in report.effects_in_doubt:
        age = format_duration(report.now - doubt.since)
        how_long = f"still running after {age}" if doubt.is_running else f"for {age}"
        lines.append(f"IN_DOUBT  {doubt.key} of job {doubt.job}, {how_long}; see `indoubt ledger show`")
    for letter in report.dead_letters:
        lines.append(f"DEAD_LETTER  {letter.key} of job {letter.job}; see `indoubt ledger list --dead`")
    lines += (f"error: {problem}" for problem in report.problems)
    if unexpected := report.unexpected:
        more = f" and {len(unexpected) - _MOST_NAMES_LISTED:,} more" * (len(unexpected) > _MOST_NAMES_LISTED)
        lines.append(f"not expected, and not judged: {', '.join(unexpected[:_MOST_NAMES_LISTED])}{more}")
    clock, earlier = report.clock, report.previous_audit
    last_audit = f"; last audit {format_time(earlier)}" if earlier else ""
    lines.append(f"clock: {clock.name}, {format_time(clock.now)}, offset {clock.offset:+.1f} s{last_audit}")
    lines.append(f"checked {report.checked} of {report.expected} expected")
    print(*map(one_line, lines), sep="\n")
