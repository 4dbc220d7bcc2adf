"""The app, and uvicorn around it."""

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

from indoubt.ledger.protocol import Problem
from indoubt.server import effect_routes, metrics, page_routes, read_routes, watch_routes
from indoubt.server.connections import IDLE_SECONDS, bounded_protocol, find_room
from indoubt.server.endpoint import Endpoint, as_json
from indoubt.server.monitor import Monitor
from indoubt.server.openapi import describe_api
from indoubt.server.routes import API_ROLES, RequestContext, Routes
from indoubt.server.service import Service

# They are tried in order, so the busiest come first.
ROUTES = Routes(
    [*watch_routes.routes, *effect_routes.routes, *read_routes.routes, *page_routes.routes, *metrics.routes]
)


@ROUTES.add("GET /openapi.json", API_ROLES)
def openapi(context: RequestContext) -> dict[str, Any]:
    """This description."""
    return describe_api(ROUTES)


def make_app(service: Service, monitor: Monitor) -> Starlette:
    async def health(_: Request) -> Response:
        if not service.health.is_well:
            return Response(b"UNAVAILABLE", 503, media_type="text/plain")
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


def configure(app: Starlette, certificate: str | None, key: str | None) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=bounded_protocol(find_room()),
        ws="none",
        access_log=False,  # a ping's path holds its token
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=int(IDLE_SECONDS),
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
