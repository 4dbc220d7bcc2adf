"""`[effects.NAME]`: which boundary and service each belongs to, and whether its keys make sense there."""

from msgspec.structs import replace

from indoubt.common.inputs import InputError, at, suggest
from indoubt.tester.boundaries.base import Boundary
from indoubt.tester.boundaries.data.proxy import ProxyBoundary
from indoubt.tester.boundaries.registry import BOUNDARIES, BY_TABLE
from indoubt.tester.contract.model import Contract, Effect, seconds


def normalise_effects(declared: dict[str, Effect], contract: Contract) -> dict[str, Effect]:
    effects = {}
    for name, effect in declared.items():
        place = f"effects.{name}"
        boundary = _boundary_of(effect, contract, place)
        _check_keys(effect, place, [other for other in declared if other != name])
        read = replace(boundary.read_effect(effect, place), service=_service(effect, boundary, contract, place))
        effects[name] = boundary.complete_effect(read, contract)
    _check_routes_differ(effects, contract)
    return effects


def _boundary_of(effect: Effect, contract: Contract, place: str) -> type[Boundary]:
    chosen = [each for each in BOUNDARIES if each.EFFECT_KEY and getattr(effect, each.EFFECT_KEY) is not None]
    if not chosen:
        services = [effect.service] if effect.service else list(contract.owners)
        if effect.service and effect.service not in contract.owners:
            hint = suggest(effect.service, list(contract.owners))
            raise InputError(f"{place}.service: no service is named {effect.service!r}; {hint}")
        owners = [BY_TABLE[contract.owners[name]] for name in services]
        owners = [owner for owner in owners if not issubclass(owner, ProxyBoundary)]
        chosen = owners if all(owner.EFFECT_KEY is None for owner in owners) else []
    if len(set(chosen)) != 1:
        others = "or else one of tool, function, table and redis_key"
        raise InputError(f'{place}.request: give it, such as "POST /refunds"; {others}')
    return chosen[0]


def _service(effect: Effect, boundary: type[Boundary], contract: Contract, place: str) -> str:
    names = list(contract.tables.get(boundary.TABLE, ())) if boundary.NAMES_SERVICES else [boundary.TABLE]
    if effect.table is not None and contract.owners.get(effect.service) == "postgres":
        return boundary.TABLE  # a table is the same effect in whichever database it is
    service = names[0] if not effect.service and len(names) == 1 else effect.service
    if service not in names:
        problem = f"no service is named {service!r}" if service else "missing"
        raise InputError(f"{place}.service: {problem}; {suggest(service, names)}")
    return service


def _check_keys(effect: Effect, place: str, others: list[str]) -> None:
    if effect.request is None and effect.key_header is not None:
        raise InputError(f"{place}.key_header: only a request has headers; name the key with key_argument")
    if effect.function is None and (effect.raises or not effect.stub):
        raise InputError(f"{place}: only a function takes stub and raises")
    if effect.noise and effect.table is None and effect.redis_key is None:
        raise InputError(f"{place}.noise: only rows have noise; name the fields that count with identity")
    for key in ("settle", "key_lifetime"):
        with at(f"{place}.{key}"):
            seconds(getattr(effect, key))
    for key in ("instead_of", "undoes"):
        if (other := getattr(effect, key)) is not None and other not in others:
            raise InputError(f"{place}.{key}: no other effect is named {other!r}; {suggest(other, others)}")


def _check_routes_differ(effects: dict[str, Effect], contract: Contract) -> None:
    places = {route: place for boundary in BOUNDARIES for route, place in boundary.read_routes(contract).items()}
    places |= {(each.service, each.lookup): f"effects.{name}.lookup" for name, each in effects.items() if each.lookup}
    for name, effect in effects.items():
        place = f"effects.{name}.request" if effect.route else f"effects.{name}"
        if (owner := places.setdefault((effect.service, effect.route), place)) != place:
            what = repr(effect.route) if effect.route else f"the effect of {effect.service}"
            raise InputError(f"{place}: {owner} is also {what}; a request can be only one of them")
