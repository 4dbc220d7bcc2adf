"""A route is declared once, and both the app and its OpenAPI description are made from that."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from starlette.requests import Request

from indoubt.server.service import Service
from indoubt.server.tokens import Role, Token

SMALL_BODY_BYTES = 128 * 1024

# Where the token is: in a header, a session, the URL, or the form for signing in. A browser sends a cookie or Basic
# credentials unasked, so only pages, whose forms are signed, take them.
AuthScheme = Literal["api", "page", "ping", "form"]

API_ROLES: tuple[Role, ...] = ("worker", "scheduler", "reader", "admin")
WORKERS: tuple[Role, ...] = ("worker", "admin")
READERS: tuple[Role, ...] = ("reader", "admin")
ADMINS: tuple[Role, ...] = ("admin",)


class RequestContext(Struct, gc=False):
    service: Service
    token: Token
    secret: str
    request: Request


class Route(NamedTuple):
    methods: list[str]
    path: str
    roles: tuple[Role, ...]
    handler: Callable[..., Any]
    auth_scheme: AuthScheme
    most_bytes: int
    given: Any  # the type of the handler's second argument: a query for GET, and else a body
    reply: Any
    is_async: bool  # such a handler writes through the service, which checks the token again

    @property
    def is_page(self) -> bool:
        return self.auth_scheme in ("page", "form")

    @property
    def description(self) -> str:
        return inspect.getdoc(self.handler) or self.given.__doc__ or ""


class Routes(list[Route]):
    def add[Handler: Callable[..., Any]](
        self, line: str, roles: tuple[Role, ...], *, auth_scheme: AuthScheme = "api", most_bytes: int = SMALL_BODY_BYTES
    ) -> Callable[[Handler], Handler]:
        """A handler that is not async runs in a thread."""

        def declare(handler: Handler) -> Handler:
            *methods, path = line.split()
            types, is_async = typing.get_type_hints(handler), inspect.iscoroutinefunction(handler)
            given, reply = types.get("given"), types["return"]
            self.append(Route(methods, path, roles, handler, auth_scheme, most_bytes, given, reply, is_async))
            return handler

        return declare
