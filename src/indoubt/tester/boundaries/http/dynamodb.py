"""DynamoDB, whose expressions are a language of their own. moto evaluates them, on tables that are made as needed."""

import json
import re
import threading
from collections.abc import Iterator
from typing import Any

from indoubt.history.events import HttpReply
from indoubt.tester.boundaries.effect_store import Write
from indoubt.tester.boundaries.http.profile_stand_in import Asked, ProfileStandIn
from indoubt.tester.boundaries.http.state import StoredObject
from indoubt.tester.boundaries.payload import Payload, digest
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Response

_ACCUMULATES = re.compile(r"\bADD\b|list_append|[+-]", re.IGNORECASE)
_LIKELY_KEYS = (r"(?i)pk|sk", r"(?i)id", r".*(_id|Id)", r".*")
_moto_lock = threading.Lock()  # it keeps state in its classes


class DynamoStandIn(ProfileStandIn):
    """Its state is the list of writes, from which the tables are built again whenever they are not at hand."""

    _backend: Any = None

    def _open_write(self, asked: Asked) -> Call:
        self._learn_keys(asked.payload)
        if "Item" in asked.payload:
            asked.payload = asked.payload | {
                "Key": self._key_of(asked.payload.get("TableName", ""), asked.payload["Item"])
            }
        return super()._open_write(asked)

    def _is_repeatable(self, asked: Asked) -> bool:
        return not any(_ACCUMULATES.search(text) for text in _values_named("UpdateExpression", asked.payload))

    def apply(self, asked: Asked, write: Write) -> tuple[Response, list[str], bool]:
        body = json.loads(asked.request.body)
        items = list(_items_in(body))
        addresses = [self._address_of(table, item) for table, item, _ in items]
        stored = [self._state.objects.get(address) or StoredObject(None, {}) for address in addresses]
        response = self._send(action := asked.request.path[1:], body)
        if response.status >= 300:
            return response, [commit for each in stored for commit in each.commits], False
        self._state.item_writes.append((action, body))
        commit = self.commit_once(asked, write, " ".join(addresses))
        for (table, item, _), address, each in zip(items, addresses, stored, strict=True):
            names, is_guess = self._state.table_keys[table]
            if is_guess and each.digests and digest(item) not in each.digests:
                self.store.report_doubt(
                    f"two different items of {table} have the same {' and '.join(names)}, and only its real key "
                    f"says whether they are one. Name it under [services.{self.store.service}]:\n"
                    f"  table_keys = {{ {json.dumps(table)} = {json.dumps(list(names))} }}"
                )
            self._state.objects[address] = each
            each.note_write(digest(item), commit)
        self._state.repeatable[commit] = ""
        return response, [commit], True

    def _show(self, asked: Asked) -> Answer:
        action, body = asked.request.path[1:], dict(asked.payload)
        self._learn_keys(body)
        if action == "Query":  # as a scan, so that no index need be known
            conditions = (body.pop(name) for name in ("KeyConditionExpression", "FilterExpression") if name in body)
            body["FilterExpression"] = " AND ".join(
                f"({each})" if re.search(r"(?i)\bor\b", each) else each for each in conditions
            )
            action, body = (
                "Scan",
                {name: body[name] for name in body if name not in ("IndexName", "ScanIndexForward", "Limit")},
            )
        if action == "DescribeTable" and body.get("TableName") not in self._state.table_keys:
            response = Response.json(200, {"Table": {"TableName": body.get("TableName"), "TableStatus": "ACTIVE"}})
        elif action == "Scan" and body.get("TableName") not in self._state.table_keys:
            response = Response.json(200, {"Items": [], "Count": 0, "ScannedCount": 0})
        else:
            response = self._send(action, body)
        listed = [(body["TableName"], item) for item in json.loads(response.body).get("Items", ())]
        addresses = [self._address_of(table, item) for table, item, *_ in (*_items_in(body), *listed)]
        stored = [self._state.objects[address] for address in addresses if address in self._state.objects]
        if not stored:
            self.note_guess(asked.event.route)
        return Answer(
            response, HttpReply(asked.event.seq, response.status, [c for each in stored for c in each.commits])
        )

    def _learn_keys(self, body: Payload) -> None:
        """A request that names a key shows the table's. Otherwise a condition, or a likely name, must do."""
        for table, item, is_key in _items_in(body):
            known = self._state.table_keys.get(table)
            if known is not None and not (known[1] and is_key):
                continue
            declared = list(item) if is_key else self._service.table_keys.get(table)
            aliases = body.get("ExpressionAttributeNames", {})
            tested = [
                aliases.get(n, n)
                for n in re.findall(r"attribute_not_exists\(([#\w]+)", body.get("ConditionExpression", ""))
            ]
            likely = ([name for name in item if re.fullmatch(pattern, name)] for pattern in _LIKELY_KEYS)
            guess = next((names[: 2 if names[0].lower() in ("pk", "sk") else 1] for names in likely if names), [])
            names = [name for name in declared or tested or guess if name in item]
            self._state.table_keys[table] = {name: next(iter(item[name])) for name in names[:2]}, not declared
            self._backend = None

    def _key_of(self, table: str, item: Payload) -> Payload:
        return {name: item.get(name) for name in self._state.table_keys.get(table, ({}, True))[0]}

    def _address_of(self, table: str, item: Payload) -> str:
        return f"{table}/{digest(self._key_of(table, item))}"

    def _send(self, action: str, body: Payload) -> Response:
        with _moto_lock:
            if self._backend is None:
                self._backend = _new_backend()
                for table, (names, _) in self._state.table_keys.items():
                    _ask_moto(self._backend, "CreateTable", _table_request(table, names))
                for earlier in self._state.item_writes:
                    _ask_moto(self._backend, *earlier)
            return _ask_moto(self._backend, action, body)


