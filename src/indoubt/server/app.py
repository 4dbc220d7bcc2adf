"""The app, and uvicorn around it."""

import re
import socket
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from indoubt.ledger.protocol import Problem
from indoubt.server import effect_routes, metrics, page, read_routes, watch_routes
from indoubt.server.endpoint import Endpoint, as_json
from indoubt.server.monitor import Monitor
from indoubt.server.openapi import describe_api
from indoubt.server.routes import EVERYONE, RequestContext, Routes
from indoubt.server.service import Service

MAX_HEAD_BYTES = 64 * 1024

# They are tried in order, so the busiest come first.
ROUTES = Routes([*watch_routes.routes, *effect_routes.routes, *read_routes.routes, *page.routes, *metrics.routes])


@ROUTES.add("GET /openapi.json", EVERYONE)
def openapi(context: RequestContext) -> dict[str, Any]:
    """This description."""
    return describe_api(ROUTES)


def make_app(service: Service, monitor: Monitor) -> Starlette:
    async def health(_: Request) -> Response:
        return Response(b"OK", media_type="text/plain")

    async def no_route(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return as_json(Problem("NO_ROUTE", f"{error.detail}; /openapi.json lists the routes"), error.status_code)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        monitor.start()
        yield
        monitor.stop()

    routes = [routing.Route(route.path, Endpoint(service, route), methods=route.methods) for route in ROUTES]
    handlers = {HTTPException: no_route}
    app = Starlette(routes=[routing.Route("/health", health), *routes], exception_handlers=handlers, lifespan=lifespan)
    app.router.redirect_slashes = False  # curl takes a redirect for success
    return app


class _BoundedProtocol(HttpToolsProtocol):
    """httptools keeps a request's head in memory however long it grows."""

    _head_bytes: int | None = 0

    def connection_made(self, transport: Any) -> None:
        # asyncio's own loop leaves it off for a socket made as ours is, and each reply would wait 40 ms.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().connection_made(transport)

    def data_received(self, data: bytes | memoryview) -> None:
        data = bytes(data)
        if len(data) > MAX_HEAD_BYTES and self._head_bytes is not None:
            for part in (data[:MAX_HEAD_BYTES], data[MAX_HEAD_BYTES:]):
                if not self.transport.is_closing():
                    self.data_received(part)
            return
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if b"pgrade:" in data:  # on an offer of HTTP/2, as from `curl --http2`, httptools drops the body
                head, *rest = data.partition(b"\r\n\r\n")
                data = b"".join([re.sub(rb"(?i)\nupgrade:", b"\nDeclined-Upgrade:", head), *rest])
        super().data_received(data)
        if (self._head_bytes or 0) >= MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's head is larger than the limit of {MAX_HEAD_BYTES // 1024} KiB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


def configure(app: Starlette, certificate: str | None, key: str | None) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=_BoundedProtocol,
        ws="none",
        access_log=False,  # a ping's path holds its token
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=10,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    config.load()
    if config.ssl is not None:
        config.ssl.minimum_version = ssl.TLSVersion.TLSv1_2
    return config


def run(config: uvicorn.Config, listener: socket.socket) -> None:
    sys.setswitchinterval(0.0001)  # or the thread that commits waits 5 ms for the busy loop at every statement
    uvicorn.Server(config).run([listener])
