"""Reading the files that people write, with errors that name the file, the place and the cause."""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO, get_args, get_origin

import msgspec

from indoubt.common.text import format_size

MAX_INPUT_BYTES = 4 * 1024 * 1024


_TYPE_NAMES = {
    "str": "a string",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


class InputError(Exception):
    """The user's file or command is wrong, and the message says how."""


class _Versioned(msgspec.Struct):
    version: int


def read_text(path: Path, limit_bytes: int = MAX_INPUT_BYTES) -> str:
    with open_text(path, limit_bytes) as file:
        return file.read()


@contextmanager
def open_text(path: Path, limit_bytes: int) -> Iterator[TextIO]:
    try:
        if path.stat().st_size > limit_bytes:
            raise InputError(f"{path}: larger than the limit of {format_size(limit_bytes)}")
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        place = f"byte {error.start}" if len(error.object) + 3 >= path.stat().st_size else "a part"
        raise InputError(f"{path}: {place} is not UTF-8; save the file as UTF-8") from None


def read_toml[Value](path: Path, convert: Callable[[dict[str, Any]], Value]) -> Value:
    text = read_text(path)
    try:
        return convert(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def refuse_newer(version: object, known: int, place: str = "version:") -> None:
    if isinstance(version, int) and version > known:
        raise InputError(f"{place} {version} is from a newer indoubt; upgrade to read it")


def version_of(text: str) -> int:
    """Read by itself, since a newer version's other fields may fit nothing that is known."""
    return msgspec.json.decode(text, type=_Versioned).version


@contextmanager
def at(place: str) -> Iterator[None]:
    """Say where a value that cannot be read is."""
    try:
        yield
    except (ValueError, re.error) as error:
        raise InputError(f"{place}: {error}") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    known = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean {known[close[0]]!r}?"
    return f"expected one of: {', '.join(known.values())}" if known else "none is declared"


def convert_table[Shape: msgspec.Struct](shape: type[Shape], table: object, place: str) -> Shape:
    """Convert field by field, because msgspec's own errors leave out the names of dictionary keys."""
    if not isinstance(table, Mapping):
        raise InputError(f"{place or 'the top level'}: expected a table of keys and values")
    prefix = f"{place}." if place else ""
    fields = {field.name: field for field in msgspec.structs.fields(shape)}
    for key in table:
        if key not in fields:
            raise InputError(f"{prefix}{key}: unknown key; {suggest(key, fields)}")
    values = {key: _convert_value(fields[key].type, value, prefix + key) for key, value in table.items()}
    for name, field in fields.items():
        if field.required and name not in values:
            raise InputError(f"{prefix}{name}: missing; add it{_example(field.type, ', such as ')}")
    return shape(**values)


def _convert_value(kind: Any, value: object, place: str) -> object:
    bare = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    inner = next((part for part in get_args(bare) if isinstance(part, type) and issubclass(part, msgspec.Struct)), None)
    if inner and get_origin(bare) is list and isinstance(value, list) and value:
        return [convert_table(inner, table, f"{place}[{index}]") for index, table in enumerate(value)]
    if inner and get_origin(bare) is not list and value is not None:
        return convert_table(inner, value, place)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if isinstance(value, str) and (choices := _choices(kind)):
            raise InputError(f"{place}: unknown value {value!r}; {suggest(value, choices)}") from None
        cause, _, below = str(error).replace(" | null", "").partition(" - at `$")
        cause = re.sub(r"`([\w |]+)`", lambda found: _in_words(found[1]), cause)
        cause = cause[0].lower() + cause[1:]
        raise InputError(f"{place}{below.rstrip('`')}: {cause}{_example(kind, '; write it like ')}") from None


def _in_words(types: str) -> str:
    return " or ".join(_TYPE_NAMES.get(name, name) for name in types.split(" | "))


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return [choice for choice in get_args(kind) if isinstance(choice, str)]
    return [choice for part in get_args(kind) for choice in _choices(part)]


def _example(kind: Any, lead: str) -> str:
    for note in getattr(kind, "__metadata__", ()):
        if note.examples:
            return f"{lead}{note.examples[0]}"
    return ""
