"""What the types cannot say about the tables that no boundary owns, and about all the tables together."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from indoubt.common.inputs import InputError, at, suggest
from indoubt.tester.boundaries.registry import BOUNDARIES, BY_TABLE
from indoubt.tester.contract.model import (
    MAX_STDIN_BYTES,
    MAX_STEPS,
    Agent,
    Claims,
    Contract,
    Network,
    Trigger,
    Workflow,
    seconds,
)
from indoubt.tester.contract.routes import normalise_route
from indoubt.tester.contract.values import DOTTED_PATH, VARIABLE, check_local_url, is_inside

MAX_ALLOWED = 100

_TAKEN_NAMES = ("model", "python")  # they are actors in a history


def normalise_agent(agent: Agent, folder: Path) -> Agent:
    with at("agent.deadline"):
        seconds(agent.deadline)
    for key, command in (("command", agent.command), *(("then", command) for command in agent.then)):
        if not command[0] or any("\0" in word for word in command):
            raise InputError(f'agent.{key}: not a command; write it like ["python", "agent.py"]')
    if len(agent.then) >= MAX_STEPS:
        raise InputError(f"agent.then: more than the limit of {MAX_STEPS} steps")
    if agent.then and agent.trigger is not None:
        raise InputError("agent.then: a long-lived agent never exits, so no command can follow it")
    if agent.enqueue is not None and (not agent.enqueue or agent.trigger is not None):
        raise InputError("agent.enqueue: give the command that puts the job on the queue, and no trigger beside it")
    if len((agent.stdin or "").encode()) > MAX_STDIN_BYTES:
        raise InputError(f"agent.stdin: more than the limit of {MAX_STDIN_BYTES // 2**20} MiB")
    for name, value in agent.env.items():
        if not VARIABLE.fullmatch(name) or "\0" in value:
            raise InputError(f"agent.env: {name!r} cannot be set as an environment variable")
    for key, patterns in (("files", agent.files), ("hide", agent.hide)):
        for pattern in patterns:
            if not is_inside(pattern):
                raise InputError(f'agent.{key}: {pattern!r} must be inside the contract\'s folder, like "prompts/*"')
            with at(f"agent.{key}"):
                if not any(folder.glob(pattern)) and key == "files":
                    beside = (entry.name for entry in folder.iterdir())
                    raise ValueError(f"{pattern!r} matches nothing; {suggest(pattern, beside)}")
    with at("agent.ready"):
        if agent.ready is not None and agent.trigger is None:
            raise ValueError("a long-lived agent also needs a trigger, which gives it its job")
        if agent.ready is not None and agent.ready.startswith("http"):
            check_local_url(agent.ready)
        else:
            re.compile(agent.ready or "")
    return agent if agent.trigger is None else replace(agent, trigger=_normalise_trigger(agent.trigger))


def _normalise_trigger(trigger: Trigger) -> Trigger:
    if (trigger.request is None) == (not trigger.command):
        raise InputError('agent.trigger: give either request = "POST http://127.0.0.1:8000/tickets" or a command')
    if trigger.request is None:
        return trigger
    with at("agent.trigger.request"):
        method, _, url = trigger.request.strip().partition(" ")
        check_local_url(url.strip())
        return replace(trigger, request=f"{normalise_route(f'{method} /').split()[0]} {url.strip()}")


def find_owners(tables: dict[str, Any]) -> dict[str, str]:
    owners: dict[str, str] = {}
    for table, entries in tables.items():
        for name in entries if BY_TABLE[table].NAMES_SERVICES else ():
            if name in _TAKEN_NAMES or owners.setdefault(name, table) != table:
                raise InputError(f"{table}.{name}: that name is taken; choose another")
    return owners


def check_claims(claims: Claims) -> Claims:
    for status, pattern in asdict(claims).items():
        with at(f"claims.{status}"):
            re.compile(pattern or "")
    return claims


def normalise_network(network: Network) -> Network:
    if len(network.allow) > MAX_ALLOWED:
        raise InputError(f"network.allow: more than the limit of {MAX_ALLOWED} entries")
    allow = [target if target.startswith("/") else target.lower() for target in network.allow]
    for target in allow:
        address = re.fullmatch(r"[a-z0-9._-]+:(\d{1,5})", target)
        if "\0" in target or (not target.startswith("/") and not (address and 0 < int(address[1]) < 65536)):
            raise InputError(f'network.allow: {target!r} is not like "localhost:5432" or the path of a socket')
    return replace(network, allow=allow)


def check_workflow(contract: Contract) -> None:
    workflow = contract.workflow or Workflow()
    ledger = [workflow.ledger] if workflow.ledger is not None and "://" not in workflow.ledger else []
    for key, patterns in (("checkpoints", workflow.state_files), ("memory", workflow.memory), ("ledger", ledger)):
        for pattern in patterns:
            if not is_inside(pattern):
                raise InputError(f"workflow.{key}: {pattern!r} must be inside the run's folder")
    if isinstance(workflow.tools, list) and not all(map(DOTTED_PATH.fullmatch, workflow.tools)):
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


def check_endpoints(contract: Contract) -> None:
    """No variable or address may lead to two places."""
    owners: dict[object, str] = dict.fromkeys(contract.agent.env, "agent.env")
    for boundary in BOUNDARIES:
        for endpoint in boundary.needs(contract, frozenset()).endpoints:
            if not endpoint.is_chosen:
                continue
            for variable in endpoint.variables:
                if not VARIABLE.fullmatch(variable):
                    raise InputError(f'{endpoint.name}.env: expected the name of a variable, like "SHOP_URL"')
            claims = [(variable, "env", variable) for variable in endpoint.variables]
            for claimed, key, shown in (*claims, *((address, "host", address[0]) for address in endpoint.addresses)):
                place = f"{endpoint.name}.{key}"
                if owners.setdefault(claimed, place) != place:
                    raise InputError(f"{place}: {owners[claimed]} also has {shown}; remove one")
