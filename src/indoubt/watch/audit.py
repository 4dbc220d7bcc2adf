"""One audit: choose a clock, read the receipt store, and judge every job that is expected."""

import difflib
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
lazy from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from indoubt.common.inputs import InputError
from indoubt.watch.config import Config
from indoubt.watch.receipt_store import JobRecord, Reading, ReceiptStore
from indoubt.watch.receipts import AUDIT_JOB, Evidence, Receipt
from indoubt.watch.rules import HEALTHY, SKEW_TOLERANCE_SECONDS, Judgement, judge
from indoubt.watch.sources import host_of, is_url, read_clock, read_expectation

AUDIT_VERSION = 1

_MOST_NAMES_COMPARED = 10_000


class Clock(Struct):
    name: str
    now: float
    offset: float  # ahead of this machine's
    problem: str | None = None


class Doubt(Struct):
    job: str
    key: str
    since: float
    attempts: int
    is_running: bool = False  # its worker lives, and has hung or is very slow


class DeadLetter(Struct):
    job: str
    key: str
    queue: str
    id: str


class Audit(Struct, kw_only=True):
    version: int = AUDIT_VERSION
    ok: bool
    checked: int
    expected: int
    now: float
    clock: Clock
    jobs: list[Judgement]
    effects_in_doubt: list[Doubt]
    dead_letters: list[DeadLetter] = []
    problems: list[str]
    unexpected: list[str]
    previous_audit: float | None


def choose_clock(receipt_store: ReceiptStore, choice: str | None = None) -> Clock:
    """By default the receipt store's, which is the one that dated its receipts."""
    local_time = time.time() if receipt_store.clock_name else receipt_store.now()
    system = Clock(f"this machine ({socket.gethostname()})", local_time, 0.0)
    if choice in (None, "database") and receipt_store.clock_name is not None:
        now = receipt_store.now()
        return Clock(receipt_store.clock_name, now, now - time.time())
    if choice in (None, "system"):
        return system
    if choice is None or not is_url(choice):
        raise InputError("clock: expected system, a URL, or, with PostgreSQL or a server, database")
    try:
        offset = read_clock(choice)
    except (OSError, ValueError) as error:
        system.problem = f"the clock at {host_of(choice)} cannot be read: {error}"
        return system
    return Clock(host_of(choice), time.time() + offset, offset)


def judge_all(
    receipt_store: ReceiptStore, reading: Reading, config: Config, clock: Clock, expected: Sequence[str] = ()
) -> Audit:
    """With no job named, all that the receipt store knows are expected."""
    job_records, now = reading.job_records, clock.now
    known = sorted(job for job, job_record in job_records.items() if job != AUDIT_JOB or job_record.plan.versions)
    names = list(dict.fromkeys(expected)) or known
    unexpected = sorted(set(known) - set(names))
    jobs = judge_jobs(receipt_store, {job: job_records.get(job) or JobRecord() for job in names}, config, now)
    silent = [judgement for judgement in jobs if judgement.state in ("NO_RECEIPT", "STALE")]
    for judgement in silent if reading.absence else ():
        judgement.notes.append(str(reading.absence))
    for judgement in silent if len(silent) * len(unexpected) < _MOST_NAMES_COMPARED else ():
        spellings = {name.lower(): name for name in unexpected}
        for close in difflib.get_close_matches(judgement.job.lower(), spellings, n=1, cutoff=0.85):
            judgement.notes.append(f"there are receipts for {spellings[close]!r}")
    doubts = [Doubt(each.job, each.key, each.doubt_since, each.attempts) for each in receipt_store.effects_in_doubt()]
    doubts += [Doubt(each.job, each.key, each.updated, each.attempts, True) for each in receipt_store.effects_running()]
    doubts = [doubt for doubt in doubts if now - doubt.since > config.doubt_limit]
    dead_letters = [DeadLetter(each.job, each.key, each.queue, each.id) for each in receipt_store.dead_letters()]
    problems = [*filter(None, [clock.problem]), *reading.problems]
    if not names and reading.absence:
        raise InputError(reading.absence)
    if not names:
        problems.append("no job is expected, and none has reported; name them with --expect or a watch.toml")
    earlier = job_records.get(AUDIT_JOB, JobRecord()).summary
    return Audit(
        ok=all(job.state in HEALTHY for job in jobs) and not (doubts or dead_letters or problems),
        checked=sum(job.last_receipt is not None or job.running_since is not None for job in jobs),
        expected=len(jobs),
        now=now,
        clock=clock,
        jobs=jobs,
        effects_in_doubt=doubts,
        dead_letters=dead_letters,
        problems=problems,
        unexpected=unexpected,
        previous_audit=earlier.moment or None,
    )


def judge_jobs(
    receipt_store: ReceiptStore, job_records: Mapping[str, JobRecord], config: Config, now: float
) -> list[Judgement]:
    add_expectations(job_records, config, now)
    evidence_state = _evidence_finder(receipt_store)
    return [judge(job, job_record, now, evidence_state) for job, job_record in job_records.items()]


def add_expectations(job_records: Mapping[str, JobRecord], config: Config, now: float) -> None:
    if not (sources := {job: source for job, source in config.generations.items() if job in job_records}):
        return
    with ThreadPoolExecutor(16) as threads:  # one dead host must not hold up the rest
        found = {source: threads.submit(read_expectation, source, now) for source in set(sources.values())}
    for job, source in sources.items():
        job_records[job].expectation = found[source].result()


def _evidence_finder(receipt_store: ReceiptStore) -> Callable[[Evidence], str] | None:
    if (ledger := receipt_store.ledger) is None or not receipt_store.shows_effects:
        return None

    def find_state(evidence: Evidence) -> str:
        try:
            effect = ledger.find(evidence.job, evidence.key)
        except ValueError:  # no effect could have such a name
            effect = None
        return "not in the ledger" if effect is None else effect.state.replace("_", " ")

    return find_state


def told_failures(audit: Audit) -> dict[str, float]:
    """By job. One from the future is left, or it would hide those that are still to come."""
    failed = (job for job in audit.jobs if job.state == "FAILED")
    return {
        job.job: job.untold_failure
        for job in failed
        if job.untold_failure and job.untold_failure <= audit.now + SKEW_TOLERANCE_SECONDS
    }


def own_receipt(audit: Audit) -> Receipt:
    """OK says that the watcher ran, whatever it found."""
    states: dict[str, object] = dict(Counter(job.state for job in audit.jobs))
    return Receipt(AUDIT_JOB, time.time(), "OK", content=states, safe_since=audit.now, clock=socket.gethostname())
