"""The screens of the status page, and their forms."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from starlette.responses import RedirectResponse, Response

from indoubt.common.times import format_time
from indoubt.history.ledger import Effect, Entry
from indoubt.ledger import values
from indoubt.ledger.attempts import Resolve
from indoubt.ledger.context import service_key
from indoubt.ledger.protocol import Given, Note
from indoubt.server.pages import MAX_ROWS, check_form, check_origin, link, render
from indoubt.server.refusals import RefusedError
from indoubt.server.routes import ADMINS, READERS, RequestContext, Routes
from indoubt.server.sessions import COOKIE, SESSION_SECONDS, begin_session, end_session
from indoubt.watch.audit import choose_clock, judge_jobs
from indoubt.watch.history import with_standing
from indoubt.watch.receipt_store import JobRecord
from indoubt.watch.receipts import job_name
from indoubt.watch.rules import HEALTHY

_SCREEN = re.compile(r"(job|effect|)\?[\w%+=&.~-]*", re.ASCII)

routes = Routes()


class Search(Given, kw_only=True):
    """The status page: effects in doubt, and jobs."""

    q: str = ""


class JobQuery(Given, kw_only=True):
    """One job's page, with its effects in doubt and its history."""

    job: str
    before: Annotated[int, Meta(ge=0, lt=10**12)] = 0
    done: bool = False


class EffectQuery(Given, kw_only=True):
    """One effect's page, with its payload and its log."""

    job: str
    key: str
    done: bool = False


class SignInForm(msgspec.Struct, kw_only=True):
    """Begin a session of the status page."""

    token: str = ""
    wanted: str = ""


class SignedForm(Given, kw_only=True):
    """End a session of the status page."""

    signature: str = ""


class AcknowledgeForm(SignedForm, kw_only=True):
    """The page's form for acknowledging what it has shown of a job."""

    job: str
    shown_at: float
    acknowledgements: int
    seals: str | None = None
    note: Note | None = None


class ResolveForm(SignedForm, kw_only=True):
    """The page's form for resolving an effect."""

    job: str
    key: str
    attempts: int
    outcome: Literal["committed", "not_applied"]
    result: str = "null"
    note: Note | None = None


@routes.add("GET /", READERS, auth_scheme="page")
def overview(context: RequestContext, given: Search) -> Response:
    audit, wanted = context.service.audit(), job_name(given.q).strip().lower()
    jobs = sorted((job for job in audit.jobs if wanted in job.job.lower()), key=lambda job: job.state in HEALTHY)
    doubts = context.service.receipt_store.effects_in_doubt()
    shown = [each for each in doubts if wanted in job_name(f"{each.job}\n{each.key}").lower()]
    return render(context, "overview.html", audit=audit, jobs=jobs, in_doubt=len(doubts), doubts=shown, q=given.q)


@routes.add("GET /job", READERS, auth_scheme="page")
def job(context: RequestContext, given: JobQuery) -> Response:
    """Its seals are checked now, so that the form shows all that it would accept."""
    receipt_store, config, name = context.service.receipt_store, context.service.config, job_name(given.job)
    shown_at = receipt_store.now()
    if not given.before:
        receipt_store.check_seals(name)
    job_record, receipts = receipt_store.history(name, MAX_ROWS + 1, given.before)
    doubts = [each for each in receipt_store.effects_in_doubt() if job_name(each.job) == name]
    if job_record == JobRecord():
        if not doubts and next(context.service.backend.effects(given.job, None), None) is None:
            raise LookupError(f"no job is named {name!r}")
        return render(context, "unwatched_job.html", name=name, doubts=doubts)
    (judgement,) = judge_jobs(receipt_store, {name: job_record}, config, choose_clock(receipt_store, config.clock).now)
    entries = with_standing(receipts[-MAX_ROWS:], job_record.summary.last, judgement)
    facts = {"has_older": len(receipts) > MAX_ROWS, "shown_at": shown_at, "given": given}
    return render(context, "job.html", job=judgement, job_record=job_record, entries=entries, doubts=doubts, **facts)


