"""The OpenAPI description, from the routes' own declarations."""

from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.responses import Response

from indoubt import __version__
from indoubt.ledger.protocol import Problem
from indoubt.server.routes import Route

_PING_PATHS = ["/ping/{token}", "/ping/{token}/{job_or_signal}", "/ping/{token}/{job}/{signal}"]
_SECURITY: dict[str, list[dict[str, list[str]]]] = {
    "api": [{"token": []}],
    "page": [{"browser": []}],
    "ping": [],
    "form": [],
}
_TEXT = {"type": "string"}


def describe_api(routes: list[Route]) -> dict[str, Any]:
    shapes = [Problem, *(shape for route in routes for shape in (route.given, route.reply) if _has_schema(shape))]
    found, components = msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(shapes, found, strict=True))
    health = {
        "summary": "Answers OK while the server can audit, and else 503.",
        "responses": {"200": {"description": "OK"}},
    }
    paths: dict[str, dict[str, Any]] = {"/health": {"get": health}}
    for route in routes:
        for path in _PING_PATHS if route.auth_scheme == "ping" else [route.path]:
            for method in route.methods:
                paths.setdefault(path, {})[method.lower()] = _operation(route, method, path, schemas, components)
    security = {"token": {"type": "http", "scheme": "bearer"}, "browser": {"type": "http", "scheme": "basic"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "indoubt", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": security},
    }


def _has_schema(shape: object) -> bool:
    return shape not in (None, bytes, Response)


def _operation(route: Route, method: str, path: str, schemas: dict[Any, Any], named: dict[str, Any]) -> dict[str, Any]:
    success: dict[str, Any] = {"description": "Done, and durable if it was a write."}
    refusal: dict[str, Any] = {
        "description": "400, 401, 403, 404, 408, 409 or 413; or 429 or 503, which may be sent again."
    }
    if _has_schema(route.reply):
        success["content"] = {"application/json": {"schema": schemas[route.reply]}}
    if not route.is_page:
        refusal["content"] = {"application/json": {"schema": schemas[Problem]}}
    operation = {
        "summary": route.description,
        "description": f"Roles: {', '.join(route.roles)}.",
        "security": _SECURITY[route.auth_scheme],
        "parameters": list(_parameters(route, method, path, named)),
        "responses": {"303" if route.is_page and method == "POST" else "200": success, "default": refusal},
    }
    if method == "POST":
        kind = {"api": "application/json", "ping": "text/plain"}.get(
            route.auth_scheme, "application/x-www-form-urlencoded"
        )
        content = {kind: {"schema": schemas.get(route.given, _TEXT)}}
        operation["requestBody"] = {"required": route.auth_scheme != "ping", "content": content}
    return operation


def _parameters(route: Route, method: str, path: str, named: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if route.auth_scheme == "ping":
        yield from (
            {"name": part[1:-1], "in": "path", "required": True, "schema": _TEXT} for part in path.split("/")[2:]
        )
        yield from ({"name": name, "in": "query", "schema": _TEXT} for name in ("rid", "generation"))
    elif method == "GET" and route.given is not None:
        query = named[route.given.__name__]
        for name, schema in query["properties"].items():
            yield {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
