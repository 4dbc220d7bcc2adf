"""A result as plain JSON, with a second text that holds its types, so that a replay gives an equal value or none.

Types are null for plain JSON, and otherwise a list: a kind, and what that kind needs. Rebuilding imports nothing, and
makes only data classes, enums and subclasses of the basic types.
"""

import dataclasses
import enum
import math
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import cycle
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary
lazy from zoneinfo import ZoneInfo

import msgspec

from indoubt.ledger import values
from indoubt.ledger.records import field_names, fields_of, is_model, is_secret, withheld_fields

PLAIN = "null"

FindClass = Callable[[str], Any]  # by its bare name, among those that the effect's function mentions

_SCALARS = {kind.__name__: kind for kind in (Decimal, UUID, bytes, bytearray, datetime, date, time, timedelta)}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES = {kind.__name__: kind for kind in (list, set, dict, int, float, str)}
_encode = msgspec.json.Encoder().encode
_classes_seen: WeakValueDictionary[str, type] = WeakValueDictionary()  # one defined in a function is in no module


class AlteredError(Exception):
    """The value would not come back equal, and of the same type. The message says why."""


def store(value: object) -> tuple[str | None, str]:
    """Its JSON and its types. This never raises, since the effect has happened whatever it returned."""
    try:
        if values.is_plain(value):
            return values.encode_plain(value, _encode), PLAIN
        plain, types = _split(value)
        return values.encode_plain(plain, _encode), values.encode_plain(types, _encode)
    except Exception as error:
        why = str(error) if isinstance(error, AlteredError | values.NotJsonError) else type(error).__name__
    text = None
    with suppress(Exception):  # for a person to look at
        text = values.encode_plain(value, msgspec.json.Encoder(enc_hook=values.dump_unknown).encode)
    return text, _encode(["lost", why]).decode()


def rebuild(text: str | None, types: str, find_class: FindClass) -> Any:
    """Raises AlteredError."""
    try:
        return _Rebuilder(find_class).join(msgspec.json.decode(text or "null"), msgspec.json.decode(types))
    except AlteredError:
        raise
    except Exception as error:
        raise AlteredError(f"it no longer fits its class ({type(error).__name__})") from error


def _split(value: Any) -> tuple[Any, Any]:
    kind, name = type(value), type(value).__name__
    if kind in values.SIMPLE:
        return value, None
    if kind is float:
        return (value, None) if math.isfinite(value) else (repr(value), ["float"])
    if _SEQUENCES.get(name) is kind:
        plain, types = _split_each(value)
        return plain, None if kind is list and types == [None] else [name, types, getattr(value, "maxlen", None)]
    if _MAPPINGS.get(name) is kind:
        return _split_mapping(value)
    if _SCALARS.get(name) is kind:
        return _split_scalar(value)
    if is_secret(value):
        raise AlteredError(f"it holds a {name}, and secrets are not stored")
    if isinstance(value, enum.Enum):
        plain, types = _split(value.value)
        return plain, ["enum", _name_of(kind), types]
    if (fields := fields_of(value)) is not None:
        return _split_record(value, fields)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        plain, types = _split_each(value)
        return plain, ["namedtuple", _name_of(kind), types, kind._fields]
    if isinstance(value, str | int | float | pathlib.PurePath):
        plain, types = _split(values.dump_unknown(value))
        again = kind(values.dump_unknown(value))
        if again == value and getattr(again, "__dict__", None) == getattr(value, "__dict__", None):
            return plain, ["subclass", _name_of(kind), types]
    raise AlteredError(f"it holds a {name}, which is not plain data")


def _split_each(items: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    pairs = list(map(_split, items))
    types = [each for _, each in pairs] or [None]
    return [plain for plain, _ in pairs], types[:1] if types.count(types[0]) == len(types) else types


def _split_mapping(value: Any) -> tuple[Any, Any]:
    if type(value) is dict and all(type(name) is str for name in value):
        pairs = {name: _split(item) for name, item in value.items()}
        types = {name: each for name, (_, each) in pairs.items() if each is not None}
        return {name: plain for name, (plain, _) in pairs.items()}, ["fields", types] if types else None
    plain, entries = {}, []
    for key, item in value.items():
        (key_plain, key_types), (item_plain, item_types) = _split(key), _split(item)
        text = key_plain if isinstance(key_plain, str) else _encode(key_plain).decode()
        while text in plain:
            text += "'"
        plain[text] = item_plain
        entries.append([text, key_plain, key_types, item_types])
    factory = getattr(value, "default_factory", None)
    if factory is not None and factory not in _FACTORIES.values():
        raise AlteredError("it holds a defaultdict with a factory of its own")
    return plain, [type(value).__name__, entries, factory and factory.__name__]


def _split_scalar(value: Any) -> tuple[Any, Any]:
    plain = value.isoformat() if isinstance(value, datetime | time) else msgspec.to_builtins(value)
    zone = getattr(getattr(value, "tzinfo", None), "key", None)
    return plain, [type(value).__name__, zone, getattr(value, "fold", 0)]


def _split_record(value: Any, fields: dict[str, Any]) -> tuple[Any, Any]:
    kind = type(value)
    if withheld := withheld_fields(value):
        raise AlteredError(f"{kind.__name__}.{withheld[0]} is excluded from dumps, so it is not stored")
    rest: dict[str, Any] = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in fields}
    rest.pop("__orig_class__", None)  # typing sets it on an instance of a generic class
    if is_model(kind):
        rest = {"dict": rest, "private": value.__pydantic_private__, "given": sorted(value.model_fields_set)}
    try:
        (plain, types), rest_parts = _split(fields), _split(rest)
    except AlteredError:
        if not _validates_as_itself(value):
            raise
        return msgspec.json.decode(value.model_dump_json(by_alias=True)), ["validated", _name_of(kind)]
    return plain, ["record", _name_of(kind), types, *rest_parts]


