"""The tokens that a worker has fetched. One that has expired gets 401 from then on."""

import re

from indoubt.tester.net.http_server import Request, Response

_TOKEN = re.compile(rb'"(?:access_?|id_?|auth_?|session_?)?token"\s*:\s*"([^"\\]+)"', re.IGNORECASE)
_MAX_REPLY_BYTES = 16 * 1024


class Tokens:
    """One service may hand out the tokens of another."""

    def __init__(self) -> None:
        self._fetched: set[str] = set()
        self._expired: set[str] = set()

    def hand_out(self, request: Request, response: Response) -> None:
        """Note the tokens in a reply, and put a new one in the place of one that has expired."""
        if response.status < 300 and len(response.body) < _MAX_REPLY_BYTES and not self.sent_with(request):
            for token in _TOKEN.findall(response.body):
                fresh = token
                while fresh.decode(errors="replace") in self._expired:  # a template gives the same one every time
                    fresh += b"2"
                response.body = response.body.replace(b'"%s"' % token, b'"%s"' % fresh)
                self._fetched.add(fresh.decode(errors="replace"))

    def sent_with(self, request: Request) -> str | None:
        """A request for a token may carry the old one, and is then no use of it."""
        if not self._fetched or re.search("token|auth|login|session", request.path, re.IGNORECASE):
            return None
        values = (value for name, value in request.headers.items() if "auth" in name or "token" in name)
        return next((word for value in values if (word := value.rpartition(" ")[2]) in self._fetched), None)

    def expire(self, request: Request) -> None:
        self._expired.add(self.sent_with(request) or "")

    def has_expired(self, request: Request) -> bool:
        return self.sent_with(request) in self._expired
