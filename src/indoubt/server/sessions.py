"""Who is signed in to the status page. A cookie holds no token, and is worth nothing once its session has ended."""

import secrets

from indoubt.ledger.backend import LocalBackend
from indoubt.server.tokens import Token, digest_of
from indoubt.store.documents import Space
from indoubt.watch.operations import Put

COOKIE = "indoubt_session"
SESSION_SECONDS = 12 * 3600

_SESSIONS: Space[object] = Space("session", str)  # the digest of its token, or nothing after a sign-out


def begin_session(backend: LocalBackend, token: Token) -> str:
    """Returns its cookie."""
    now = int(backend.now())
    backend.store.delete(_SESSIONS.name, "", f"{now:012}")
    cookie = f"{now + SESSION_SECONDS:012}.{secrets.token_hex(32)}"
    backend.perform(Put(_SESSIONS, _key_of(cookie), token.digest))
    return cookie


def find_session(backend: LocalBackend, cookie: str) -> str | None:
    """The digest of its token."""
    if not cookie[:12].isdecimal() or int(cookie[:12]) < backend.now():
        return None
    return str(_SESSIONS.read(backend.store, _key_of(cookie))[1] or "") or None


def end_session(backend: LocalBackend, cookie: str) -> None:
    if find_session(backend, cookie) is not None:
        backend.perform(Put(_SESSIONS, _key_of(cookie), ""))


def _key_of(cookie: str) -> str:
    """By when it expires, so that the old ones are one range."""
    return f"{cookie[:12]} {digest_of(cookie)}"
