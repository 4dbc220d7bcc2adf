"""What all of the status page's screens share. They have no script, and their forms are signed for one session."""

import base64
import hashlib
import hmac
from importlib import resources
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from indoubt.common.durations import format_duration
from indoubt.common.text import count, printable
from indoubt.common.times import format_time
from indoubt.server.refusals import RefusedError
from indoubt.server.routes import RequestContext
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


def link(screen: str, **query: object) -> str:
    return f"{screen}?{urlencode(query)}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(str(__package__)),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_templates.filters.update(time=format_time, duration=format_duration, terms=describe, counted=count)
_templates.globals.update(style=Markup(_STYLE), healthy=HEALTHY, most=MAX_ROWS, link=link)


def render(context: RequestContext, template: str, **facts: Any) -> Response:
    page = _templates.get_template(template).render(token=context.token, signature=_signature(context), **facts)
    return HTMLResponse(page, headers=_HEADERS)


def error_page(refusal: RefusedError, request: Request) -> Response:
    """Without a session, it is the form for signing in."""
    wanted = f"{request.url.path.rpartition('/')[2]}?{request.url.query}" if request.method == "GET" else ""
    template = _templates.get_template("sign_in.html" if refusal.status == 401 else "error.html")
    page = template.render(refusal=refusal, wanted=wanted, has_tried=request.url.path.endswith("/sign-in"))
    return HTMLResponse(page, refusal.status, _HEADERS)


def check_origin(request: Request) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise _from_elsewhere()


def check_form(context: RequestContext, signature: str) -> None:
    check_origin(context.request)
    if not hmac.compare_digest(signature.encode(), _signature(context).encode()):
        raise _from_elsewhere()


def _from_elsewhere() -> RefusedError:
    return RefusedError(403, "CROSS_SITE", "this form did not come from the status page, so nothing was changed")


def _signature(context: RequestContext) -> str:
    return hmac.digest(context.secret.encode(), b"form", "sha256").hex()
