"""One route as an ASGI app: who is asking, may they, what do they ask, and the answer. In that order."""

import asyncio
import base64
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from indoubt.common.inputs import InputError
from indoubt.ledger.protocol import Problem
from indoubt.server.page import error_page
from indoubt.server.refusals import RefusedError, out_of_scope
from indoubt.server.routes import RequestContext, Route
from indoubt.server.service import Service
from indoubt.store.base import StoreError

BODY_SECONDS = 60

_CHALLENGES = {"page": 'Basic realm="indoubt: any name, and a token as the password"', "api": "Bearer"}
_MISTAKES = (ValueError, InputError, msgspec.DecodeError, RecursionError)


class Endpoint:
    def __init__(self, service: Service, route: Route) -> None:
        self._service, self._route = service, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            return
        except RefusedError as refusal:
            response = self._refuse(refusal)
        except StoreError as error:
            response = self._refuse(RefusedError(503, "UNAVAILABLE", str(error)))
        except _MISTAKES as error:
            response = self._refuse(RefusedError(400, "BAD_REQUEST", str(error)[:500]))
        except KeyError, IndexError:  # our fault, and no missing record
            raise
        except LookupError as error:
            response = self._refuse(RefusedError(404, "NOT_FOUND", str(error)))
        self._service.answers[self._route.path, response.status_code] += 1
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        route = self._route
        secret = self._secret(request)
        token = await self._service.identify(secret, may_recall=route.is_async)
        if token.role not in route.roles:
            raise out_of_scope(f"this needs the role {' or '.join(route.roles)}, and the token's is {token.role}")
        arguments: list[Any] = [RequestContext(self._service, token, secret, request)]
        if route.given is not None:
            arguments.append(self._decode(request, await self._body(request) if request.method == "POST" else b""))
        reply = await (route.handler(*arguments) if route.is_async else asyncio.to_thread(route.handler, *arguments))
        return reply if isinstance(reply, Response) else as_json(reply)

    def _secret(self, request: Request) -> str:
        if self._route.auth_scheme == "ping":
            return str(request.path_params["rest"].partition("/")[0])
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic" and self._route.auth_scheme == "page":
            name, _, password = base64.b64decode(credentials).decode().partition(":")
            return (password or name).strip()
        return credentials.strip() if scheme.lower() == "bearer" else ""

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

    def _refuse(self, refusal: RefusedError) -> Response:
        if self._route.auth_scheme == "page":
            response = error_page(refusal)
        else:
            response = as_json(Problem(refusal.code, str(refusal).encode(errors="replace").decode()), refusal.status)
        if refusal.status == 401 and self._route.auth_scheme in _CHALLENGES:
            response.headers["WWW-Authenticate"] = _CHALLENGES[self._route.auth_scheme]
        return response


def as_json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
