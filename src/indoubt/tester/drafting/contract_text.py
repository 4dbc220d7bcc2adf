"""A draft's tables as a commented TOML file."""

import hashlib
from collections.abc import Iterator
from typing import Any

import tomli_w

from indoubt.tester.drafting.variables import Tables

_HEADING = "# Drafted by `indoubt init`. Declare only what the real services guarantee.\n"
_UNFINISHED = "# Unfinished ({}). The next `indoubt init` replaces this file, unless you edit it.\n"
_ORDER = ("agent", "services", "smtp", "mcp", "postgres", "redis", "effects", "data", "network", "model")
_NAMED = ("services", "smtp", "mcp", "postgres", "redis", "effects")
_REMARKS = {
    ("agent", "env"): "your own variables are not passed on",
    ("agent", "hide"): "saved state that makes the agent skip work; each run starts without it",
    ("agent", "stdin"): "the job's input, given again after each restart",
    ("agent", "then"): "each starts when the one before it has exited 0, and is restarted by itself",
    ("services", "reads"): "they look like writes, and change nothing",
    ("services", "existing"): "its lists start with these, so that the agent has something to work on",
    ("mcp", "reads"): "any other tool counts as a write",
    ("effects", "identity"): "two commits that agree on these are a duplicate",
    ("effects", "unconfirmed_key"): "the agent sends a key, and nobody has said whether the service honours it",
    ("agent", "enqueue"): "it runs once, and then only the queue delivers the job",
    ("data", "state"): "the agent's own progress, which is not judged. If one is an effect, give it a table above",
    ("network", "ignore"): "telemetry, which stays blocked",
}
_ABOUT_SCRIPTS = (
    "# What the model does, step by step. Arguments in `reword` differ on every call, as a real model's do."
)


def write_contract(tables: Tables, comments: dict[tuple[str, ...], list[str]], *, is_finished: bool) -> str:
    sections = []
    for place, keys in _places(tables):
        remarks = (f"# {each}" for each in comments.get(place, ()))
        sections.append("\n".join([f"[{'.'.join(map(_key, place))}]", *_lines(place[0], keys), *remarks]))
    for other in tables.get("model", {}).get("conversations", ()):
        heading = "[[model.conversations]]  # another agent's, or another item's"
        sections.append("\n".join([heading, *_lines("", other)]))
    body = "\n" + "\n\n".join(sections) + "\n"
    return (_HEADING if is_finished else _UNFINISHED.format(_mark(body))) + body


def is_untouched_and_unfinished(text: str) -> bool:
    heading, _, body = text.partition("\n")
    return f"{heading}\n" == _UNFINISHED.format(_mark(body))


def _places(tables: Tables) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    for table in _ORDER:
        if table in _NAMED:
            yield from (((table, name), keys) for name, keys in tables.get(table, {}).items())
        elif table in tables:
            yield (table,), tables[table]


def _mark(body: str) -> str:
    return hashlib.sha256(body.encode(errors="replace")).hexdigest()[:8]


def _lines(table: str, keys: dict[str, Any]) -> Iterator[str]:
    for key, value in keys.items():
        if key == "script":
            yield from [_ABOUT_SCRIPTS] if table else []
            yield from ("script = [", *(f"  {_inline(step)}," for step in value), "]")
        elif key != "conversations" and (value or value is False or (table, key) == ("mcp", "reads")):
            remark = _REMARKS.get((table, key))
            yield f"{key} = {_inline(value)}" + (f"  # {remark}" if remark else "")


def _inline(value: object) -> str:
    if isinstance(value, dict):
        pairs = [f"{_key(name)} = {_inline(inner)}" for name, inner in value.items() if inner is not None]
        return f"{{ {', '.join(pairs)} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(_inline(inner) for inner in value if inner is not None)}]"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").strip()


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).rpartition(" = ")[0]
