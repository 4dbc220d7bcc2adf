"""A profile made from an OpenAPI 3 or Swagger 2 file."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
lazy import yaml

from indoubt.common.inputs import read_text
from indoubt.tester.boundaries.http.keys import apparent_place
from indoubt.tester.boundaries.http.profile import Keys, Operation, Paging, Profile, Reply, most_literal_first
from indoubt.tester.boundaries.schema_example import Schema, example, kind_of, plain_value, resolve, stated_value
from indoubt.tester.contract.routes import METHODS, SAFE_METHODS, normalise_route

MAX_SPEC_BYTES = 32 * 2**20

_READS = re.compile(r"(^|[/:_])(search|query|token|validate|preview)/?$", re.IGNORECASE)
_SIZES = ["limit", "per_page", "page_size", "pageSize", "perPage"]
_DOES: dict[str, Any] = {"POST": "create", "PUT": "put", "PATCH": "change", "DELETE": "delete"}


def read_openapi(path: Path) -> Profile:
    """Raises ValueError or InputError."""
    spec = _parse(read_text(path, MAX_SPEC_BYTES), path.name)
    try:
        return _Spec(spec).as_profile(path.name)
    except (TypeError, AttributeError, LookupError, RecursionError) as error:
        raise ValueError(f"{path.name} does not follow OpenAPI ({type(error).__name__}: {error})") from None


def _parse(text: str, name: str) -> Schema:
    try:
        if text.lstrip().startswith("{"):
            spec = msgspec.json.decode(text)
        else:
            spec = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (msgspec.DecodeError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON or YAML: {' '.join(str(error).split())}") from None
    if not isinstance(spec, dict) or not isinstance(spec.get("paths"), dict) or not spec["paths"]:
        raise ValueError(f"{name} has no `paths`, so it is not an OpenAPI file")
    return spec


class _Spec:
    def __init__(self, spec: Schema) -> None:
        self._spec = spec
        self._routes: dict[str, Operation] = {}
        self._objects: dict[str, Any] = {}
        self._errors: dict[str, Reply] = {}

    def as_profile(self, name: str) -> Profile:
        spec = self._spec
        base = (spec.get("basePath") or urlsplit((spec.get("servers") or [{}])[0].get("url", "")).path).rstrip("/")
        for path, item in spec["paths"].items():
            methods = resolve(item, spec)
            for method in (each for each in METHODS if each.lower() in methods and str(path).startswith("/")):
                self._add(method, re.sub(r"\{[^}]*\}", lambda part: re.sub(r"[^\w{}]", "_", part[0]), path), methods)
        # A URL in a variable has no path, so the agent may send each route with or without the server's.
        based = {route.replace(" ", f" {base}", 1): operation for route, operation in self._routes.items()}
        return most_literal_first(
            Profile(
                name=str(spec.get("info", {}).get("title") or name),
                source=name,
                keys=Keys(source=name),
                paging=Paging(size=_SIZES, offset=["offset"], page="page"),
                errors=self._errors,
                objects=self._objects,
                routes=based | self._routes if "{" not in base else self._routes,
            )
        )

    def _add(self, method: str, path: str, methods: Schema) -> None:
        operation, spec = methods[method.lower()], self._spec
        responses = {str(code): resolve(each, spec) for code, each in (operation.get("responses") or {}).items()}
        success = min((code for code in responses if code.startswith("2")), default="default")
        for code in (code for code in responses if code[0] in "45" and code.isdecimal() and code not in self._errors):
            if schema := self._body_of(responses[code]):
                self._errors[code] = Reply(reply=self._template(schema))
        schema = self._body_of(responses.get(success, {}))
        collection, _, last = path.rstrip("/").rpartition("/")
        is_item = last.startswith("{") and last.endswith("}")
        fields: dict[str, Any] = {
            "does": _DOES.get(method, "read"),
            "reply": self._template(schema, last.strip("{}")) if schema else None,
        }
        fields |= {
            "kind": collection if is_item else path.rstrip("/"),
            "status": int(success) if success.isdecimal() else 200,
        }
        if method == "POST" and _READS.search(path):
            fields["does"] = "read"
        elif method == "POST":
            fields["id"] = (
                "{new.number}"
                if kind_of(resolve(schema.get("properties", {}).get("id"), spec)) == "integer"
                else "{new.uuid}"
            )
        elif method == "PATCH":
            fields["repeat"] = "again"  # HTTP does not promise that it may be repeated
        elif method in SAFE_METHODS and "post" in methods and not is_item:
            fields |= self._as_list(schema, fields["kind"])
        parameters = [
            resolve(each, spec) for each in (*methods.get("parameters", ()), *operation.get("parameters", ()))
        ]
        headers = {each["name"].lower(): "" for each in parameters if each.get("in") == "header"}
        place = apparent_place(
            headers, self._body_of(resolve(operation.get("requestBody"), spec)).get("properties", {})
        )
        if place.header or place.argument:
            fields["key"] = f"{{header.{place.header.lower()}}}" if place.header else f"{{{place.argument}}}"
        self._routes[normalise_route(f"{method} {path}")] = Operation(**fields)

    def _as_list(self, schema: Schema, kind: str) -> dict[str, Any]:
        inner = {name: resolve(each, self._spec) for name, each in (schema.get("properties") or {}).items()}
        name = next((name for name in inner if kind_of(inner[name]) == "array"), None)
        if kind_of(schema) != "array" and name is None:
            return {}
        self._objects[kind] = self._template((schema if name is None else inner[name]).get("items", {}))
        if name is None:
            return {"does": "list", "reply": "{records}"}
        wrapper = example(schema, self._spec, _last_page, lambda _, path: len(path) == 1)
        return {"does": "list", "reply": wrapper | {name: "{records}"}}

    def _body_of(self, message: Schema) -> Schema:
        contents = [each for kind, each in (message.get("content") or {}).items() if "json" in kind or kind == "*/*"]
        return resolve(contents[0].get("schema") if contents else message.get("schema"), self._spec)

    def _template(self, schema: Schema, id_part: str = "id") -> Any:
        def leaf(inner: Schema, path: tuple[str, ...]) -> Any:
            value = msgspec.to_builtins(stated_value(inner))
            value = plain_value(inner, "stand-in") if value is None else value
            default = msgspec.json.encode(value).decode()
            if not path or not re.fullmatch(r"[\w.-]+", names := ".".join(path)) or re.search("[{}]", default):
                return value
            return f"{{{f'id|{id_part}' if names == 'id' and id_part.isidentifier() else names}={default}}}"

        return example(schema, self._spec, leaf, lambda _, path: len(path) < 3 and not path[-1].startswith("error"))


def _last_page(schema: Schema, path: tuple[str, ...]) -> Any:
    if re.search("total|count", path[-1], re.IGNORECASE):
        return "{page.total}"
    if kind_of(schema) == "boolean":
        return "{page.has_more}"
    return (
        None
        if re.search("next|prev|cursor|token", path[-1], re.IGNORECASE)
        else stated_value(schema) or plain_value(schema, "")
    )
