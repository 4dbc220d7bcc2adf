"""What is known of one vendor's API. Each is a TOML file in `profiles`, and docs/profiles.md gives the format."""

import functools
import re
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from indoubt.tester.contract.routes import SAFE_METHODS, match_route

FOLDER = Path(__file__).with_name("profiles")

_REFERENCE = re.compile(r"\{@(\w+)\}")
_WILD_PART = re.compile(r"\{(_\w*)\+?\}")


class Reply(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    status: int | None = None
    reply: Any = None
    headers: dict[str, str] = {}


class Batch(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    entries: str  # the request's field that holds them
    reply: Any  # from `done` and `failed`, each in the shape of that field


class Operation(Reply, frozen=True, kw_only=True):
    """One route. Its `address` names the object that it makes, changes or shows, and is by default its path."""

    does: Literal["read", "list", "create", "change", "put", "delete"]
    name: str | None = None
    kind: str | None = None
    address: str | None = None
    identity: list[str] = []
    id: str = "{new.hex}"
    sets: dict[str, Any] = {}
    repeat: str | None = None  # "again", or the error that it gets
    once: str | None = None  # for a create: what it uses up, so that a second gets the error in `repeat`
    repeat_is_refused_if: str | None = None
    repeat_is_refused_unless: str | None = None
    missing: str | None = None
    key: str | None = None
    key_if: dict[str, str] = {}
    mail: str | None = None
    is_file: bool = False
    filters: dict[str, str] = {}
    search: str | None = None
    oldest_first: bool = False  # whatever the profile's paging says
    batch: Batch | None = None

    @property
    def is_write(self) -> bool:
        return self.does not in ("read", "list")


class Keys(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: str
    header: str | None = None
    methods: tuple[str, ...] = ("POST",)
    lifetime: str | None = None
    compares_payload: bool = True
    saves_errors: list[int] = []
    replay_headers: dict[str, str] = {}


class Paging(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    size: list[str] = []
    usual_size: int = 100
    largest_size: int = 1000
    after: str | None = None
    offset: list[str] = []
    page: str | None = None
    first_page: int = 1
    newest_first: bool = False
    search_ignores: list[str] = []
    search_excludes: list[str] = []
    search_lag: str | None = None  # how long a search may take to find what is new


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    source: str
    hosts: list[str] = []
    path_prefix: str = ""
    known_by: dict[str, str] = {}
    variables: dict[str, str] = {}
    action: str | None = None
    path_from_host: str | None = None
    method: str | None = None
    format: Literal["json", "xml"] = "json"
    headers: dict[str, str] = {}
    engine: Literal["dynamodb", "sqs"] | None = None
    unsupported: list[str] = []
    keys: Keys
    paging: Paging = Paging()
    errors: dict[str, Reply] = {}
    objects: dict[str, Any] = {}
    routes: dict[str, Operation] = {}

    def find(self, method: str, path: str) -> tuple[str, Operation, dict[str, str]] | None:
        """The route, with its nameless parts spelt out; its operation; and the other parts."""
        for route, operation in self.routes.items():
            if (parts := match_route(route, method, path)) is not None:
                named = {name: value for name, value in parts.items() if not name.startswith("_")}
                return _WILD_PART.sub(lambda part: parts[part[1]], route), operation, named
        return None

    def operation_for(self, route: str) -> Operation | None:
        """For a route as a contract has it."""
        method, _, path = route.partition(" ")
        found = self.find(self.method or method, path)
        return found and found[1]

    def has_host(self, host: str) -> bool:
        return any(fnmatchcase(host, pattern) for pattern in self.hosts)


@functools.cache
def all_profiles() -> dict[str, Profile]:
    """Those with a path prefix come first, since they share their host with another."""
    profiles = {path.stem: read_profile(path.read_text(encoding="utf-8")) for path in sorted(FOLDER.glob("*.toml"))}
    return dict(sorted(profiles.items(), key=lambda entry: not entry[1].path_prefix))


def profiles_for_host(host: str | None) -> list[Profile]:
    return [profile for profile in all_profiles().values() if profile.has_host(host)] if host else []


def read_profile(text: str) -> Profile:
    tables = tomllib.loads(text)
    tables = _with_objects(tables, tables.get("objects", {}))
    for route, operation in tables.get("routes", {}).items():
        operation.setdefault("does", "read" if route.partition(" ")[0] in SAFE_METHODS else "create")
    return most_literal_first(msgspec.convert(tables, Profile))


def most_literal_first(profile: Profile) -> Profile:
    routes = sorted(profile.routes.items(), key=lambda entry: ("{_" in entry[0], "+}" in entry[0], entry[0].count("{")))
    return msgspec.structs.replace(profile, routes=dict(routes))


def _with_objects(value: Any, objects: dict[str, Any]) -> Any:
    """`"{@user}"` stands for that object's template, and `"@" = "user"` in a table for its fields."""
    if isinstance(value, dict):
        base = _with_objects(objects[value["@"]], objects) if "@" in value else {}
        return base | {name: _with_objects(inner, objects) for name, inner in value.items() if name != "@"}
    if isinstance(value, list):
        return [_with_objects(inner, objects) for inner in value]
    if isinstance(value, str) and (reference := _REFERENCE.fullmatch(value)):
        return _with_objects(objects[reference[1]], objects)
    return value