@routes.add("GET /effect", READERS, auth_scheme="page")
def effect(context: RequestContext, given: EffectQuery) -> Response:
    backend = context.service.backend
    if (found := backend.find(given.job, given.key)) is None:
        raise LookupError(f"job {given.job!r} has no effect with the key {given.key!r}")
    numbered = deque(enumerate((entry for _, entry in backend.log(given.job, given.key)), 1), MAX_ROWS)
    log = [entry for _, entry in numbered]
    return render(
        context,
        "effect.html",
        effect=found,
        payload=found.payload and msgspec.json.format(found.payload),
        cause=_describe_cause(found, log),
        service_key=service_key(found),
        log=log,
        earlier=numbered[0][0] - 1 if numbered else 0,
        resolution=next((entry for entry in reversed(log) if entry.step == "resolve"), None) if given.done else None,
    )


@routes.add("POST /acknowledge", ADMINS, auth_scheme="page")
def acknowledge(context: RequestContext, given: AcknowledgeForm) -> Response:
    """It accepts only what had happened when the page was made."""
    check_form(context, given.signature)
    receipt_store = context.service.receipt_store
    if since := receipt_store.history(given.job, 0)[0].plan.acknowledgements[given.acknowledgements :]:
        when = format_time(since[-1].through)
        raise RefusedError(409, "STALE_FORM", f"{since[-1].by} acknowledged this as of {when}, so yours was not stored")
    through = min(given.shown_at, receipt_store.now())
    receipt_store.acknowledge(given.job, through, context.token.subject, given.note, given.seals)
    return RedirectResponse(link("job", job=given.job, done=1), 303)


@routes.add("POST /resolve", ADMINS, auth_scheme="page")
def resolve(context: RequestContext, given: ResolveForm) -> Response:
    check_form(context, given.signature)
    committed = given.outcome == "committed"
    try:
        result = values.encode(msgspec.json.decode(given.result)) if committed else None
    except msgspec.DecodeError as error:
        raise ValueError(f'the result is not JSON ({error}). A string needs its quotes: "re_123"') from None
    subject = context.token.subject
    operation = Resolve(
        given.job, given.key, committed, result, subject, given.note, given.attempts, only_in_doubt=True
    )
    context.service.backend.perform(operation)
    return RedirectResponse(link("effect", job=given.job, key=given.key, done=1), 303)


@routes.add("POST /sign-in", READERS, auth_scheme="form")
def sign_in(context: RequestContext, given: SignInForm) -> Response:
    check_origin(context.request)
    response = RedirectResponse(f"./{given.wanted}" if _SCREEN.fullmatch(given.wanted) else "./", 303)
    is_secure = "https" in (context.request.url.scheme, context.request.headers.get("origin", "").partition(":")[0])
    cookie = begin_session(context.service.backend, context.token)
    response.set_cookie(COOKIE, cookie, SESSION_SECONDS, secure=is_secure, httponly=True, samesite="lax")
    return response


@routes.add("POST /sign-out", READERS, auth_scheme="page")
def sign_out(context: RequestContext, given: SignedForm) -> Response:
    check_form(context, given.signature)
    end_session(context.service.backend, context.secret)
    response = RedirectResponse("./", 303)
    response.delete_cookie(COOKIE)
    return response


def _describe_cause(found: Effect, log: Sequence[Entry]) -> str | None:
    if found.state != "in_doubt":
        return None
    last = next(
        (entry for entry in reversed(log) if entry.step in ("finish", "lapse") and entry.status != "NOT_APPLIED"), None
    )
    if found.running is not None or last is None or last.step == "lapse":
        return "Its worker died, or stopped renewing its lease, before it said how the attempt had ended."
    if last.status == "COMMITTED":
        return f"Attempt {last.attempt} reported success late, for a payload that has been changed since."
    how = f"raised {last.note}" if last.note else "was reported as unknown"
    return f"Attempt {last.attempt} {how}, which does not show whether the service acted."
