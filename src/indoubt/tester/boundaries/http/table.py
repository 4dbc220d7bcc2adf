"""`[services.NAME]` in the contract."""

import re
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from indoubt.common.inputs import InputError, at, suggest
from indoubt.tester.boundaries.http.profile import all_profiles
from indoubt.tester.contract.model import Command, Host
from indoubt.tester.contract.routes import normalise_route
from indoubt.tester.contract.values import is_loopback, normalise_host

NO_PROFILE = "none"


class Upstream(Struct, frozen=True, kw_only=True):
    command: Command = None
    url: Annotated[str | None, Meta(examples=['"http://127.0.0.1:9000"'])] = None
    reset: Annotated[str | list[str] | None, Meta(examples=['"POST /reset"'])] = None
    list_effects: Command = None
    remote: bool = False


class Service(Struct, frozen=True, kw_only=True):
    env: Annotated[str | None, Meta(examples=['"SHOP_URL"'])] = None
    host: Host = None
    upstream: Upstream | None = None
    profile: Annotated[str | None, Meta(examples=['"stripe"'])] = None
    openapi: Annotated[str | None, Meta(examples=['"openapi.yaml"'])] = None
    key_header: Annotated[str | bool | None, Meta(examples=['"Idempotency-Key", or false'])] = None
    key_argument: Annotated[str | None, Meta(examples=['"idempotency_key"'])] = None
    existing: Annotated[dict[str, list[dict[str, Any]]], Meta(examples=['{ issue = [{ title = "Bug" }] }'])] = {}
    table_keys: Annotated[dict[str, list[str]], Meta(examples=['{ orders = ["order_id"] }'])] = {}
    reads: Annotated[list[str], Meta(examples=['["POST /oauth/token"]'])] = []
    replies: Annotated[dict[str, Any], Meta(examples=['{ "GET /orders/{order}" = { total = 40 } }'])] = {}


def normalise_service(service: Service, place: str, folder: Path) -> Service:
    if service.env is None and service.host is None:
        raise InputError(f'{place}.env: missing; add it, such as "SHOP_URL", or give the fixed host')
    if service.key_header is True or not re.fullmatch(r"[\w-]*", service.key_header or ""):
        raise InputError(f'{place}.key_header: expected the name of a header, like "Idempotency-Key", or false')
    profile = service.profile and service.profile.lower()
    if profile not in (None, NO_PROFILE) and profile not in all_profiles():
        raise InputError(f"{place}.profile: there is no {profile!r}; {suggest(profile, [*all_profiles(), NO_PROFILE])}")
    if sum(bool(each) for each in (profile, service.openapi, service.upstream)) > 1:
        raise InputError(f"{place}: give only one of profile, openapi and upstream")
    with at(f"{place}.host"):
        host = normalise_host(service.host)
    with at(f"{place}.reads"):
        reads = [normalise_route(route) for route in service.reads]
    with at(f"{place}.replies"):
        replies = {normalise_route(route): body for route, body in service.replies.items()}
    openapi = service.openapi and str(folder / service.openapi)
    upstream = service.upstream and _normalise_upstream(service.upstream, f"{place}.upstream")
    return replace(
        service, host=host, reads=reads, replies=replies, upstream=upstream, profile=profile, openapi=openapi
    )


def _normalise_upstream(upstream: Upstream, place: str) -> Upstream:
    if not upstream.command and not (upstream.url and upstream.reset):
        raise InputError(f"{place}: each run must start from nothing, so give a command, or a url and a reset")
    with at(f"{place}.url"):
        if upstream.url is not None and not re.match(r"https?://", upstream.url):
            raise ValueError("write it like http://127.0.0.1:9000")
        if upstream.url is not None and not upstream.remote and not is_loopback(upstream.url):
            raise ValueError("it is not on loopback. If it may take hundreds of repeated writes, add remote = true")
    with at(f"{place}.reset"):
        return replace(upstream, reset=normalise_route(upstream.reset)) if isinstance(upstream.reset, str) else upstream
