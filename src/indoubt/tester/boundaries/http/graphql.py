"""GraphQL: a query is a read and a mutation is a write, though both are a POST to one path."""

import re
from dataclasses import dataclass
from typing import Any

lazy import graphql

from indoubt.tester.boundaries.payload import Payload, leaves, read_payload
from indoubt.tester.boundaries.records import Record
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Request

MAX_TOKENS = 20_000
MAX_DEPTH = 30

_LOOKS_LIKE_IT = re.compile(r"\s*(#.*\n\s*)*(\{|(query|mutation|fragment)\b)")
_PLURALS = ("nodes", "edges")
_ERROR_LISTS = re.compile(r"[eE]rrors$")
_COUNT = re.compile(r"[nN]umber$|[cC]ount$|^databaseId$")
_FALSE = re.compile(r"^(has|is|viewer)[A-Z]|^(closed|locked|merged|archived)$")


@dataclass
class GraphqlOperation:
    is_mutation: bool
    names: list[str]  # of its outermost fields
    definition: Any
    fragments: dict[str, Any]

    def answer(self, own: Record | None, earlier: list[tuple[str, Record]]) -> tuple[Payload, list[str]]:
        """Made-up data of the shape that was asked for, and the commits in it. `earlier` has each with its route."""
        shows = [own.id] if own else []
        return {"data": self._select(self.definition, own, earlier, shows, 0)}, shows

    def _select(
        self, node: Any, record: Record | None, earlier: list[tuple[str, Record]], shows: list[str], depth: int
    ) -> Payload:
        if depth > MAX_DEPTH:
            raise UnservedError(f"the agent sent GraphQL that is nested deeper than the limit of {MAX_DEPTH}")
        data: Payload = {}
        for field in node.selection_set.selections:
            if field.kind != "field":
                fragment = self.fragments.get(field.name.value) if field.kind == "fragment_spread" else field
                data |= self._select(fragment, record, earlier, shows, depth + 1) if fragment else {}
                continue
            name = field.name.value
            value: Any
            if _ERROR_LISTS.search(name):
                value = []
            elif field.selection_set is None:
                value = _scalar(name, record)
            elif name in _PLURALS:
                # `comments { nodes }` lists what `addComment` has made.
                thing = node.name.value.lower().removesuffix("s") if getattr(node, "name", None) else "\0"
                made: list[Any] = [each for route, each in earlier if thing in route.rpartition("/")[2].lower()]
                shows += [each.id for each in made]
                value = [self._select(field, each, earlier, shows, depth + 1) for each in made or [None]]
            else:
                value = self._select(field, record, earlier, shows, depth + 1)
            data[(field.alias or field.name).value] = value
        return data


def read_operation(request: Request) -> GraphqlOperation | None:
    is_bare = request.headers.get("content-type", "").startswith("application/graphql")
    if request.method != "POST" or not (is_bare or b"query" in request.body):
        return None
    payload = read_payload(request)
    text, wanted = payload.get("query") or (is_bare and payload.get("body")), payload.get("operationName")
    if not isinstance(text, str) or not _LOOKS_LIKE_IT.match(text):
        return None
    try:
        definitions: Any = graphql.parse(text, no_location=True, max_tokens=MAX_TOKENS).definitions
    except graphql.GraphQLError, RecursionError:
        return None
    fragments = {each.name.value: each for each in definitions if each.kind == "fragment_definition"}
    for each in definitions:
        if each.kind == "operation_definition" and (not wanted or (each.name and each.name.value == wanted)):
            names = [field.name.value for field in each.selection_set.selections if field.kind == "field"]
            return GraphqlOperation(each.operation.value == "mutation", list(dict.fromkeys(names)), each, fragments)
    return None


def _scalar(name: str, record: Record | None) -> Any:
    given = {path.rpartition(".")[2]: value for path, value in leaves(record.payload)} if record else {}
    if name == "id":
        return record.id if record else "stand-in"
    if name in given and name != "query":
        return given[name]
    if name in ("success", "ok") or _FALSE.search(name):
        return name in ("success", "ok")
    if name.endswith("At"):
        return "2030-01-15T10:00:00Z"
    return 1 if _COUNT.search(name) else "https://example.com/" if name.lower().endswith("url") else "stand-in"
