"""Which profile a service has: the one that the contract names, or that of its host or of the SDK that calls it."""

import functools
import os
from pathlib import Path

from indoubt.tester.boundaries.http.openapi import read_openapi
from indoubt.tester.boundaries.http.profile import Profile, all_profiles, profiles_for_host
from indoubt.tester.boundaries.http.table import NO_PROFILE, Service
from indoubt.tester.net.http_server import Request

# No profile's SDK is one of these, so most checks need never read the profiles.
_PLAIN_CLIENTS = ("Python-urllib/", "python-httpx", "python-requests/", "curl/", "node")


def possible_profiles(service: Service) -> list[Profile]:
    if service.upstream is not None or service.profile == NO_PROFILE:
        return []
    if service.openapi is not None:
        changed = os.path.getmtime(service.openapi) if os.path.exists(service.openapi) else None
        return [_read_openapi(service.openapi, changed)]
    return [all_profiles()[service.profile]] if service.profile else profiles_for_host(service.host)


def profile_for_request(service: Service, request: Request) -> Profile | None:
    profiles = possible_profiles(service)
    may_be_sdk = not request.headers.get("user-agent", "node").startswith(_PLAIN_CLIENTS)
    if not profiles and may_be_sdk and service.upstream is None and service.profile is None:
        profiles = [
            profile
            for profile in all_profiles().values()
            if any(part in request.headers.get(header, "") for header, part in profile.known_by.items())
        ]
    return next((profile for profile in profiles if request.path.startswith(profile.path_prefix)), None)


@functools.lru_cache(maxsize=16)
def _read_openapi(path: str, changed: float | None) -> Profile:
    return read_openapi(Path(path))
