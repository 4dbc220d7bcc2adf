"""What version 1 of the ledger stored: its migration, and how its records are recognised."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from indoubt.history.ledger import Effect
from indoubt.ledger import values
from indoubt.ledger.authority import covers
from indoubt.ledger.tables import EFFECTS, GRANTS, LOG, REQUESTS, address, queue_spaces
from indoubt.store.base import PUT, Query, Reader
from indoubt.store.documents import MAX_INLINE_CHARS, Space

# HttpWriter named its action by the method and the URL, with any password or secret path.
_METHODS = ("POST", "PUT", "PATCH", "DELETE", "GET")
_HTTP_ACTION = re.compile(f"({'|'.join(_METHODS)}) ")
_MAY_HOLD_URL = " OR ".join(f"""body LIKE '%"action":"{method} %'""" for method in _METHODS)
_HTTP_FIELDS = {"body", "method", "params", "url"}
_PUT_ROW = PUT.format(rows="VALUES (?, ?, ?, CAST(nullif(?, '') AS DOUBLE PRECISION), ?)")
_ROWS_PER_PAGE = 20


def upgrade(query: Query) -> None:
    """Moves long texts to rows of their own, and takes URLs out of actions, which pruning does not drop."""
    reader = Reader(query)
    granted = sorted({action for grant in GRANTS.scan(reader) for action in grant.actions})
    own_actions = set()  # of functions, whose authors chose them
    spaces: list[Space[Any]] = [EFFECTS, REQUESTS, *queue_spaces(reader)]
    for space in spaces:
        for key, version, due, body in _rows_to_rewrite(query, space.name):
            record = space.decode(body)
            if space is EFFECTS and record.id is None and (record.payload is None or _http_payload(record)):
                record = replace(record, action=_without_url(record.action, granted))
            elif _HTTP_ACTION.match(getattr(record, "action", "")):
                own_actions.add(address(record.job, record.key))
            for row in space.rows(key, version, due, record, None):
                query(_PUT_ROW, ["" if value is None else value for value in row])
    last = 0
    sql = f"SELECT seq, subject, body FROM indoubt_log WHERE seq > ? AND ({_MAY_HOLD_URL}) ORDER BY seq LIMIT 2000"
    while rows := query(sql, [last]):
        for seq, subject, body in rows:
            entry = LOG.decode(body)
            if entry.step == "call" and subject not in own_actions:
                entry = replace(entry, action=_without_url(entry.action or "", granted))
                query("UPDATE indoubt_log SET body = ? WHERE seq = ?", [msgspec.json.encode(entry).decode(), seq])
        last = rows[-1][0]


def _rows_to_rewrite(query: Query, space: str) -> Iterator[Any]:
    sql = "SELECT key, version, due, body FROM indoubt_documents WHERE space = ? AND key > ? "
    sql += f"AND (length(body) > {MAX_INLINE_CHARS} OR {_MAY_HOLD_URL}) ORDER BY key LIMIT {_ROWS_PER_PAGE}"
    after = ""
    while rows := query(sql, [space, after]):
        yield from rows
        after = rows[-1][0]


def _without_url(action: str, granted: list[str]) -> str:
    """As much stays as a grant spells out, so that the audit still finds the call permitted."""
    if not (method := _HTTP_ACTION.match(action)) or action in granted:
        return action
    return max([method[0], *(each[:-1] for each in granted if covers([each], action))], key=len) + "..."


def _http_payload(record: Effect) -> dict[str, Any] | None:
    if record.origin is not None or '"params":' not in (record.payload or ""):
        return None
    payload = msgspec.json.decode(record.payload or "")
    return payload if isinstance(payload, dict) and payload.keys() == _HTTP_FIELDS else None


def as_shown(record: Effect) -> Effect:
    """An HTTP write's URL stays in its payload until that is pruned, since the digest covers it."""
    if record.origin is not None or not _HTTP_ACTION.match(record.action) or not (payload := _http_payload(record)):
        return record
    return replace(record, payload=values.encode(payload | {"url": "...", "params": payload["params"] and "..."}))


def has_payload(record: Effect, arguments: object, *, has_sets: bool = False) -> bool:
    """Whether version 1 would have stored this payload. It listed the sets inside a model in any order."""
    try:
        plain = msgspec.to_builtins(arguments, enc_hook=values.dump_unknown, str_keys=True, order="sorted")
        text = values.encode_plain(plain)
    except Exception:
        return False
    if values.digest(text) == record.digest:
        return True
    if record.payload is None:
        return False
    stored, given = (_comparable(msgspec.json.decode(each), has_sets) for each in (record.payload, text))
    return values.encode_plain(stored) == values.encode_plain(given)


def _comparable(value: Any, ignores_order: bool) -> Any:
    if isinstance(value, dict):
        return {name: _comparable(item, ignores_order) for name, item in value.items()}
    if isinstance(value, list):
        items = [_comparable(item, ignores_order) for item in value]
        return sorted(items, key=values.encode_plain) if ignores_order else items
    return int(value) if isinstance(value, float) and value.is_integer() else value
