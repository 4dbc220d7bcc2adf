"""Receipts, pings and schedules. A worker writes the first two, a scheduler the last, and neither the other's."""

from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote

from msgspec import Meta
from msgspec.structs import replace
from starlette.responses import Response

from indoubt.ledger.protocol import Given, Note
from indoubt.ledger.tables import check_name
from indoubt.server.refusals import need_job
from indoubt.server.routes import ADMINS, API_ROLES, READERS, WORKERS, RequestContext, Routes
from indoubt.watch.audit import Audit, add_expectations
from indoubt.watch.plans import WrittenTerms, read_terms
from indoubt.watch.receipt_store import ANY_SEALS, MAX_HISTORY, JobRecord, Reading, check_writable
from indoubt.watch.receipts import Receipt, Verdict, job_name, make_receipt

MAX_PING_BYTES = 2**20
MAX_SCHEDULES_BYTES = 8 * 2**20

_NOTE_BYTES = 1000
_PONG = Response(b"OK", headers={"Cache-Control": "no-store"}, media_type="text/plain")
_SIGNALS: dict[str, tuple[Verdict, int | None]] = {
    "": ("OK", None),
    "start": ("STARTED", None),
    "fail": ("FAIL", None),
    "log": ("LOG", None),
    "no-work": ("NO_WORK", None),
    **{str(code): ("FAIL" if code else "OK", code) for code in range(256)},
}

routes = Routes()


class Schedules(Given, kw_only=True):
    """Say when jobs are due from now on. Earlier dues stay as they were. The reply names the jobs that changed."""

    jobs: dict[str, WrittenTerms]


class AcknowledgementCall(Given, kw_only=True):
    """Accept a job's missed dues, failures and hung runs so far. A broken seal is refused unless it is meant."""

    job: str
    note: Note | None = None
    broken_seals: bool = False


class SealsQuery(Given, kw_only=True):
    check_seals: Annotated[bool, Meta(description="Read every receipt, and not the last such check's result.")] = False


class ReceiptsQuery(Given, kw_only=True):
    """One job's schedules and summary, and its newest receipts, oldest first."""

    job: str
    most: Annotated[int, Meta(ge=0, le=MAX_HISTORY)] = 20


@routes.add("GET HEAD POST /ping/{rest:path}", ("ping",), auth_scheme="ping", most_bytes=MAX_PING_BYTES)
async def ping(context: RequestContext, given: bytes) -> Response:
    """Report a run. A token for one job needs no job in the path. The end of the body is kept as a note."""
    scope, jobs = context.request.scope, list(dict.fromkeys(map(job_name, context.token.jobs)))
    words = scope["raw_path"].decode().rstrip("/").split("/")[3:]
    if len(jobs) == 1 and not jobs[0].endswith("*") and len(words) < 2 and job_name(unquote("".join(words))) != jobs[0]:
        job, signal = jobs[0], "".join(words)
    elif words:
        job, signal = check_name("job", job_name(unquote(words[0]))), "/".join(words[1:])
    else:
        raise ValueError("this token is not for just one job: add the job's name to the path")
    if signal not in _SIGNALS:
        raise ValueError("the path must end in the job, /start, /fail, /log, /no-work or an exit status up to 255")
    if job not in jobs:
        need_job(context.token, job)
    verdict, exit_code = _SIGNALS[signal]
    note = given[-_NOTE_BYTES:].decode(errors="replace") or None
    receipt = Receipt(job, context.service.backend.now(), verdict, exit_code=exit_code, note=note)
    for name, value in parse_qsl(scope["query_string"].decode(), max_num_fields=20) if scope["query_string"] else ():
        if name in ("rid", "generation"):
            setattr(receipt, "run" if name == "rid" else name, check_name(name, value))
    await context.service.record(context.token, receipt)
    return _PONG


@routes.add("POST /v1/receipts", WORKERS)
async def write_receipt(context: RequestContext, given: dict[str, Any]) -> None:
    """Write a receipt, with the fields of a line in a receipts file. `at` may be left out."""
    receipt = make_receipt({"at": context.service.backend.now()} | given)
    need_job(context.token, receipt.job)
    await context.service.record(context.token, check_writable(replace(receipt, seal=None)))


@routes.add("GET /v1/receipts", API_ROLES)
def receipts(context: RequestContext, given: ReceiptsQuery) -> tuple[JobRecord, list[Receipt]]:
    need_job(context.token, job := job_name(given.job))
    job_record, receipts = context.service.receipt_store.history(job, given.most)
    add_expectations({job: job_record}, context.service.config, context.service.receipt_store.now())
    return job_record, receipts


@routes.add("POST /v1/schedules", ("scheduler", "admin"), most_bytes=MAX_SCHEDULES_BYTES)
def schedule(context: RequestContext, given: Schedules) -> list[str]:
    for job in given.jobs:
        need_job(context.token, check_name("job", job_name(job)))
    jobs = {job_name(job): read_terms(written, f"jobs.{job}.") for job, written in given.jobs.items()}
    return context.service.receipt_store.schedule(
        jobs, context.service.receipt_store.now(), context.token.subject, is_new=True
    )


@routes.add("POST /v1/acknowledgements", ADMINS)
def acknowledge(context: RequestContext, given: AcknowledgementCall) -> None:
    receipt_store, seals = context.service.receipt_store, ANY_SEALS if given.broken_seals else None
    receipt_store.acknowledge(job_name(given.job), receipt_store.now(), context.token.subject, given.note, seals)


@routes.add("GET /v1/jobs", API_ROLES)
def jobs(context: RequestContext, given: SealsQuery) -> Reading:
    """The schedules and summary of each job that the token is for. Only a reader or an admin sets off a check."""
    receipt_store = context.service.receipt_store
    reading = receipt_store.read(receipt_store.now(), checks_seals=given.check_seals and context.token.role in READERS)
    job_records = {job: job_record for job, job_record in reading.job_records.items() if context.token.covers_job(job)}
    add_expectations(job_records, context.service.config, receipt_store.now())
    return Reading(job_records)


@routes.add("GET /v1/audit", READERS)
def audit(context: RequestContext, given: SealsQuery) -> Audit:
    """The state of every job, as `indoubt watch audit --json` gives it."""
    return context.service.audit(checks_seals=given.check_seals)
