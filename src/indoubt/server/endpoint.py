"""One route as an ASGI app: who is asking, may they, what do they ask, and the answer. In that order."""

import asyncio
import base64
import logging
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from indoubt.common.inputs import InputError
from indoubt.ledger.protocol import Problem
from indoubt.server.log import log_now_and_then
from indoubt.server.pages import error_page
from indoubt.server.refusals import RefusedError, out_of_scope
from indoubt.server.routes import RequestContext, Route
from indoubt.server.service import Service
from indoubt.server.sessions import COOKIE
from indoubt.server.tokens import Token
from indoubt.store.base import StoreError

BODY_SECONDS = 60

_BASIC = 'Basic realm="indoubt: any name, and a token as the password"'
_MAKE_ONE = "Make another with: indoubt token create NAME --role"
_IS_TRUSTED = "indoubt.is_trusted"  # with the name of the database
_MISTAKES = (ValueError, InputError, msgspec.DecodeError, RecursionError)


class Endpoint:
    def __init__(self, service: Service, route: Route) -> None:
        self._service, self._route = service, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._answer(request)
        except ClientDisconnect:
            return
        except RefusedError as refusal:
            response = self._refuse(refusal, request)
        except StoreError as error:
            self._service.health.is_suspect = True
            log_now_and_then(logging.ERROR, str(error))
            cause = str(error) if scope.get(_IS_TRUSTED) else "the server cannot use its database"
            response = self._refuse(RefusedError(503, "UNAVAILABLE", cause), request)
        except _MISTAKES as error:
            response = self._refuse(RefusedError(400, "BAD_REQUEST", str(error)[:500]), request)
        except KeyError, IndexError:  # our fault, and no missing record
            raise
        except LookupError as error:
            response = self._refuse(RefusedError(404, "NOT_FOUND", str(error)), request)
        self._service.answers[self._route.path, response.status_code] += 1
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        route, given = self._route, []
        if route.auth_scheme == "form":
            given = [await self._read(request)]
        secret, is_session = (given[0].token.strip(), False) if given else self._secret(request)
        token = await self._authorise(request, secret, is_session)
        request.scope[_IS_TRUSTED] = route.auth_scheme != "ping"
        if route.given is not None and not given:
            given = [await self._read(request)]
        arguments = [RequestContext(self._service, token, secret, request), *given]
        reply = await (route.handler(*arguments) if route.is_async else asyncio.to_thread(route.handler, *arguments))
        return reply if isinstance(reply, Response) else as_json(reply)

    async def _authorise(self, request: Request, secret: str, is_session: bool) -> Token:
        route, is_in_url = self._route, self._route.auth_scheme == "ping"
        address = (request.scope.get("client") or ("",))[0]
        token = await self._service.identify(secret, address, may_recall=route.is_async, is_session=is_session)
        if route.is_async and token.role not in route.roles:  # what is remembered of it may be out of date
            token = await self._service.identify(secret, address, may_recall=False, is_session=is_session)
        if token.is_unused_worker and (is_in_url or "worker" in route.roles):
            token = await self._service.settle_use(token, is_in_url=is_in_url)
        if token.role in route.roles:
            return token
        if is_in_url:
            raise out_of_scope(f"a URL may hold only a token that can do nothing but ping. {_MAKE_ONE} ping --job JOB")
        if token.role == "ping":
            raise out_of_scope(f"this token is for a URL, and can only ping. {_MAKE_ONE} {route.roles[0]}")
        raise out_of_scope(f"this needs the role {' or '.join(route.roles)}, and the token's is {token.role}")

    def _secret(self, request: Request) -> tuple[str, bool]:
        """With whether it is a session's."""
        if self._route.auth_scheme == "ping":
            return str(request.path_params["rest"].partition("/")[0]), False
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return credentials.strip(), False
        if self._route.auth_scheme != "page":
            return "", False
        if scheme.lower() == "basic" and not _is_browser(request):
            name, _, password = base64.b64decode(credentials).decode().partition(":")
            return (password or name).strip(), False
        return request.cookies.get(COOKIE, ""), True

    async def _read(self, request: Request) -> Any:
        return self._decode(request, await self._body(request) if request.method == "POST" else b"")

    async def _body(self, request: Request) -> bytes:
        most, parts, size = self._route.most_bytes, [], 0
        if int(request.headers.get("content-length", 0)) <= most:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    async for part in request.stream():
                        parts.append(part)
                        if (size := size + len(part)) > most:
                            break
                    else:
                        return b"".join(parts)
            except TimeoutError:
                raise RefusedError(408, "TOO_SLOW", f"the body took over {BODY_SECONDS} seconds") from None
        raise RefusedError(413, "TOO_LARGE", f"the body is larger than the limit of {most // 1024:,} KiB")

    def _decode(self, request: Request, body: bytes) -> object:
        route = self._route
        if route.given is bytes:
            return body
        if request.method == "POST" and route.auth_scheme == "api":
            return msgspec.json.decode(body, type=route.given)
        pairs = parse_qsl((body or request.scope["query_string"]).decode(), max_num_fields=50)
        return msgspec.convert(dict(pairs), route.given, strict=False)

    def _refuse(self, refusal: RefusedError, request: Request) -> Response:
        if self._route.is_page:
            response = error_page(refusal, request)
        else:
            response = as_json(Problem(refusal.code, str(refusal).encode(errors="replace").decode()), refusal.status)
        if refusal.status == 401 and self._route.auth_scheme != "ping":
            takes_basic = self._route.auth_scheme == "page" and not _is_browser(request)
            response.headers["WWW-Authenticate"] = _BASIC if takes_basic else "Bearer"
        if refusal.status == 429:
            response.headers["Retry-After"] = "1"
        return response


def _is_browser(request: Request) -> bool:
    """One would keep Basic credentials until it is closed, so nobody could sign out."""
    return "text/html" in request.headers.get("accept", "")


def as_json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
