"""What the types cannot say about a contract. Routes and hosts are also brought to one spelling here."""

import ipaddress
import re
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from indoubt.common.inputs import InputError, at, suggest
from indoubt.tester.contract.model import FUNCTIONS, MODEL, Contract, Effect, Network, Step, Upstream, Workflow, seconds
from indoubt.tester.contract.routes import normalise_route

MAX_ALLOWED = 100
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_DOTTED = re.compile(r"\w+(\.\w+)+")


def validate(contract: Contract) -> None:
    _check_agent(contract)
    _check_trigger(contract)
    _check_services(contract)
    for name in contract.effects:
        _check_effect(contract, name)
    _check_routes_differ(contract)
    for index, step in enumerate(contract.model.script if contract.model else ()):
        _check_step(step, f"model.script[{index}]")
    for status, pattern in msgspec.structs.asdict(contract.claims).items():
        with at(f"claims.{status}"):
            re.compile(pattern or "")
    _check_network(contract.network)
    _check_workflow(contract)
    if not (contract.services or contract.mcp or contract.effects or (contract.workflow and contract.workflow.ledger)):
        raise InputError('services: missing; add it, such as [services.shop] with env = "SHOP_URL"')


def _is_inside(pattern: str) -> bool:
    return bool(Path(pattern).parts) and not Path(pattern).is_absolute() and ".." not in Path(pattern).parts


def _check_agent(contract: Contract) -> None:
    agent = contract.agent
    with at("agent.deadline"):
        seconds(agent.deadline)
    if not agent.command[0] or any("\0" in word for word in agent.command):
        raise InputError('agent.command: not a command; write it like ["python", "agent.py"]')
    for name, value in agent.env.items():
        if not VARIABLE.fullmatch(name) or "\0" in value:
            raise InputError(f"agent.env: {name!r} cannot be set as an environment variable")
    for pattern in agent.files:
        if not _is_inside(pattern):
            raise InputError(f'agent.files: {pattern!r} must be inside the contract\'s folder, like "prompts/*"')
        with at("agent.files"):
            if not any(contract.folder.glob(pattern)):
                beside = (entry.name for entry in contract.folder.iterdir())
                raise ValueError(f"{pattern!r} matches nothing; {suggest(pattern, beside)}")


def _check_trigger(contract: Contract) -> None:
    trigger, ready = contract.agent.trigger, contract.agent.ready
    with at("agent.ready"):
        if ready is not None and trigger is None:
            raise ValueError("a long-lived agent also needs a trigger, which gives it its job")
        if ready is not None and ready.startswith("http"):
            _check_local_url(ready)
        else:
            re.compile(ready or "")
    if trigger is None:
        return
    if (trigger.request is None) == (not trigger.command):
        raise InputError('agent.trigger: give either request = "POST http://127.0.0.1:8000/tickets" or a command')
    if trigger.request is not None:
        with at("agent.trigger.request"):
            method, _, url = trigger.request.strip().partition(" ")
            _check_local_url(url.strip())
            trigger.request = f"{normalise_route(f'{method} /').split()[0]} {url.strip()}"


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_local_url(url: str) -> None:
    if not url.startswith("http://") or not _is_loopback(url) or urlsplit(url).port == 0:
        raise ValueError(f"{url!r} is not on this machine; write it like http://127.0.0.1:8000/path")


def _normalise_host(host: str | None) -> str | None:
    if host is not None and not re.fullmatch(r"([a-z0-9-]+\.)+[a-z][a-z0-9-]*(:[1-9]\d{0,3})?", host.lower()):
        raise ValueError(f'{host!r} is not a host name; write it like "api.shop.test", with no scheme or path')
    return host and host.lower().removesuffix(":443")


def _check_services(contract: Contract) -> None:
    owners = dict.fromkeys(contract.agent.env, "agent.env")

    def claim(value: str | None, place: str) -> None:
        if value is not None and place.endswith(".env") and not VARIABLE.fullmatch(value):
            raise InputError(f'{place}: expected the name of a variable, like "SHOP_URL"')
        if value is not None and owners.setdefault(value, place) != place:
            raise InputError(f"{place}: {owners[value]} also has {value}; remove one")

    for name in (*contract.services, *contract.mcp):
        if name in (MODEL, FUNCTIONS) or (name in contract.services and name in contract.mcp):
            raise InputError(f"services.{name}: that name is taken; choose another")
    for name, service in contract.services.items():
        place = f"services.{name}"
        if service.env is None and service.host is None:
            raise InputError(f'{place}.env: missing; add it, such as "SHOP_URL", or give the fixed host')
        with at(f"{place}.host"):
            service.host = _normalise_host(service.host)
        claim(service.env, f"{place}.env")
        claim(service.host, f"{place}.host")
        with at(f"{place}.reads"):
            service.reads = [normalise_route(route) for route in service.reads]
        with at(f"{place}.replies"):
            service.replies = {normalise_route(route): body for route, body in service.replies.items()}
        if service.upstream is not None:
            _check_upstream(service.upstream, f"{place}.upstream")
    for name, server in contract.mcp.items():
        claim(server.env, f"mcp.{name}.env")
        with at(f"mcp.{name}.url"):
            if server.url is not None:
                _check_local_url(server.url)
            elif server.env is not None:
                raise ValueError("missing; say where the server listens, such as http://127.0.0.1:8000/mcp")
    if contract.model is not None:
        with at("model.host"):
            contract.model.host = _normalise_host(contract.model.host)
        claim(contract.model.host, "model.host")


