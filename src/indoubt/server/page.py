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

from indoubt.history.durations import format_duration
from indoubt.history.times import format_time
from indoubt.ledger import values
from indoubt.ledger.attempts import Resolve
from indoubt.ledger.context import Current
from indoubt.ledger.protocol import Given, Note
from indoubt.reports.text import printable
from indoubt.server.refusals import RefusedError
from indoubt.server.routes import ADMINS, READERS, Routes, Visit
from indoubt.watch.audit import choose_clock, judge_jobs
from indoubt.watch.book import Dossier
from indoubt.watch.history import with_standing
from indoubt.watch.plans import describe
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
_templates.globals.update(style=Markup(_STYLE), healthy=HEALTHY, most=MAX_ROWS, Current=Current)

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


@routes.add("GET /", READERS, door="page")
def overview(visit: Visit, given: Search) -> Response:
    audit, wanted = visit.service.audit(), given.q.lower()
    jobs = sorted((job for job in audit.jobs if wanted in job.job.lower()), key=lambda job: job.state in HEALTHY)
    doubts = visit.service.book.effects_in_doubt()
    shown = [each for each in doubts if wanted in each.job.lower() or wanted in each.key.lower()]
    return _render(visit, "overview.html", audit=audit, jobs=jobs, in_doubt=len(doubts), doubts=shown, q=given.q)


@routes.add("GET /job", READERS, door="page")
def job(visit: Visit, given: JobQuery) -> Response:
    book, config = visit.service.book, visit.service.config
    dossier, receipts = book.history(given.job, MAX_ROWS)
    if dossier == Dossier():
        raise LookupError(f"no job is named {given.job!r}")
    clock = choose_clock(book, config.clock)
    (judgement,) = judge_jobs(book, {given.job: dossier}, config, clock.now)
    entries = with_standing(receipts, dossier.track.last, judgement)
    return _render(visit, "job.html", job=judgement, dossier=dossier, entries=entries)


@routes.add("POST /acknowledge", ADMINS, door="page")
def acknowledge(visit: Visit, given: AcknowledgeForm) -> Response:
    _check_form(visit, given)
    visit.service.book.acknowledge(given.job, visit.service.book.now(), visit.token.subject, given.note)
    return RedirectResponse(f"job?{urlencode({'job': given.job})}", 303)


@routes.add("POST /resolve", ADMINS, door="page")
def resolve(visit: Visit, given: ResolveForm) -> Response:
    _check_form(visit, given)
    committed = given.outcome == "committed"
    try:
        result = values.encode(msgspec.json.decode(given.result)) if committed else None
    except msgspec.DecodeError as error:
        raise ValueError(f'the result is not JSON ({error}). A string needs its quotes: "re_123"') from None
    operation = Resolve(given.job, given.key, committed, result, visit.token.subject, given.note, given.attempts)
    visit.service.backend.perform(operation)
    return RedirectResponse("./", 303)


def error_page(refusal: RefusedError) -> Response:
    return HTMLResponse(_templates.get_template("error.html").render(refusal=refusal), refusal.status, _HEADERS)


def _render(visit: Visit, template: str, **facts: Any) -> Response:
    page = _templates.get_template(template).render(token=visit.token, signature=_signature(visit), **facts)
    return HTMLResponse(page, headers=_HEADERS)


def _signature(visit: Visit) -> str:
    return hmac.digest(visit.secret.encode(), b"form", "sha256").hex()


def _check_form(visit: Visit, form: AcknowledgeForm) -> None:
    is_same_origin = visit.request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    if not (is_same_origin and hmac.compare_digest(form.signature.encode(), _signature(visit).encode())):
        raise RefusedError(403, "CROSS_SITE", "this form did not come from the status page, so nothing was changed")
