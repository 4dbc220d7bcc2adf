"""The clean runs. They show what the job is, which fields are noise, and which shortcuts are safe for this agent."""

import difflib
import functools
import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from indoubt.checker import grade
from indoubt.history.events import (
    Blocked,
    Commit,
    FileLock,
    FileWrite,
    LedgerEntry,
    Outbound,
    RunEnd,
    Undo,
    WorkerExit,
    describe_identity,
    is_request,
)
from indoubt.history.ledger import Entry
from indoubt.history.record import Expected, History, Terms
from indoubt.history.schedule import Schedule, as_text
from indoubt.tester.boundaries.data.calibration import learn_usual_rows
from indoubt.tester.boundaries.learning import Calibration
from indoubt.tester.contract.model import Contract
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.saved_state import describe_outside_reads, find_saved_state, is_no_op
from indoubt.tester.faults import Traits
from indoubt.tester.runner.plan import Plan, RunOutcome

# Enough to change every part of a timestamp from the day down.
CLOCK_SHIFT_SECONDS = 86_400 + 3_600 + 60 + 1.0

# Ways to read the time that the virtual clock cannot reach.
_FILES_CLOCK = re.compile(rb"st_[mc]time|get[mc]time")
_SQLITES_CLOCK = re.compile(rb"'now'|CURRENT_TIMESTAMP|unixepoch", re.IGNORECASE)


@dataclass
class Baseline:
    """The clean run, and the plan that it has shown to be safe."""

    plan: Plan
    outcome: RunOutcome
    history: History
    notes: list[str] = field(default_factory=list)
    can_explore: bool = True
    traits: Traits = field(default_factory=Traits)


def learn_baseline(pool: Pool) -> Baseline:
    contract, cold = pool.setup.contract, pool.setup.options.cold
    plan = Plan(Schedule("first"), jumps=not cold)
    first = pool.run_first(plan)
    if first.observations.relays:
        plan = replace(plan, calibration=Calibration(relays=frozenset(first.observations.relays)))
        first = pool.run(plan)
    notes = []
    if plan.jumps and (reader := _reader_of_other_clock(pool, first)):
        notes.append(f"Waits take real time, because {reader} reads a file's or SQLite's clock.")
        plan = replace(plan, jumps=False)
        if not _completed(contract, first):
            first = pool.run(plan)
    if not _completed(contract, first):
        doubts = _saved_state(pool, plan, notes) if is_no_op(first.events) else []
        return Baseline(plan, first, clean_history(contract, plan, first, doubts), notes, can_explore=False)
    doubts = [*_unattached_hooks(pool, first), *_misdeclared_effects(contract, first)]
    if not doubts and _leaves_work_undone(contract, first):
        doubts = _saved_state(pool, plan, notes)
    if doubts:
        return Baseline(plan, first, clean_history(contract, plan, first, doubts), notes, can_explore=False)

    # A fork's quirk or the shifted date can each make a difference, so only a plain run can show a leak.
    plan = replace(plan, schedule=Schedule("second"), forks=pool.can_fork, finds_concurrency=True)
    is_shifted = plan.jumps and pool.setup.has_clock
    second = _run_later(pool, replace(plan, shift_seconds=CLOCK_SHIFT_SECONDS if is_shifted else 0.0))
    if _work(contract, second) != _work(contract, first) and (plan.forks or is_shifted):
        second = _run_later(pool, replace(plan, forks=False))
    if _work(contract, second) != _work(contract, first):
        return _leaking(contract, plan, first, second, notes)

    calibration = replace(
        plan.calibration,
        volatile_fields=_volatile_fields(first, second),
        rows=learn_usual_rows(first.observations.transactions, second.observations.transactions),
        frameworks_files=frozenset(second.observations.frameworks_files),
    )
    plan = replace(plan, schedule=Schedule(), calibration=calibration, finds_concurrency=False)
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
    seen = clean.observations
    calibration = replace(calibration, good_results=dict(seen.tool_results), good_words=seen.tool_words)
    calls = sum(map(is_request, clean.events))
    plan = replace(plan, calibration=calibration, usual_calls=calls, kills_at_rest=seen.writes_in_background)
    return Baseline(plan, clean, clean_history(contract, plan, clean), notes, traits=_traits(pool, second, clean))


