"""A value that fits a JSON schema, in any of the dialects that tools and OpenAPI files use."""

from collections.abc import Callable
from typing import Any

MAX_DEPTH = 5

Schema = dict[str, Any]
Leaf = Callable[[Schema, tuple[str, ...]], Any]  # from a scalar's schema, and the names that lead to it
Wanted = Callable[[Schema, tuple[str, ...]], bool]  # whether to give an optional property

_FORMATS = {
    "date": "2030-01-15",
    "date-time": "2030-01-15T10:00:00Z",
    "time": "10:00:00",
    "email": "customer@example.com",
    "uri": "https://example.com/",
    "url": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000001",
}


def example(schema: Schema, root: Schema, leaf: Leaf, wanted: Wanted, path: tuple[str, ...] = ()) -> Any:
    schema = resolve(schema, root)
    kind = kind_of(schema) or ("string" if path else "object")
    if kind == "object":
        found, required = {}, schema.get("required") or ()
        for name, inner in (schema.get("properties") or {}).items() if len(path) <= 2 * MAX_DEPTH else ():
            if name in required or (len(path) < MAX_DEPTH and wanted(resolve(inner, root), (*path, name))):
                found[name] = example(inner, root, leaf, wanted, (*path, name))
        return found
    if kind == "array":
        count = min(schema.get("minItems") or int(len(path) < MAX_DEPTH), 10)
        inner_path = (*path, path[-1] if path else "item")
        return [example(schema.get("items") or {}, root, leaf, wanted, inner_path) for _ in range(count)]
    return leaf(schema, path)


def resolve(schema: Any, root: Schema, depth: int = 0) -> Schema:
    """Follows references, joins `allOf`, and takes the first choice that is not null."""
    if not isinstance(schema, dict) or depth > 4 * MAX_DEPTH:
        return {}
    own = {name: value for name, value in schema.items() if name not in ("$ref", "allOf", "anyOf", "any_of", "oneOf")}
    choices = schema.get("anyOf") or schema.get("any_of") or schema.get("oneOf") or []
    parts = [*schema.get("allOf", ()), *[each for each in choices if kind_of(each) != "null"][:1]]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for name in reference.split("/")[1:]:
            target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        parts.append(target)
    for part in (resolve(each, root, depth + 1) for each in parts):
        properties = (part.get("properties") or {}) | (own.get("properties") or {})
        required = [each.get("required") for each in (part, own) if isinstance(each.get("required"), list)]
        own = part | own | ({"properties": properties} if properties else {})
        own |= {"required": [name for names in required for name in names or ()]} if required else {}
    return own


def kind_of(schema: Any) -> str | None:
    if not isinstance(schema, dict):
        return None
    kinds = schema.get("type") or ("object" if "properties" in schema else None)
    kind = next((each for each in kinds if each != "null"), "null") if isinstance(kinds, list) else kinds
    return kind.lower() if isinstance(kind, str) else None


def stated_value(schema: Schema) -> Any:
    """One that the schema itself offers, or None."""
    examples = schema.get("examples") if isinstance(schema.get("examples"), list) else None
    offers = [schema.get("const")], examples, [schema.get("example")], [schema.get("default")], schema.get("enum")
    return next((offer[0] for offer in offers if offer and offer[0] is not None), None)


def plain_value(schema: Schema, text: str, number: float = 1) -> Any:
    """`text` or `number`, made to fit the schema's type, format and bounds."""
    kind = kind_of(schema)
    if kind in ("integer", "number"):
        above, below = (schema.get(name) for name in ("exclusiveMinimum", "exclusiveMaximum"))
        least = above + 1 if type(above) in (int, float) else schema.get("minimum", number)  # type: ignore[operator]
        most = below - 1 if type(below) in (int, float) else schema.get("maximum", max(least, number))  # type: ignore[operator]
        fitted = min(max(number, least), most)
        return int(fitted) if kind == "integer" or fitted == int(fitted) else fitted
    if kind == "boolean":
        return False
    return (
        _FORMATS.get(schema.get("format", ""))
        or text.ljust(min(schema.get("minLength", 0), 1000), "x")[: schema.get("maxLength")]
    )
