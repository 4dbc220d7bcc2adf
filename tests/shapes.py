"""Values of every kind that the ledger stores. Their classes are here, so that another process can load them."""

import dataclasses
import enum
from collections import OrderedDict, deque
from datetime import UTC, timedelta, timezone
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import pydantic
from hypothesis import strategies as st


class Colour(enum.Enum):
    RED = 1
    BLUE = "blue"


@dataclasses.dataclass
class Paid:
    detail: Any


@dataclasses.dataclass
class Declined:
    detail: Any


class Order(pydantic.BaseModel):
    detail: Any
    tags: set[str] = set()


class Line(msgspec.Struct):
    detail: Any


class Pair(NamedTuple):
    first: Any
    second: Any


texts = st.sampled_from(["", "a", "b", "1", "$set", "$tuple", "@", "null", "é", "\0"]) | st.text(max_size=4)
zones = st.sampled_from([None, UTC, timezone(timedelta(hours=2)), ZoneInfo("Europe/Paris")])
scalars = st.one_of(
    st.none(),
    st.integers(2, 5) | st.integers(2, 2**80) | st.integers(max_value=-1),  # never 0 or 1, which equal a bool
    st.booleans(),
    st.floats(allow_nan=False).filter(lambda number: number not in (0, 1)),
    st.decimals(2, 100, places=2),
    texts,
    st.binary(max_size=3),
    st.uuids(),
    st.dates(),
    st.times(),
    st.timedeltas(),
    st.builds(
        lambda day, zone: day.replace(year=2027, day=10, tzinfo=zone),
        st.datetimes().filter(lambda d: d.day < 29),
        zones,
    ),
    st.sampled_from([*Colour, PurePosixPath("a"), PurePosixPath("a/b")]),
)
hashables = st.recursive(
    scalars, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=4), max_leaves=5
)


def _containers(inner):
    return st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.sets(hashables, max_size=4),
        st.sets(texts, min_size=3, max_size=6),
        st.dictionaries(texts, inner, max_size=3),
        st.dictionaries(hashables, inner, max_size=3),
        st.builds(Paid, inner),
        st.builds(Declined, inner),
        st.builds(Line, inner),
        st.builds(Pair, inner, inner),
        st.builds(Order, detail=inner, tags=st.sets(texts, max_size=5)),
    )


payloads = st.recursive(scalars, _containers, max_leaves=8)
results = payloads | st.builds(deque, st.lists(payloads, max_size=2)) | st.builds(OrderedDict, a=payloads)


def types_in(value):
    """Equal only for values whose parts have the same types."""
    if isinstance(value, Paid | Declined | Line | Order):
        return type(value), types_in(value.detail)
    if isinstance(value, dict):
        return type(value), tuple((types_in(key), types_in(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return type(value), frozenset((each, types_in(each)) for each in value)
    if isinstance(value, list | tuple | deque):
        return type(value), tuple(map(types_in, value))
    return type(value), getattr(value, "utcoffset", int)()