def _traits(pool: Pool, second: RunOutcome, clean: RunOutcome) -> Traits:
    options = pool.setup.options
    paths = [{event.path for event in run.events if isinstance(event, FileWrite | FileLock)} for run in (second, clean)]
    return Traits(
        has_clock=pool.setup.has_clock,
        handles_sigterm=second.observations.handles_sigterm,
        concurrent_routes=frozenset(second.observations.concurrent_routes),
        usual_paths=frozenset(paths[0] & paths[1]),
        tries_every_order=options.prune == "none",
        only_kinds=tuple(options.faults),
    )


def clean_history(contract: Contract, plan: Plan, clean: RunOutcome, doubts: Sequence[str] = ()) -> History:
    return History(contract=_terms(contract, clean), schedule=plan.schedule, doubts=list(doubts), events=clean.events)


def _terms(contract: Contract, clean: RunOutcome) -> Terms:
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


def _committed(outcome: RunOutcome) -> Iterator[Outbound]:
    undone = {event.id for event in outcome.events if isinstance(event, Undo)}
    for commit in (event for event in outcome.events if isinstance(event, Commit) and event.id not in undone):
        if isinstance(write := outcome.events[commit.request - 1], Outbound):
            yield write


def _enqueued(outcome: RunOutcome) -> Iterator[Entry]:
    entries = (event.entry for event in outcome.events if isinstance(event, LedgerEntry))
    return (entry for entry in entries if (entry.step, entry.status) == ("commit", "COMMITTED"))


def _completed(contract: Contract, outcome: RunOutcome) -> bool:
    """Whether faults are worth trying: the job ran to its end, even if it broke a rule on the way."""
    end = outcome.events[-1]
    if not isinstance(end, RunEnd) or end.reason != "exit":
        return False
    # A blocked call rules out a pass, but what the faults then find is still true.
    if any(isinstance(event, Blocked) for event in outcome.events):
        has_died = any(isinstance(event, WorkerExit) and event.code for event in outcome.events)
        return not has_died and any(write.role == "write" for write in _committed(outcome))
    return grade(clean_history(contract, Plan(Schedule()), outcome)).verdict != "inconclusive"


def _work(contract: Contract, outcome: RunOutcome) -> Counter[str]:
    """What a run committed. Default identities are left out, because their noise is not yet known."""
    work = Counter(entry.key or "" for entry in _enqueued(outcome))
    for write in _committed(outcome):
        if write.role == "write":
            effect = contract.effects.get(write.effects[0])
            work[describe_identity(write.effects[0], write.identity if effect and effect.identity else {})] += 1
    return work


def _run_later(pool: Pool, plan: Plan) -> RunOutcome:
    effects = pool.setup.contract.effects.values()
    if not plan.shift_seconds and (not effects or any(effect.identity is None for effect in effects)):
        time.sleep(1 - time.time() % 1)  # so that a timestamp in whole seconds differs too
    return pool.run(plan)


def _values(outcome: RunOutcome) -> dict[tuple[str, str | None], list[str]]:
    """Each effect's values for each field, whatever the order of its writes. The field None is the key."""
    values: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for write in outcome.observations.writes:
        values[write.effect, None].append(write.key or "")
        for name, value in write.fields.items():
            values[write.effect, name].append(as_text(value))
    return {place: sorted(found) for place, found in values.items()}


def _volatile_fields(first: RunOutcome, second: RunOutcome) -> dict[str, frozenset[str]]:
    before, after = _values(first), _values(second)
    volatile = defaultdict(set)
    for effect, name in before.keys() | after.keys():
        if name is not None and before.get((effect, name)) != after.get((effect, name)):
            volatile[effect].add(name)
    return {effect: frozenset(names) for effect, names in volatile.items()}


def _fault_of_forking(pool: Pool, fresh: RunOutcome, fork: RunOutcome, other_fork: RunOutcome) -> str | None:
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


def _effect_keyed_by_time(first: RunOutcome, shifted: RunOutcome, clean: RunOutcome) -> str | None:
    now, then, again = (_values(outcome) for outcome in (first, shifted, clean))
    keys = [place for place in now if place[1] is None]
    return next((place[0] for place in keys if now[place] == again.get(place) != then.get(place)), None)


