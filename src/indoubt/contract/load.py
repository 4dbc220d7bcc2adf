"""From `indoubt.toml`, or a command line, to a contract that is known to make sense."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from indoubt.contract.model import Agent, Claims, Contract, Effect, Model, Network, Service, Step, seconds
from indoubt.contract.routes import normalise_route
from indoubt.history.inputs import InputError, convert_table, read_text, suggest

CONTRACT_NAME = "indoubt.toml"
CONTRACT_VERSION = 1
MAX_SERVICES = 100
MAX_ALLOWED = 100

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class _Document(Struct, kw_only=True):
    version: int = CONTRACT_VERSION
    agent: Annotated[dict[str, Any], Meta(examples=['[agent] with command = ["python", "agent.py"]'])]
    services: Annotated[
        dict[str, Any],
        Meta(min_length=1, max_length=MAX_SERVICES, examples=['[services.shop] with env = "SHOP_URL"']),
    ]
    effects: Annotated[dict[str, Any], Meta(examples=['[effects.refund] with request = "POST /refunds"'])] = {}
    model: dict[str, Any] | None = None
    claims: dict[str, Any] = {}
    network: dict[str, Any] = {}


def load_contract(path: Path) -> Contract:
    """Read a contract, given its file or its folder."""
    if path.is_dir():
        path /= CONTRACT_NAME
    if not path.exists():
        raise InputError(
            f"{path}: no such contract. Write one, or name the agent on the command line:\n"
            "  indoubt check --service SHOP_URL -- python agent.py"
        )
    text = read_text(path)
    try:
        return _build(tomllib.loads(text), path.resolve().parent, path.resolve())
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def contract_for_command(command: Sequence[str], variables: Sequence[str], folder: Path) -> Contract:
    for variable in variables:
        if not _VARIABLE.fullmatch(variable):
            raise InputError("--service takes the name of the variable that holds the URL, such as SHOP_URL")
    services = {variable.lower().removesuffix("_url"): {"env": variable} for variable in variables}
    return _build({"agent": {"command": list(command)}, "services": services}, folder.resolve(), None)


def _build(tables: dict[str, Any], folder: Path, path: Path | None) -> Contract:
    document = convert_table(_Document, tables, "")
    if document.version > CONTRACT_VERSION:
        raise InputError(f"version: {document.version} is from a newer indoubt; upgrade to read it")
    contract = Contract(
        folder=folder,
        path=path,
        agent=convert_table(Agent, document.agent, "agent"),
        services={name: _named(Service, "services", name, table) for name, table in document.services.items()},
        effects={name: _named(Effect, "effects", name, table) for name, table in document.effects.items()},
        model=None if document.model is None else _model(document.model),
        claims=convert_table(Claims, document.claims, "claims"),
        network=convert_table(Network, document.network, "network"),
    )
    _check_agent(contract)
    _check_services(contract)
    for name in contract.effects:
        _check_effect(contract, name)
    _check_routes_differ(contract)
    for status, pattern in msgspec.structs.asdict(contract.claims).items():
        with _at(f"claims.{status}"):
            re.compile(pattern or "")
    _check_network(contract.network)
    return contract


def _named(shape: Any, section: str, name: str, table: object) -> Any:
    if not isinstance(table, dict):
        raise InputError(f"{section}.{name}: expected a table; each entry needs a name, as in [{section}.NAME]")
    return convert_table(shape, table, f"{section}.{name}")


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, re.error) as error:
        raise InputError(f"{place}: {error}") from None


def _check_agent(contract: Contract) -> None:
    agent = contract.agent
    with _at("agent.deadline"):
        seconds(agent.deadline)
    if not agent.command[0] or any("\0" in word for word in agent.command):
        raise InputError('agent.command: not a command; write it like ["python", "agent.py"]')
    for name, value in agent.env.items():
        if not _VARIABLE.fullmatch(name) or "\0" in value:
            raise InputError(f"agent.env: {name!r} cannot be set as an environment variable")
    for pattern in agent.files:
        if not Path(pattern).parts or Path(pattern).is_absolute() or ".." in Path(pattern).parts:
            raise InputError(f'agent.files: {pattern!r} must be inside the contract\'s folder, like "prompts/*"')
        with _at("agent.files"):
            if not any(contract.folder.glob(pattern)):
                beside = (entry.name for entry in contract.folder.iterdir())
                raise ValueError(f"{pattern!r} matches nothing; {suggest(pattern, beside)}")


def _check_services(contract: Contract) -> None:
    owners = dict.fromkeys(contract.agent.env, "agent.env")
    for name, service in contract.services.items():
        place = f"services.{name}"
        if not _VARIABLE.fullmatch(service.env):
            raise InputError(f'{place}.env: expected the name of a variable, like "SHOP_URL"')
        if owners.setdefault(service.env, place) != place:
            raise InputError(f"{place}.env: {owners[service.env]} also sets {service.env}; remove one")
        with _at(f"{place}.reads"):
            service.reads = [normalise_route(route) for route in service.reads]
        with _at(f"{place}.replies"):
            service.replies = {normalise_route(route): body for route, body in service.replies.items()}


def _check_effect(contract: Contract, name: str) -> None:
    effect, place = contract.effects[name], f"effects.{name}"
    if not effect.service and len(contract.services) == 1:
        (effect.service,) = contract.services
    if effect.service not in contract.services:
        problem = f"no service is named {effect.service!r}" if effect.service else "missing"
        raise InputError(f"{place}.service: {problem}; {suggest(effect.service, contract.services)}")
    with _at(f"{place}.request"):
        effect.request = normalise_route(effect.request)
    with _at(f"{place}.lookup"):
        effect.lookup = None if effect.lookup is None else normalise_route(effect.lookup)
    with _at(f"{place}.settle"):
        seconds(effect.settle)
    if effect.key_header is not None and not re.fullmatch(r"[\w-]+", effect.key_header):
        raise InputError(f'{place}.key_header: expected the name of a header, like "Idempotency-Key"')
    others = [other for other in contract.effects if other != name]
    if effect.instead_of is not None and effect.instead_of not in others:
        raise InputError(
            f"{place}.instead_of: no other effect is named {effect.instead_of!r}; {suggest(effect.instead_of, others)}"
        )


def _check_routes_differ(contract: Contract) -> None:
    owners = {
        (name, route): f"services.{name}.reads"
        for name, service in contract.services.items()
        for route in service.reads
    }
    owners |= {
        (effect.service, effect.lookup): f"effects.{name}.lookup"
        for name, effect in contract.effects.items()
        if effect.lookup
    }
    for name, effect in contract.effects.items():
        place = f"effects.{name}.request"
        if (owner := owners.setdefault((effect.service, effect.request), place)) != place:
            raise InputError(f"{place}: {owner} is also {effect.request!r}; a request can be only one of them")


def _check_network(network: Network) -> None:
    if len(network.allow) > MAX_ALLOWED:
        raise InputError(f"network.allow: more than the limit of {MAX_ALLOWED} entries")
    network.allow = [target if target.startswith("/") else target.lower() for target in network.allow]
    for target in network.allow:
        address = re.fullmatch(r"[a-z0-9._-]+:(\d{1,5})", target)
        if not target.startswith("/") and not (address and 0 < int(address[1]) < 65536):
            raise InputError(f'network.allow: {target!r} is not like "localhost:5432" or the path of a socket')


def _model(table: dict[str, Any]) -> Model:
    model = convert_table(Model, table, "model")
    model.script = [_step(step, f"model.script[{index}]") for index, step in enumerate(model.script)]
    return model


def _step(table: object, place: str) -> Step:
    step = convert_table(Step, table, place)
    if (step.tool is None) == (step.say is None) or (step.say is not None and step.args):
        raise InputError(f'{place}: a step is either {{ tool = "refund", args = {{...}} }} or {{ say = "Done." }}')
    texts = [name for name, value in step.args.items() if isinstance(value, str)]
    for name in step.reword:
        if name not in texts:
            raise InputError(f"{place}.reword: {name!r} is not a text argument; {suggest(name, texts)}")
    return step
