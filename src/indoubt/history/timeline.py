"""Histories without what differs between equal runs, so that two can be compared."""

import json
from collections import defaultdict
from itertools import zip_longest
from typing import Any

import msgspec

from indoubt.history.record import History

Timeline = list[dict[str, Any]]

_DROPPED = {"time", "payload", "expires", "updated", "available", "lease_until", "owner", "token", "evidence_ref"}
_DROPPED |= {"doubt_since", "budget_since", "key_expires", "deadline_remaining_ms", "leftover_processes"}
_DROPPED |= {"could_meet", "is_same_state", "idle_seconds"}
# Libraries' own files come and go, so one of these is part of a timeline only if it was struck.
_UNSTEADY = ("file.write", "file.lock", "worker.trigger", "database.query", "database.commit")
_ALIASED = ("pid", "digest", "id", "request", "shows", "path", "source")


def compare_timelines(first: History, second: History) -> str | None:
    """The first event that differs. Concurrent calls may come in either order, so each one's events stay together."""
    timelines = (normalise(by_strand(msgspec.to_builtins(history.events))) for history in (first, second))
    for one, other in zip_longest(*timelines):
        if one != other:
            return f"{json.dumps(one)[:300]} in one run is {json.dumps(other)[:300]} in the other"
    return None


def by_strand(events: Timeline) -> Timeline:
    strands: dict[int, str] = {}
    turns: dict[int, int] = {}  # how many workers had started by each event
    turn = 0
    placed = []
    struck = {event["target"] for event in events if event["event"] == "fault"}
    for event in events:
        if event["event"] in _UNSTEADY and event["seq"] not in struck:
            continue
        seq, about = event.pop("seq"), event.pop("request", None) or event.pop("target", None)
        turn += event["event"] == "worker.start" and not event.get("is_subgraph")
        own = [event["event"], event.get("route"), event.get("identity"), event.get("branch")]
        strands[seq] = strands.get(about or 0) or json.dumps(own, sort_keys=True)
        if "key" in event:
            event["key"] = True  # keys are numbered in the order that they arrive
        # A fault belongs with the event that it struck, even if it took effect under the next worker.
        turns[seq] = turns.get(about or 0, turn) if event["event"] == "fault" else turn
        placed.append((turns[seq], strands[seq], seq, event))
    return [event for *_, event in sorted(placed, key=lambda place: place[:3])]


def normalise(events: Timeline) -> Timeline:
    """Times go. Process ids, digests and generated ids become aliases that keep which were equal."""
    aliases: dict[bool, dict[object, str]] = defaultdict(dict)

    def clean(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(key, inner) for key, inner in value.items() if key not in _DROPPED}
        if isinstance(value, list | tuple):
            cleaned = [clean("id" if name == "effects" and is_claim else name, inner) for inner in value]
            # Tables are stored in the order of their random ids.
            return sorted(cleaned, key=repr) if name in ("requests", "messages") else cleaned
        if name in _ALIASED and (name == "pid" or isinstance(value, str)):
            seen = aliases[name == "pid"]
            return seen.setdefault(value, f"#{len(seen) + 1}")
        return value

    timeline = []
    for event in events:
        is_claim = event["event"] in ("claim", "note")
        timeline.append(clean("", event))
    return timeline
