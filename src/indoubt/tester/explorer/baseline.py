"""The clean runs. They show what the job is, which fields are noise, and which shortcuts are safe for this agent."""

import difflib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from indoubt.checker import grade
from indoubt.history.events import Blocked, Commit, LedgerEntry, Outbound, RunEnd, describe_identity
from indoubt.history.ledger import Entry
from indoubt.history.record import Expected, History, Terms
from indoubt.history.schedule import Schedule, as_text
from indoubt.tester.contract.model import Contract
from indoubt.tester.engine.calls import Lessons
from indoubt.tester.executors.pool import Pool
from indoubt.tester.runner.runner import Outcome, Plan

# Enough to change every part of a timestamp from the day down.
CLOCK_SHIFT_SECONDS = 86_400 + 3_600 + 60 + 1.0

# Ways to read the time that the virtual clock cannot reach.
_OTHER_CLOCKS = re.compile(rb"st_[mc]time|get[mc]time|'now'|CURRENT_TIMESTAMP|unixepoch", re.IGNORECASE)


@dataclass
class Baseline:
    plan: Plan
    outcome: Outcome
    history: History
    notes: list[str] = field(default_factory=list)
    problem: str | None = None  # why the clean runs cannot be trusted, beyond what the checker sees in one
    can_explore: bool = True


def learn_baseline(pool: Pool) -> Baseline:
    contract, cold = pool.setup.contract, pool.setup.cold
    plan = Plan(Schedule("first"), jumps=not cold)
    first = pool.run_first(plan)
    if first.relays:
        plan = replace(plan, lessons=Lessons(relays=first.relays))
        first = pool.run(plan)
    notes = []
    if plan.jumps and (reader := _reader_of_other_clock(pool, first)):
        notes.append(f"Waits take real time, because {reader} reads a file's or SQLite's clock.")
        plan = replace(plan, jumps=False)
        if not _completed(contract, first):
            first = pool.run(plan)
    if not _completed(contract, first):
        return Baseline(plan, first, _history(contract, plan, first), notes, can_explore=False)
    if problem := _misdeclared_effect(contract, first):
        return Baseline(plan, first, _history(contract, plan, first), notes, problem, can_explore=False)

    # A fork's quirk or the shifted date can each make a difference, so only a plain run can show a leak.
    plan = replace(plan, schedule=Schedule("second"), forks=pool.can_fork)
    is_shifted = plan.jumps and pool.setup.program.is_python
    second = _run_later(pool, replace(plan, shift_seconds=CLOCK_SHIFT_SECONDS if is_shifted else 0.0))
    if _work(contract, second) != _work(contract, first) and (plan.forks or is_shifted):
        second = _run_later(pool, replace(plan, forks=False))
    if _work(contract, second) != _work(contract, first):
        return _leaking(contract, plan, first, second, notes)

    plan = replace(
        plan, schedule=Schedule(), lessons=replace(plan.lessons, volatile_fields=_volatile_fields(first, second))
    )
    clean = pool.run(plan)
    if plan.forks and (reason := _fault_of_forking(pool, first, second, clean)):
        notes.append(f"Each worker starts a new interpreter, because {reason}.")
        plan = replace(plan, forks=False)
        clean = pool.run(plan)
    if _work(contract, clean) != _work(contract, first):
        return _leaking(contract, plan, first, clean, notes)
    if effect := _effect_keyed_by_time(first, second, clean):
        notes.append(f"The key of {effect} depends on the time, so each restart takes a day on the clock.")
        plan = replace(plan, restart_seconds=CLOCK_SHIFT_SECONDS)
    plan = replace(plan, lessons=replace(plan.lessons, good_results=clean.tool_results))
    return Baseline(plan, clean, _history(contract, plan, clean), notes)


def _history(contract: Contract, plan: Plan, clean: Outcome) -> History:
    return History(contract=_terms(contract, clean), schedule=plan.schedule, events=clean.events)


def _terms(contract: Contract, clean: Outcome) -> Terms:
    terms = contract.terms()
    partners = {name: effect.instead_of for name, effect in contract.effects.items() if effect.instead_of}
    partners |= {other: name for name, other in partners.items()}
    seen = set()
    for entry in _enqueued(clean) if terms.learned else ():
        terms.expected.append(Expected(entry.resource or "", {"job": entry.job, "key": entry.key or ""}))
    for write in _committed(clean):
        if write.role != "write":
            terms.undeclared_writes[write.route] = terms.undeclared_writes.get(write.route, 0) + 1
            continue
        (name,) = write.effects
        subject = name, frozenset(write.identity.items())
        is_fallback = name in partners and any(
            expected.effect == partners[name]
            and all(
                write.identity.get(key, value) == value for key, value in expected.fields.items() if key != "digest"
            )
            for expected in terms.expected
        )
        is_declared = bool(contract.jobs) or (name in contract.effects and contract.effects[name].expect is not None)
        if not (is_declared or is_fallback or subject in seen):
            seen.add(subject)
            terms.expected.append(Expected(name, write.identity))
    return terms


def _committed(outcome: Outcome) -> Iterator[Outbound]:
    for event in outcome.events:
        if isinstance(event, Commit) and isinstance(write := outcome.events[event.request - 1], Outbound):
            yield write


def _enqueued(outcome: Outcome) -> Iterator[Entry]:
    entries = (event.entry for event in outcome.events if isinstance(event, LedgerEntry))
    return (entry for entry in entries if (entry.step, entry.status) == ("commit", "COMMITTED"))


