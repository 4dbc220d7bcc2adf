"""Plain output. Text that came from an agent or a database must not reach a terminal as escapes."""

import re
import sys
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import msgspec

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_ROWS_MEASURED = 1000


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def warn(message: str) -> None:
    print(one_line(f"indoubt: {message}"), file=sys.stderr)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_size(size: int) -> str:
    return f"{size // 2**20:,} MiB" if size >= 2**20 and not size % 2**20 else f"{size // 1024:,} KiB"


def as_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def print_json(value: object) -> None:
    sys.stdout.buffer.write(as_json(value))


def print_json_list(items: Iterable[object]) -> None:
    """As `print_json` would, but one item at a time, so that a million of them can stream."""
    write, separator = sys.stdout.buffer.write, b"["
    for item in items:
        write(separator + msgspec.json.format(msgspec.json.encode([item]))[1:-2])
        separator = b","
    write(b"[]\n" if separator == b"[" else b"\n]\n")


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first rows set the widths, so that a million of them can stream."""
    lines = ([one_line(str(cell)) for cell in row] for row in chain([heading], rows))
    first = list(islice(lines, _ROWS_MEASURED))
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    for line in chain(first, lines):
        print("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())
