"""How a service says no inside a 200, as far as the contract's own reply for a write shows that it does."""

import re

from indoubt.tester.net.http_server import Response

_FLAG = re.compile(r"ok|success|succeeded|accepted", re.IGNORECASE)
_STATUS_WORD = re.compile(r"ok|success", re.IGNORECASE)
_LIST_OF_ERRORS = re.compile(r"(user_?)?errors|failed|failures|rejected", re.IGNORECASE)
_MESSAGE = "the request was refused"


def refusal_like(reply: object) -> Response | None:
    body = _refused(reply)
    return None if body is None else Response.json(200, body)


def _refused(reply: object) -> dict[str, object] | None:
    if not isinstance(reply, dict):
        return None
    refused: dict[str, object] = {}
    for name, value in reply.items():
        if value is True and _FLAG.fullmatch(name):
            refused |= {name: False, "error": _MESSAGE}
        elif name == "status" and isinstance(value, str) and _STATUS_WORD.fullmatch(value):
            refused |= {name: "error", "error": _MESSAGE}
        elif value == [] and _LIST_OF_ERRORS.fullmatch(name):
            refused[name] = [{"message": _MESSAGE}]
    if refused:
        return refused
    # A GraphQL mutation says so inside its own result.
    data = reply.get("data")
    results = {name: _refused(result) for name, result in data.items()} if isinstance(data, dict) else {}
    return {"data": results} if any(results.values()) else None
