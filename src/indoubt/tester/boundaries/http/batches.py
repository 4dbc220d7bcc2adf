"""A batch of which the last entry fails. It is one effect, which is committed when that entry has been sent again."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from indoubt.tester.boundaries.effect_store import Write
from indoubt.tester.net.http_server import Request


@dataclass
class UnfinishedBatch:
    digest: str | None
    request: Request = field(compare=False)
    write: Write = field(compare=False)


def entries_of(request: Request, name: str) -> Any:
    """A list, or a list for each table."""
    return json.loads(request.body).get(name) or []


def count_entries(entries: Any) -> int:
    return sum(map(len, entries.values())) if isinstance(entries, dict) else len(entries)


def split_off_last(entries: Any) -> tuple[Any, Any]:
    if isinstance(entries, list):
        return entries[:-1], entries[-1:]
    table = list(entries)[-1]
    return entries | {table: entries[table][:-1]}, {table: entries[table][-1:]}


def as_whole_batch(request: Request, unfinished: UnfinishedBatch, name: str) -> Request | None:
    """The batch's first request, if this one holds just its failed entry."""
    failed = split_off_last(entries_of(unfinished.request, name))[1]
    is_rest = _without_ids(entries_of(request, name)) == _without_ids(failed)
    return replace(request, body=unfinished.request.body) if is_rest else None


def _without_ids(entries: Any) -> Any:
    """An entry's id only tells it from the others in its request."""
    return entries if isinstance(entries, dict) else [entry | {"Id": None} for entry in entries]