def _check_upstream(upstream: Upstream, place: str) -> None:
    if not upstream.command and not (upstream.url and upstream.reset):
        raise InputError(f"{place}: each run must start from nothing, so give a command, or a url and a reset")
    with at(f"{place}.url"):
        if upstream.url is not None and not re.match(r"https?://", upstream.url):
            raise ValueError("write it like http://127.0.0.1:9000")
        if upstream.url is not None and not upstream.remote and not _is_loopback(upstream.url):
            raise ValueError("it is not on loopback. If it may take hundreds of repeated writes, add remote = true")
    if isinstance(upstream.reset, str):
        with at(f"{place}.reset"):
            upstream.reset = normalise_route(upstream.reset)


def _check_effect(contract: Contract, name: str) -> None:
    effect, place = contract.effects[name], f"effects.{name}"
    if [effect.request, effect.tool, effect.function].count(None) != 2:
        raise InputError(f'{place}.request: give it, such as "POST /refunds"; or else one of tool and function')
    _check_kind_of_effect(effect, place)
    owners = list(contract.services if effect.request else contract.mcp) if effect.function is None else [FUNCTIONS]
    if not effect.service and len(owners) == 1:
        (effect.service,) = owners
    if effect.service not in owners:
        problem = f"no service is named {effect.service!r}" if effect.service else "missing"
        raise InputError(f"{place}.service: {problem}; {suggest(effect.service, owners)}")
    with at(f"{place}.settle"):
        seconds(effect.settle)
    others = [other for other in contract.effects if other != name]
    for key in ("instead_of", "undoes"):
        if (other := getattr(effect, key)) is not None and other not in others:
            raise InputError(f"{place}.{key}: no other effect is named {other!r}; {suggest(other, others)}")
    with at(f"{place}.key_lifetime"):
        seconds(effect.key_lifetime)


def _check_workflow(contract: Contract) -> None:
    workflow = contract.workflow or Workflow()
    for key, patterns in (("checkpoints", workflow.state_files), ("memory", workflow.memory)):
        for pattern in patterns:
            if not _is_inside(pattern):
                raise InputError(f"workflow.{key}: {pattern!r} must be inside the run's folder")
    for path in workflow.tools if isinstance(workflow.tools, list) else ():
        if not _DOTTED.fullmatch(path):
            raise InputError('workflow.tools: expected true, or modules and names like "agent.search"')
    if "revocation" in workflow.faults and workflow.ledger is None:
        raise InputError('workflow.ledger: missing; a revocation is written to it, so name it, such as "effects.db"')
    for name, job in contract.jobs.items():
        for fields in job.expect:
            effect = fields.get("effect")
            # With a ledger, a queue's name will do.
            if not isinstance(effect, str) or (effect not in contract.effects and workflow.ledger is None):
                raise InputError(
                    f"jobs.{name}.expect: each item needs its `effect`; {suggest(str(effect), contract.effects)}"
                )


def _check_kind_of_effect(effect: Effect, place: str) -> None:
    if effect.request is not None:
        with at(f"{place}.request"):
            effect.request = normalise_route(effect.request)
        with at(f"{place}.lookup"):
            effect.lookup = None if effect.lookup is None else normalise_route(effect.lookup)
    elif effect.key_header is not None:
        raise InputError(f"{place}.key_header: only a request has headers; name the key with key_argument")
    if effect.key_header is not None and not re.fullmatch(r"[\w-]+", effect.key_header):
        raise InputError(f'{place}.key_header: expected the name of a header, like "Idempotency-Key"')
    if effect.function is None and (effect.raises or not effect.stub):
        raise InputError(f"{place}: only a function takes stub and raises")
    for key in ("function", "lookup") if effect.function is not None else ():
        if (path := getattr(effect, key)) is not None and not _DOTTED.fullmatch(path):
            raise InputError(f'{place}.{key}: expected a module and a name, like "mail.send_receipt"')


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
        if (owner := owners.setdefault((effect.service, effect.route), place)) != place:
            raise InputError(f"{place}: {owner} is also {effect.route!r}; a request can be only one of them")


def _check_network(network: Network) -> None:
    if len(network.allow) > MAX_ALLOWED:
        raise InputError(f"network.allow: more than the limit of {MAX_ALLOWED} entries")
    network.allow = [target if target.startswith("/") else target.lower() for target in network.allow]
    for target in network.allow:
        address = re.fullmatch(r"[a-z0-9._-]+:(\d{1,5})", target)
        if not target.startswith("/") and not (address and 0 < int(address[1]) < 65536):
            raise InputError(f'network.allow: {target!r} is not like "localhost:5432" or the path of a socket')


def _check_step(step: Step, place: str) -> None:
    kinds = [step.tool is not None, step.say is not None, step.output is not None, bool(step.parallel)]
    if sum(kinds) != 1 or (step.args and step.tool is None) or any(call.tool is None for call in step.parallel):
        raise InputError(
            f'{place}: a step is one of {{ tool = "refund", args = {{...}} }}, {{ parallel = [tool steps] }}, '
            '{ say = "Done." } and { output = {...} }'
        )
    for call in step.calls:
        texts = [name for name, value in call.args.items() if isinstance(value, str)]
        for name in call.reword:
            if name not in texts:
                raise InputError(f"{place}.reword: {name!r} is not a text argument; {suggest(name, texts)}")
