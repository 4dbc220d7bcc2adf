"""A request as its vendor means it: with its action or bucket in its path, and its encoded parts read."""

import base64
import re
from dataclasses import replace

from indoubt.tester.boundaries.http.profile import Operation, Profile
from indoubt.tester.boundaries.mail_payload import read_mail
from indoubt.tester.boundaries.payload import MISSING, Payload, field_value, read_form, read_payload
from indoubt.tester.boundaries.templates import fill
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Request

_MAIL_HEADERS = ("from", "to", "subject", "message-id")


def as_meant(profile: Profile, request: Request) -> Request:
    path = request.path
    if profile.action is not None:
        action = fill(profile.action, read_payload(request) | {"header": request.headers})
        path = f"/{str(action).rpartition('.')[2]}" if action else path
    if profile.path_from_host and (prefix := re.match(profile.path_from_host, request.headers.get("host", ""))):
        path = f"/{prefix[1]}{path}"
    body = _unchunked(request.body) if "aws-chunked" in request.headers.get("content-encoding", "") else request.body
    return replace(request, method=profile.method or request.method, target=f"{path}?{request.query}", body=body)


def payload_for(profile: Profile, operation: Operation, request: Request) -> Payload:
    if operation.is_file:
        payload = read_form(request.query) | {"body": request.body.decode(errors="backslashreplace")}
    else:
        payload = read_payload(request)
    for name in profile.unsupported:
        if field_value(payload | {"header": request.headers}, name) is not MISSING:
            raise UnservedError(f"the {profile.name} stand-in does not serve a request with {name}")
    if operation.mail is not None and isinstance(encoded := field_value(payload, operation.mail), str):
        try:
            content = base64.b64decode(f"{encoded}==", altchars=b"-_")
        except ValueError:
            raise UnservedError(f"the agent sent {profile.name} a {operation.mail} that is not base64") from None
        outermost = operation.mail if operation.mail in payload else operation.mail.partition(".")[0]
        payload = {name: payload[name] for name in payload if name != outermost} | read_mail(content, _MAIL_HEADERS)
    return payload


def _unchunked(body: bytes) -> bytes:
    """AWS frames an upload a second time, inside HTTP's own framing, to add checksums."""
    parts, at = [], 0
    while (head := re.compile(rb"([0-9a-fA-F]{1,8})[^\r]*\r\n").match(body, at)) and (size := int(head[1], 16)):
        parts.append(body[head.end() : head.end() + size])
        at = head.end() + size + 2
    return b"".join(parts)
