"""The whole of `init`: find out what the agent needs, draft a contract, and try that with a clean run."""

import copy
import tomllib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from indoubt.checker import grade
from indoubt.history.events import AnyEvent, Outbound
from indoubt.tester.boundaries.model.boundary import MODEL
from indoubt.tester.boundaries.payload import field_text
from indoubt.tester.boundaries.registry import DATABASES
from indoubt.tester.drafting.contract_text import write_contract
from indoubt.tester.drafting.diagnosis import Cause, describe_choices, find_causes
from indoubt.tester.drafting.discovery import PLAN, Discoverer
from indoubt.tester.drafting.effect_tables import Place, draft_data, draft_effects, place_of, writes_by_place
from indoubt.tester.drafting.learning import Discovery
from indoubt.tester.drafting.model_table import draft_model
from indoubt.tester.drafting.recording import Recording
from indoubt.tester.drafting.variables import Tables
from indoubt.tester.errors import CannotStartError
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.baseline import clean_history
from indoubt.tester.inputs.contract_file import read_tables
from indoubt.tester.options import Options
from indoubt.tester.runner.setup import Setup


@dataclass
class Draft:
    tables: Tables
    causes: list[Cause] = field(default_factory=list)  # why it is not ready to be checked
    notes: list[str] = field(default_factory=list)
    comments: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # by table
    unconfirmed_keys: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)  # by service

    @property
    def text(self) -> str:
        return write_contract(self.tables, self.comments, is_finished=not self.causes)


def make_draft(
    given: Tables,
    folder: Path,
    variables: Sequence[str],
    options: Options,
    recording: Recording | None,
    on_run: Callable[[], None],
) -> Draft:
    discoverer = Discoverer(folder, options, on_run)
    try:
        found = discoverer.discover(given, variables, recording)
        causes = find_causes(found, discoverer)
    except CannotStartError as error:
        return Draft(discoverer.last_tables or given, [Cause(f"The agent could not be run: {error}")])
    secrets = discoverer.project.secrets
    draft = Draft(_tables(found, [], secrets), causes, describe_choices(found, discoverer.project))
    draft.comments = _comments(found, draft.tables)
    for write in (writes[0] for writes in writes_by_place(found).values() if writes[0].unconfirmed_key):
        draft.unconfirmed_keys[write.event.service] = write.unconfirmed_key or (None, None)
    if not causes:
        _try_out(draft, found, secrets, options, on_run)
    return draft


def _tables(found: Discovery, unstable: list[tuple[Place, str]], secrets: list[str]) -> Tables:
    tables = copy.deepcopy(found.tables)
    del tables["agent"]["restarts"]
    places = {key: value for key, value in tables.pop(MODEL).items() if key != "script"}
    if len(places.get("host", ())) == 1:
        places["host"] = places["host"][0]
    parts = list(found.author.parts.values())
    if parts or places or found.outcome.observations.has_asked_model:
        tables[MODEL] = places | (draft_model(parts, secrets) if parts else {"script": [{"say": "Done."}]})
    for name, server in tables.get("mcp", {}).items():
        calls = [event for event in found.outcome.events if isinstance(event, Outbound) and event.service == name]
        server["reads"] = sorted({call.route for call in calls if call.role == "read"})
    effects = draft_effects(found, unstable)
    if state := draft_data(found, unstable, effects):
        tables.setdefault("data", {})["state"] = state
    return tables | {"effects": effects}


def _comments(found: Discovery, tables: Tables) -> dict[tuple[str, ...], list[str]]:
    comments: dict[tuple[str, ...], list[str]] = {}
    seen = found.outcome.observations
    for name, table in found.contract.owners.items():
        calls = [event for event in found.outcome.events if isinstance(event, Outbound) and event.service == name]
        lines = comments[table, name] = [] if calls else ["The agent made no call to it."]
        if table in DATABASES:
            lines[:] = ["Each run gets a private server of its own, and never reaches yours."]
        if name in seen.profiles:
            lines.append(f"It behaves as {seen.profiles[name]} does: its replies, its errors and its keys.")
        elif table == "services":
            reads = sorted({call.route for call in calls if call.role != "write"})
            lines += [f'replies."{route}" = {{}}  # if the agent needs data from this read' for route in reads]
    for name, effect in tables["effects"].items():
        lines = comments["effects", name] = []
        if "identity" not in effect:
            lines.append(
                "With no `identity`, two commits are a duplicate if all that is the same in clean runs agrees."
            )
        if "request" in effect and "lookup" not in effect and effect["service"] not in seen.profiles:
            lines.append(f'lookup = "GET {effect["request"].partition(" ")[2]}"  # if the real service has one')
    return comments


def _try_out(draft: Draft, found: Discovery, secrets: list[str], options: Options, on_run: Callable[[], None]) -> None:
    """As `check` will run it: from the text. An identity that turns out to change is dropped."""
    unstable: list[tuple[Place, str]] = []
    while True:
        on_run()
        contract = read_tables(tomllib.loads(draft.text), found.contract.folder, found.contract.path)
        with closing(Pool(Setup(contract, options))) as pool:
            outcome = pool.run(PLAN)
        changed = _changed_identities(found, outcome.events)
        if not changed:
            break
        unstable += changed
        draft.tables = _tables(found, unstable, secrets)
    graded = grade(clean_history(contract, PLAN, outcome))
    if graded.verdict == "inconclusive":
        said = replace(found, outcome=outcome)
        draft.causes = [
            Cause(
                f"The draft's own clean run fell short: {graded.reasons[0]}", outcome.output if said.has_failed else ""
            )
        ]
    draft.notes += [f"even with no fault, {violation.message}" for violation in graded.violations[:3]]


def _changed_identities(found: Discovery, events: list[AnyEvent]) -> list[tuple[Place, str]]:
    values: dict[tuple[Place, str], set[str | None]] = defaultdict(set)
    for event in events:
        if isinstance(event, Outbound) and event.role == "write" and getattr(event, "change", "insert") == "insert":
            for name in event.identity.keys() - {"digest", "copy"}:
                values[place_of(event), name].add(event.identity[name])
    earlier = writes_by_place(found)
    changed = []
    for (place, name), now in values.items():
        payloads = (write.event.payload for write in earlier.get(place, ()))
        if now != {field_text(payload, name) for payload in payloads if isinstance(payload, dict)}:
            changed.append((place, name))
    return changed