def _completed(contract: Contract, outcome: Outcome) -> bool:
    """Whether faults are worth trying: the job ran to its end, even if it broke a rule on the way."""
    end = outcome.events[-1]
    if not isinstance(end, RunEnd) or end.reason != "exit":
        return False
    # A blocked call rules out a pass, but what the faults then find is still true.
    if any(isinstance(event, Blocked) for event in outcome.events):
        return any(write.role == "write" for write in _committed(outcome))
    return grade(_history(contract, Plan(Schedule()), outcome)).verdict != "inconclusive"


def _work(contract: Contract, outcome: Outcome) -> Counter[str]:
    """What a run committed. Default identities are left out, because their noise is not yet known."""
    work = Counter(entry.key or "" for entry in _enqueued(outcome))
    for write in _committed(outcome):
        if write.role == "write":
            effect = contract.effects.get(write.effects[0])
            work[describe_identity(write.effects[0], write.identity if effect and effect.identity else {})] += 1
    return work


def _run_later(pool: Pool, plan: Plan) -> Outcome:
    effects = pool.setup.contract.effects.values()
    if not plan.shift_seconds and (not effects or any(effect.identity is None for effect in effects)):
        time.sleep(1 - time.time() % 1)  # so that a timestamp in whole seconds differs too
    return pool.run(plan)


def _values(outcome: Outcome) -> dict[tuple[str, str | None], list[str]]:
    """Each effect's values for each field, whatever the order of its writes. The field None is the key."""
    values: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for sighting in outcome.sightings:
        values[sighting.effect, None].append(sighting.key or "")
        for name, value in sighting.fields.items():
            values[sighting.effect, name].append(as_text(value))
    return {place: sorted(found) for place, found in values.items()}


def _volatile_fields(first: Outcome, second: Outcome) -> dict[str, frozenset[str]]:
    before, after = _values(first), _values(second)
    volatile = defaultdict(set)
    for effect, name in before.keys() | after.keys():
        if name is not None and before.get((effect, name)) != after.get((effect, name)):
            volatile[effect].add(name)
    return {effect: frozenset(names) for effect, names in volatile.items()}


def _fault_of_forking(pool: Pool, fresh: Outcome, fork: Outcome, other_fork: Outcome) -> str | None:
    contract = pool.setup.contract
    if not pool.can_fork:
        return "a library cannot be loaded ahead of a fork"
    if _work(contract, other_fork) != _work(contract, fresh) or not _completed(contract, other_fork):
        return "a forked one behaved differently"
    # Such as a key made with hash(): it changes on a real restart, and would not between forks.
    fresh_values, fork_values = _values(fresh), _values(fork)
    for (effect, name), values in _values(other_fork).items():
        if values == fork_values.get((effect, name)) != fresh_values.get((effect, name)):
            return f"the {name or 'key'} of {effect} depends on the process, and forks would share it"
    return None


def _effect_keyed_by_time(first: Outcome, shifted: Outcome, clean: Outcome) -> str | None:
    now, then, again = (_values(outcome) for outcome in (first, shifted, clean))
    keys = [place for place in now if place[1] is None]
    return next((place[0] for place in keys if now[place] == again.get(place) != then.get(place)), None)


def _misdeclared_effect(contract: Contract, clean: Outcome) -> str | None:
    """An effect that no clean run makes may be a fallback. With a second sign, it is a slip that would hide faults."""
    calls = [event for event in clean.events if isinstance(event, Outbound)]
    strays = [call.route for call in calls if call.role == "undeclared_write"]
    for name, effect in contract.effects.items():
        if any(call.route == effect.route for call in calls):
            continue
        if effect.function is not None and effect.function not in clean.functions:
            return f"effects.{name}.function: the agent never loaded {effect.function}. Give the module's full name"
        if close := difflib.get_close_matches(effect.route, strays, n=1, cutoff=0.8):
            return f"effects.{name}: the agent never sent {effect.route}, and did send {close[0]}, which is undeclared"
    return None


def _reader_of_other_clock(pool: Pool, outcome: Outcome) -> str | None:
    entry = pool.setup.program.entry
    sources = [*outcome.sources, *([entry["target"]] if entry and entry["kind"] == "script" else [])]
    for path in map(Path, sorted(sources)):
        if path.suffix != ".so" and path.is_file() and _OTHER_CLOCKS.search(path.read_bytes()):
            return path.name
    return None


def _leaking(contract: Contract, plan: Plan, first: Outcome, later: Outcome, notes: list[str]) -> Baseline:
    works = [_work(contract, outcome) for outcome in (first, later)]
    made = [", ".join(sorted(work.elements())[:5]) or "nothing" for work in works]
    if first.outside_writes and works[0].total() != works[1].total():
        cause = f"it keeps state in {', '.join(sorted(first.outside_writes)[:3])}, outside its working folder"
    elif works[0].total() == works[1].total():
        cause = "an identity field is random or holds the time, or state is kept outside the working folder"
    else:
        cause = "it keeps state outside its working folder, in a database or at an absolute path"
    problem = (
        f"state is leaking between runs: one clean run committed {made[0]}, and the next {made[1]}. "
        f"Most likely {cause}. Each run must start from nothing, so use a relative path or HOME"
    )
    return Baseline(plan, later, _history(contract, plan, first), notes, problem, can_explore=False)