def _leaves_work_undone(contract: Contract, clean: RunOutcome) -> bool:
    """Whether the contract names work, other than a fallback or an undoing, that the run did not do."""
    effects = contract.effects.items()
    optional = {each for name, effect in effects if effect.instead_of for each in (name, effect.instead_of)}
    optional |= {name for name, effect in effects if effect.undoes or effect.expect == []}
    made = {write.effects[0] for write in _committed(clean) if write.role == "write"}
    violations = grade(clean_history(contract, Plan(Schedule()), clean)).violations
    return bool(contract.effects.keys() - optional - made) or any(each.code == "FALSE_SUCCESS" for each in violations)


def _saved_state(pool: Pool, plan: Plan, notes: list[str]) -> list[str]:
    """What is shown is returned as a doubt, and what is only suspected goes into the notes."""
    setup = replace(pool.setup, options=replace(pool.setup.options, watcher=None))
    with closing(Pool(setup, traces_reads=True)) as tracing:
        run_without = functools.cache(lambda patterns: tracing.run(replace(plan, hidden=patterns)))
        patterns = find_saved_state(setup, run_without)
        with_all = run_without(())
    if not patterns:
        if is_no_op(with_all.events) and (suspicion := describe_outside_reads(with_all)):
            notes.append(suspicion)
        return []
    return [
        f"saved state in your folder makes the agent skip its work: it does more without {' and '.join(patterns)}. "
        "To start each run without that, and leave your copy as it is, add under [agent]:\n"
        f"  hide = {json.dumps([*pool.setup.contract.agent.hide, *patterns])}"
    ]


def _unattached_hooks(pool: Pool, first: RunOutcome) -> Iterator[str]:
    """The faults behind such a hook would never be tried, and that would look like a pass."""
    for needs in pool.setup.needs.values():
        for hook, problem in needs.required_hooks.items():
            if hook in first.observations.hooks:
                continue
            if first.observations.has_handshake:
                yield problem
            else:
                yield f"{problem.partition(':')[0]}: this needs Python 3.9 or newer, and the agent ran none"


def _misdeclared_effects(contract: Contract, clean: RunOutcome) -> Iterator[str]:
    """An effect that no clean run makes may be a fallback. With a second sign, it is a slip that would hide faults."""
    calls = [event for event in clean.events if isinstance(event, Outbound)]
    strays = [call.route for call in calls if call.role == "undeclared_write"]
    for name, effect in contract.effects.items():
        if any(call.route == effect.route for call in calls):
            continue
        if close := difflib.get_close_matches(effect.route, strays, n=1, cutoff=0.8):
            yield f"effects.{name}: the agent never sent {effect.route}, and did send {close[0]}, which is undeclared"


def _reader_of_other_clock(pool: Pool, outcome: RunOutcome) -> str | None:
    sources = {*map(Path, outcome.observations.sources), pool.setup.program.runtime.script}
    has_sqlite = "postgres" not in pool.setup.contract.tables or any(
        isinstance(event, FileWrite) and event.change == "commit" for event in outcome.events
    )
    for path in sorted(filter(None, sources)):
        text = path.read_bytes() if path.suffix != ".so" and path.is_file() else b""
        if _FILES_CLOCK.search(text) or (has_sqlite and _SQLITES_CLOCK.search(text)):
            return path.name
    return None


def _leaking(contract: Contract, plan: Plan, first: RunOutcome, later: RunOutcome, notes: list[str]) -> Baseline:
    works = [_work(contract, outcome) for outcome in (first, later)]
    made = [", ".join(sorted(work.elements())[:5]) or "nothing" for work in works]
    if works[0].total() == works[1].total():
        cause = "an identity field is random or holds the time"
    else:
        cause = "it keeps state in a database that `allow` lets through, or what it does depends on chance or the time"
    problem = (
        f"state is leaking between runs: one clean run committed {made[0]}, and the next {made[1]}. "
        f"Most likely {cause}. Each run must start from the same state"
    )
    return Baseline(plan, later, clean_history(contract, plan, first, [problem]), notes, can_explore=False)
