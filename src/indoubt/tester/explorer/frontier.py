"""The schedules one fault deeper than some finished runs. They are counted without being built."""

import bisect
import hashlib
import itertools
import random
from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec

from indoubt.history.events import FaultKind, Phase
from indoubt.history.record import History
from indoubt.history.report import Skip
from indoubt.history.schedule import Fault, Fingerprint, Schedule
from indoubt.tester.boundaries.registry import CALL_TYPES
from indoubt.tester.contract.model import Contract
from indoubt.tester.explorer.points import FaultPoint, find_points
from indoubt.tester.explorer.pruning import Rejoining, state_keys
from indoubt.tester.faults import CATALOG, FaultVariant, Traits, leaves_doubt
from indoubt.tester.options import Options

_REJOINED = 7  # less likely than any two faults that meet
_POINTS_PER_SHARD = 4


class _Parent(NamedTuple):
    schedule: Schedule
    points: list[FaultPoint]
    states: list[tuple[int, bytes]]
    rejoined: int | None

    @property
    def has_local(self) -> bool:
        return any(_is_local(fault, fault.kind) for fault in self.schedule.faults)


class _Group(NamedTuple):
    """Faults at one point that are equally likely to find something."""

    parent: Schedule
    address: Fault
    variants: list[FaultVariant]
    picks: list[int]
    rank: int  # of the point's first variant, in the order that makes the best example


class _Tier(NamedTuple):
    unlikeliness: int
    is_local: bool  # one of its faults is at a file, or a second copy. There are far more such pairs than others


class Level(NamedTuple):
    schedules: list[Schedule]  # the likeliest first
    ranks: list[int]
    left_out: int
    skipped: Counter[Skip]


class Frontier:
    def __init__(self, contract: Contract, options: Options, clean: History, traits: Traits) -> None:
        self._contract, self._traits = contract, traits
        self._prune, self._shard = "none" if options.cold else options.prune, options.shard
        self._rejoining = Rejoining(clean)
        self._parents: dict[int, _Parent] = {}
        self._states: set[bytes] = set()  # whose futures are explored, at this depth or a shallower one
        self._variants: dict[str, list[FaultVariant]] = {}  # most points have the same

    def extend(self, rank: int, history: History, states: list[tuple[int, str]]) -> None:
        points = sorted(find_points(history, self._contract, self._traits), key=lambda p: -len(p.variants))
        points = [p._replace(variants=self._variants.setdefault(repr(p.variants), p.variants)) for p in points]
        keys = [] if self._prune == "none" else state_keys(history, states)
        self._parents[rank] = _Parent(history.schedule, points, keys, self._rejoining.first_call(history))

    def take(self, most: int, seed: str | None = None, *, most_local: int | None = None) -> Level:
        """Where they do not all fit, the last likelihood that does is sampled. With a seed, all of them are."""
        skipped: Counter[Skip] = Counter()
        tiers = self._groups_by_likelihood(skipped)
        self._parents = {}
        if seed is not None:
            tiers = {_Tier(0, False): [group for groups in tiers.values() for group in groups]}
        chosen: dict[Fingerprint, tuple[Schedule, int]] = {}
        left_out = 0
        local_room = most if most_local is None else most_local
        for tier, groups in sorted(tiers.items()):
            starts = [0, *itertools.accumulate(len(group.picks) for group in groups)]
            total, room = starts[-1], max(0, most - len(chosen))
            if tier.is_local:
                room = min(room, local_room)
                local_room -= min(room, total)
            numbers = range(total) if total <= room else sorted(random.Random(seed or "").sample(range(total), room))
            left_out += total - len(numbers)
            for number in numbers:
                group = groups[at := bisect.bisect_right(starts, number) - 1]
                pick = group.picks[number - starts[at]]
                fault = msgspec.structs.replace(group.address, **group.variants[pick])
                schedule = Schedule(group.parent.seed, [*group.parent.faults, fault])
                # Concurrent requests can yield the same faults in either order.
                chosen.setdefault(schedule.fingerprint(), (schedule, group.rank + pick))
        return Level([each for each, _ in chosen.values()], [rank for _, rank in chosen.values()], left_out, skipped)

    def _groups_by_likelihood(self, skipped: Counter[Skip]) -> dict[_Tier, list[_Group]]:
        tiers: dict[_Tier, list[_Group]] = defaultdict(list)
        rank = 0
        # Only the first to reach a state goes on from it, so those with the larger budget come first.
        for _, parent in sorted(self._parents.items(), key=lambda each: (each[1].has_local, each[0])):
            known_after = min((length for length, key in parent.states if key in self._states), default=None)
            self._states.update(key for _, key in parent.states)
            base = sum(_unlikeliness(_point_of(fault), fault.kind, fault.phase) for fault in parent.schedule.faults)
            for point in parent.points:
                is_on_path = point.is_call or point.address.event.startswith("file.")
                has_rejoined = is_on_path and parent.rejoined is not None and point.seq >= parent.rejoined
                if known_after is not None and point.seq > known_after:
                    skipped["same_state"] += len(point.variants)
                elif has_rejoined and self._prune == "likely":
                    skipped["rejoined"] += len(point.variants)
                else:
                    picks = defaultdict(list)
                    for pick, variant in enumerate(point.variants):
                        if parent.schedule.faults or self._is_own(point, pick, len(parent.points)):
                            own = _unlikeliness(point, variant["kind"], variant.get("phase"))
                            is_local = parent.has_local or _is_local(point.address, variant["kind"])
                            picks[_Tier(base + own + (_REJOINED if has_rejoined else 0), is_local)].append(pick)
                    for tier, each in picks.items():
                        tiers[tier].append(_Group(parent.schedule, point.address, point.variants, each, rank))
                rank += len(point.variants)
        return tiers

    def _is_own(self, point: FaultPoint, pick: int, points: int) -> bool:
        """A shard has some first faults, and all that follows from them. So it needs nothing from another."""
        if self._shard is None:
            return True
        number, shards = self._shard
        # The faults at one point often lead to one state, so they stay together if there are points enough.
        mark = point.address, point.variants[pick] if points < _POINTS_PER_SHARD * shards else None
        digest = hashlib.sha256(msgspec.json.encode(mark, order="sorted")).digest()
        return int.from_bytes(digest) % shards == number - 1


def _unlikeliness(point: FaultPoint, kind: FaultKind, phase: Phase | None) -> int:
    """A write that lands unheard of is the likeliest, and a read or a model call the least likely."""
    if point.address.effect is not None:
        return int(not leaves_doubt(kind, phase)) + CATALOG[kind].rarity
    return (2 if point.is_call and not point.is_lookup else 1) + CATALOG[kind].rarity


def _is_local(address: Fault, kind: FaultKind) -> bool:
    is_plentiful = address.event.startswith(("file.", "database.query"))
    return is_plentiful or CATALOG[kind].worker in ("gives_way", "is_overtaken")


def _point_of(fault: Fault) -> FaultPoint:
    is_call = any(each.event == fault.event and each.is_request for each in CALL_TYPES)
    is_call = is_call and fault.event != "database.commit"
    return FaultPoint(fault, [], 0, is_call)
