"""The status page. It has no script, and its forms are signed with the token of whoever loaded them."""

import base64
import hashlib
import hmac
from importlib import resources
from typing import Any, Literal
from urllib.parse import urlencode

import jinja2
import msgspec
from markupsafe import Markup
from starlette.responses import HTMLResponse, RedirectResponse, Response

from indoubt.common.durations import format_duration
from indoubt.common.text import printable
from indoubt.common.times import format_time
from indoubt.ledger import values
from indoubt.ledger.attempts import Resolve
from indoubt.ledger.context import service_key
from indoubt.ledger.protocol import Given, Note
from indoubt.server.refusals import RefusedError
from indoubt.server.routes import ADMINS, READERS, RequestContext, Routes
from indoubt.watch.audit import choose_clock, judge_jobs
from indoubt.watch.history import with_standing
from indoubt.watch.plans import describe
from indoubt.watch.receipt_store import JobRecord
from indoubt.watch.rules import HEALTHY

MAX_ROWS = 200

_STYLE = (resources.files(__package__) / "templates" / "style.css").read_text()
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(str(__package__)),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_templates.filters.update(time=format_time, duration=format_duration, terms=describe)
_templates.globals.update(style=Markup(_STYLE), healthy=HEALTHY, most=MAX_ROWS, service_key=service_key)

routes = Routes()


class Search(Given, kw_only=True):
    """The status page: jobs, and effects in doubt."""

    q: str = ""


class JobQuery(Given, kw_only=True):
    """One job's page, with its history."""

    job: str


class AcknowledgeForm(Given, kw_only=True):
    """The page's form for acknowledging a job's misses."""

    job: str
    signature: str = ""
    note: Note | None = None


class ResolveForm(AcknowledgeForm, kw_only=True):
    """The page's form for resolving an effect."""

    key: str
    attempts: int
    outcome: Literal["committed", "not_applied"]
    result: str = "null"


@routes.add("GET /", READERS, auth_scheme="page")
def overview(context: RequestContext, given: Search) -> Response:
    audit, wanted = context.service.audit(), given.q.lower()
    jobs = sorted((job for job in audit.jobs if wanted in job.job.lower()), key=lambda job: job.state in HEALTHY)
    doubts = context.service.receipt_store.effects_in_doubt()
    shown = [each for each in doubts if wanted in each.job.lower() or wanted in each.key.lower()]
    return _render(context, "overview.html", audit=audit, jobs=jobs, in_doubt=len(doubts), doubts=shown, q=given.q)


@routes.add("GET /job", READERS, auth_scheme="page")
def job(context: RequestContext, given: JobQuery) -> Response:
    receipt_store, config = context.service.receipt_store, context.service.config
    job_record, receipts = receipt_store.history(given.job, MAX_ROWS)
    if job_record == JobRecord():
        raise LookupError(f"no job is named {given.job!r}")
    clock = choose_clock(receipt_store, config.clock)
    (judgement,) = judge_jobs(receipt_store, {given.job: job_record}, config, clock.now)
    entries = with_standing(receipts, job_record.summary.last, judgement)
    return _render(context, "job.html", job=judgement, job_record=job_record, entries=entries)


@routes.add("POST /acknowledge", ADMINS, auth_scheme="page")
def acknowledge(context: RequestContext, given: AcknowledgeForm) -> Response:
    _check_form(context, given)
    context.service.receipt_store.acknowledge(
        given.job, context.service.receipt_store.now(), context.token.subject, given.note
    )
    return RedirectResponse(f"job?{urlencode({'job': given.job})}", 303)


@routes.add("POST /resolve", ADMINS, auth_scheme="page")
def resolve(context: RequestContext, given: ResolveForm) -> Response:
    _check_form(context, given)
    committed = given.outcome == "committed"
    try:
        result = values.encode(msgspec.json.decode(given.result)) if committed else None
    except msgspec.DecodeError as error:
        raise ValueError(f'the result is not JSON ({error}). A string needs its quotes: "re_123"') from None
    operation = Resolve(given.job, given.key, committed, result, context.token.subject, given.note, given.attempts)
    context.service.backend.perform(operation)
    return RedirectResponse("./", 303)


def error_page(refusal: RefusedError) -> Response:
    return HTMLResponse(_templates.get_template("error.html").render(refusal=refusal), refusal.status, _HEADERS)


def _render(context: RequestContext, template: str, **facts: Any) -> Response:
    page = _templates.get_template(template).render(token=context.token, signature=_signature(context), **facts)
    return HTMLResponse(page, headers=_HEADERS)


def _signature(context: RequestContext) -> str:
    return hmac.digest(context.secret.encode(), b"form", "sha256").hex()


def _check_form(context: RequestContext, form: AcknowledgeForm) -> None:
    is_same_origin = context.request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    if not (is_same_origin and hmac.compare_digest(form.signature.encode(), _signature(context).encode())):
        raise RefusedError(403, "CROSS_SITE", "this form did not come from the status page, so nothing was changed")