def _new_backend() -> Any:
    try:
        from moto.dynamodb.models import DynamoDBBackend
    except ImportError as error:
        raise UnservedError(f"DynamoDB needs moto: install indoubt with its [aws] extra ({error})") from None
    return DynamoDBBackend("us-east-1", "123456789012")


def _ask_moto(backend: Any, action: str, body: Payload) -> Response:
    from moto.core.request import Request
    from moto.dynamodb.responses import DynamoHandler

    url, kind = "https://dynamodb.us-east-1.amazonaws.com/", {"Content-Type": "application/x-amz-json-1.0"}
    headers = {"X-Amz-Target": f"DynamoDB_20120810.{action}", **kind}
    request = Request.from_values(base_url=url, method="POST", headers=headers, data=json.dumps(body))
    handler: Any = type("Handler", (DynamoHandler,), {"dynamodb_backend": backend})
    try:
        status, _, text = handler.dispatch(request, url, request.headers)
    except Exception as error:
        raise UnservedError(f"the DynamoDB stand-in could not serve {action}: {type(error).__name__}") from None
    return Response(status, text.encode() if isinstance(text, str) else text, kind)


def _table_request(table: str, names: dict[str, str]) -> Payload:
    return {
        "TableName": table,
        "BillingMode": "PAY_PER_REQUEST",
        "KeySchema": [{"AttributeName": n, "KeyType": role} for n, role in zip(names, ("HASH", "RANGE"), strict=False)],
        "AttributeDefinitions": [{"AttributeName": name, "AttributeType": kind} for name, kind in names.items()],
    }


def _items_in(value: Any, table: str = "") -> Iterator[tuple[str, Payload, bool]]:
    """Each item or key that a request names, however deep in a batch, with its table and whether it is a key."""
    if isinstance(value, list):
        yield from (found for each in value for found in _items_in(each, table))
    elif isinstance(value, dict):
        table = value.get("TableName", table)
        for name, inner in value.items():
            if name in ("Item", "Key", "Keys"):
                yield from ((table, each, name != "Item") for each in (inner if name == "Keys" else [inner]))
            elif name == "RequestItems":
                yield from (found for own, each in inner.items() for found in _items_in(each, own))
            elif not name.startswith("Expression"):
                yield from _items_in(inner, table)


def _values_named(name: str, body: Payload) -> list[str]:
    parts = [body, *(part for each in body.get("TransactItems", ()) for part in each.values())]
    return [part[name] for part in parts if name in part]
