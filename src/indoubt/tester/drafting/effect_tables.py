"""`[effects]`, from the writes of one run."""

import re
from collections.abc import Collection
from typing import Any

from indoubt.history.events import HttpRequest, Outbound, RowWrite
from indoubt.tester.boundaries.learning import ObservedWrite
from indoubt.tester.boundaries.payload import Payload, digest, field_text
from indoubt.tester.boundaries.registry import BY_TABLE
from indoubt.tester.drafting.data_tables import sort_tables
from indoubt.tester.drafting.learning import Discovery

_IDENTIFIES = re.compile(
    r"(^|[_.])(order|charge|payment_intent|invoice|ticket|reference|customer|to|email|channel)(_id|Id)?$"
)
_IS_AN_ID = re.compile(r"(?<![rR]equest)(?<![tT]race)(?<![cC]all)(?<![cC]lient)(_id|Id)$")
_MAX_IDENTITY_CHARS = 200

Place = tuple[str, str]  # a service and a route


def place_of(event: Outbound) -> Place:
    """A table is the same effect in whichever database it is."""
    return "" if isinstance(event, RowWrite) else event.service, event.route


def writes_by_place(seen: Discovery) -> dict[Place, list[ObservedWrite]]:
    places: dict[Place, list[ObservedWrite]] = {}
    for write in seen.outcome.observations.writes:
        is_effect = write.event.role == "write" or isinstance(write.event, RowWrite)
        if is_effect and write.event.route not in seen.outcome.observations.relays:
            places.setdefault(place_of(write.event), []).append(write)
    return places


def draft_effects(seen: Discovery, unstable: Collection[tuple[Place, str]]) -> dict[str, dict[str, Any]]:
    """`unstable` are the fields that are known to differ from one run to the next."""
    effects: dict[str, dict[str, Any]] = {}
    for place, writes in writes_by_place(seen).items():
        first, (service, route) = writes[0], place
        if isinstance(first.event, RowWrite):
            continue
        effect: dict[str, Any] = {"service": service}
        if key := BY_TABLE[seen.contract.owners[service]].EFFECT_KEY:
            effect[key] = route
        if identity := _identity(writes, [name for at, name in unstable if at == place]):
            effect["identity"] = identity
        if any(write.unconfirmed_key for write in writes):
            effect["unconfirmed_key"] = True
        lookup = f"GET {route.partition(' ')[2]}"
        is_looked_up = any(isinstance(event, HttpRequest) and event.route == lookup for event in seen.outcome.events)
        if is_looked_up and route.startswith("POST") and service not in seen.outcome.observations.profiles:
            effect["lookup"] = lookup
        words = re.findall(r"[A-Za-z]\w*", re.sub(r"\{\w+\+?\}|\.json$", "", route.rpartition(" ")[2]))
        name = first.name or ["write", *words][-1]
        effects[f"{name}{len(effects)}" if name in effects else name] = effect
    return effects


def draft_data(seen: Discovery, unstable: Collection[tuple[Place, str]], effects: dict[str, Any]) -> list[str]:
    """Adds the tables that are effects, and returns those that are state."""
    tables, state = sort_tables(seen.outcome.observations, has_other_effects=bool(effects))
    inserts = writes_by_place(seen)
    for table in tables:
        effect: dict[str, Any] = {"redis_key" if table.is_redis else "table": table.route}
        if table.is_redis and len(seen.tables["redis"]) > 1:
            effect["service"] = next(iter(seen.tables["redis"]))
        place = "", table.route
        if place in inserts and (identity := _identity(inserts[place], [name for at, name in unstable if at == place])):
            effect["identity"] = identity
        name = "_".join(re.findall(r"[^\W_]+", table.route)) or "rows"
        effects[f"{name}{len(effects)}" if name in effects else name] = effect
    return state


def _identity(writes: list[ObservedWrite], unstable: list[str]) -> list[str]:
    """Two different messages to one channel are no duplicate, so the fields must tell the run's own writes apart."""
    first = writes[0]
    # A nameless part of the path may be a secret.
    parts = [name for name in re.findall(r"\{(\w+)\}", first.event.route) if not re.fullmatch(r"part\d+", name)]
    shallow = [name for name in first.fields if name.count(".") <= 2]
    choices = [[*parts, *filter(pattern.search, shallow)] for pattern in (_IDENTIFIES, _IS_AN_ID)]
    for choice in [first.identity] if first.name else choices:
        names = [
            name for name in dict.fromkeys(choice) if all(_is_short(_payload(each.event), name) for each in writes)
        ]
        values = {repr([field_text(_payload(each.event), name) for name in names]) for each in writes}
        # Two rows that are alike in one run are meant, where two requests that are alike may be a retry.
        different = len(writes) if isinstance(first.event, RowWrite) else len({digest(each.fields) for each in writes})
        tells_apart = first.is_repeatable or len(values) == different
        if names and tells_apart and set(unstable).isdisjoint(names):
            return names
    return []


def _payload(event: Outbound) -> Payload:
    return event.payload if isinstance(event.payload, dict) else {}


def _is_short(payload: Payload, name: str) -> bool:
    return 0 < len(field_text(payload, name) or "") <= _MAX_IDENTITY_CHARS
