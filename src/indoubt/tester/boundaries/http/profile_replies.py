"""A profile's reply templates as responses, and the made-up values that they can use."""

import hashlib
import uuid
from datetime import UTC, datetime
from email.utils import format_datetime
from typing import Any
from xml.sax.saxutils import escape

import msgspec

from indoubt.history.schedule import as_text
from indoubt.tester.boundaries.http.profile import Profile, Reply
from indoubt.tester.boundaries.payload import Payload
from indoubt.tester.boundaries.templates import fill, fill_if_whole
from indoubt.tester.net.http_server import Response

_TYPES = {"json": "application/json", "xml": "text/xml"}


def made_up(seed: str, unix_time: float) -> Payload:
    """The same for the same seed, so that neither a race nor a fault changes an id."""
    code, moment = hashlib.sha256(seed.encode()).hexdigest(), datetime.fromtimestamp(int(unix_time), UTC)
    number = 100_000 + int(code[:8], 16) % 900_000
    return {
        "new": {"hex": code[:24], "hex32": code[:32], "hex40": code[:40], "number": number}
        | {"uuid": str(uuid.UUID(code[:32], version=4))},
        "now": {"unix": int(unix_time), "iso": f"{moment:%Y-%m-%dT%H:%M:%SZ}", "mail": format_datetime(moment)}
        | {"http": format_datetime(moment, usegmt=True)},
    }


def respond(profile: Profile, reply: Reply, fields: Payload, usual_status: int = 200) -> Response:
    headers = {"Content-Type": _TYPES[profile.format]}
    for name, template in (profile.headers | reply.headers).items():
        # A field may be the agent's own text, which must not end the header.
        if (value := fill_if_whole(template, fields)) is not None and value.isascii() and value.isprintable():
            headers[name] = value.strip()
    value = fill(reply.reply, fields)
    if value is None or isinstance(value, str | bytes):
        body = value.encode() if isinstance(value, str) else value or b""
    else:
        body = _as_xml(value).encode() if profile.format == "xml" else msgspec.json.encode(value)
    return Response(reply.status or usual_status, body, headers)


def respond_with_error(profile: Profile, name: str, status: int, message: str, fields: Payload) -> Response:
    reply = profile.errors.get(name) or profile.errors.get(str(status)) or profile.errors.get("other")
    if reply is None:
        return Response.error(status, message)
    return respond(profile, reply, fields | {"error": {"status": status, "message": message}}, status)


def _as_xml(value: Any) -> str:
    if not isinstance(value, dict):
        return escape(as_text(value))
    elements = (
        (name, each) for name, inner in value.items() for each in (inner if isinstance(inner, list) else [inner])
    )
    return "".join(f"<{name}>{_as_xml(inner)}</{name}>" for name, inner in elements if inner is not None)