def _validates_as_itself(value: Any) -> bool:
    """For a model with a field, such as a URL, that only it knows how to write."""
    with suppress(Exception):
        return bool(type(value).model_validate_json(value.model_dump_json(by_alias=True)) == value)
    return False


def _name_of(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    _classes_seen[name] = kind
    return name


class _Rebuilder:
    def __init__(self, find_class: FindClass) -> None:
        self._find_class = find_class

    def join(self, plain: Any, types: Any) -> Any:
        match types:
            case None:
                return plain
            case ["lost", why]:
                raise AlteredError(why)
            case ["float"]:
                return float(plain)
            case ["fields", inner]:
                return {name: self.join(item, inner.get(name)) for name, item in plain.items()}
            case [name, inner, maxlen] if name in _SEQUENCES:
                items = map(self.join, plain, cycle(inner))
                return deque(items, maxlen) if name == "deque" else _SEQUENCES[name](items)
            case [name, entries, factory] if name in _MAPPINGS:
                pairs = {self.join(key, kind): self.join(plain[text], inner) for text, key, kind, inner in entries}
                return defaultdict(_FACTORIES.get(factory), pairs) if name == "defaultdict" else _MAPPINGS[name](pairs)
            case [name, zone, fold] if name in _SCALARS:
                return _join_scalar(plain, _SCALARS[name], zone, fold)
        return self._join_class(plain, self._class(types[1]), types)

    def _join_class(self, plain: Any, kind: Any, types: list[Any]) -> Any:
        match types:
            case ["enum", _, inner] if issubclass(kind, enum.Enum):
                return kind(self.join(plain, inner))
            case ["subclass", _, inner] if issubclass(kind, str | int | float | pathlib.PurePath):
                return kind(self.join(plain, inner))
            case ["namedtuple", _, inner, names] if issubclass(kind, tuple):
                return kind(**dict(zip(names, map(self.join, plain, cycle(inner)), strict=True)))
            case ["validated", _] if is_model(kind):
                return kind.model_validate_json(_encode(plain))
            case ["record", _, inner, rest, rest_types] if field_names(kind) is not None:
                return _join_record(kind, self.join(plain, inner), self.join(rest, rest_types))
        raise AlteredError(f"{kind.__name__} is no longer the kind of class that it was")

    def _class(self, name: str) -> type:
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        bare_name = path.rpartition("<locals>.")[2]
        for kind in (found, self._find_class(bare_name), _classes_seen.get(name)):
            if isinstance(kind, type):
                return kind
        raise AlteredError(f"its class {path} is not loaded. Import it, or name it in the return annotation")


def _join_scalar(plain: Any, kind: Any, zone: str | None, fold: int) -> Any:
    if kind not in (datetime, time):
        return msgspec.convert(plain, kind)
    moment = kind.fromisoformat(plain).replace(fold=fold)
    if zone is None:
        return moment
    return moment.replace(tzinfo=ZoneInfo(zone))


def _join_record(kind: Any, fields: dict[str, Any], rest: dict[str, Any]) -> Any:
    """With no validator run, since one that has run already might change a value a second time."""
    if issubclass(kind, msgspec.Struct):
        record = kind(**fields)
        for name, item in fields.items():
            msgspec.structs.force_setattr(record, name, item)
        return record
    names, record = field_names(kind) or (), object.__new__(kind)
    declared = {name: fields.pop(name) if name in fields else _default(kind, name) for name in names}
    allows_extra = is_model(kind) and kind.model_config.get("extra") == "allow"
    if fields and not allows_extra:
        raise AlteredError(f"{kind.__name__} no longer has the field {next(iter(fields))}")
    if is_model(kind):
        state = {"__pydantic_private__": rest["private"], "__pydantic_fields_set__": set(rest["given"])}
        state |= {"__dict__": declared | rest["dict"], "__pydantic_extra__": fields if allows_extra else None}
        record.__setstate__(state)
    else:
        for name, item in (declared | rest).items():
            object.__setattr__(record, name, item)
    return record


def _default(kind: Any, name: str) -> Any:
    """Of a field that the class has gained since."""
    if is_model(kind) and not kind.model_fields[name].is_required():
        return kind.model_fields[name].get_default(call_default_factory=True)
    field = getattr(kind, "__dataclass_fields__", {}).get(name)
    if field is not None and field.default is not dataclasses.MISSING:
        return field.default
    if field is not None and field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    raise AlteredError(f"{kind.__name__} has gained the field {name}, which has no default")
