"""`[effects]`, from the writes of one run."""

import re
from collections.abc import Collection
from typing import Any

from indoubt.history.events import HttpRequest, Outbound
from indoubt.tester.boundaries.learning import ObservedWrite
from indoubt.tester.boundaries.payload import Payload, digest, field_text
from indoubt.tester.boundaries.registry import BY_TABLE
from indoubt.tester.drafting.learning import Discovery

_IDENTIFIES = re.compile(
    r"(^|[_.])(order|charge|payment_intent|invoice|ticket|reference|customer|to|email|channel)(_id|Id)?$"
)
_IS_AN_ID = re.compile(r"(?<![rR]equest)(?<![tT]race)(?<![cC]all)(?<![cC]lient)(_id|Id)$")
_MAX_IDENTITY_CHARS = 200

Place = tuple[str, str]  # a service and a route


def writes_by_place(seen: Discovery) -> dict[Place, list[ObservedWrite]]:
    places: dict[Place, list[ObservedWrite]] = {}
    for write in seen.outcome.observations.writes:
        if write.event.role == "write" and write.event.route not in seen.outcome.observations.relays:
            places.setdefault((write.event.service, write.event.route), []).append(write)
    return places


def draft_effects(seen: Discovery, unstable: Collection[tuple[Place, str]]) -> dict[str, dict[str, Any]]:
    """`unstable` are the fields that are known to differ from one run to the next."""
    effects: dict[str, dict[str, Any]] = {}
    for place, writes in writes_by_place(seen).items():
        first, (service, route) = writes[0], place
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
        tells_apart = first.is_repeatable or len(values) == len({digest(each.fields) for each in writes})
        if names and tells_apart and set(unstable).isdisjoint(names):
            return names
    return []


def _payload(event: Outbound) -> Payload:
    return event.payload if isinstance(event.payload, dict) else {}


def _is_short(payload: Payload, name: str) -> bool:
    return 0 < len(field_text(payload, name) or "") <= _MAX_IDENTITY_CHARS
