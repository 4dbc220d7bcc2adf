"""Redis's protocol. A proxy needs each value's own bytes too, which the client libraries do not keep."""

from typing import Any, NamedTuple

_MAX_NESTING = 64
_AGGREGATES = {b"*": 1, b"~": 1, b">": 1, b"%": 2, b"|": 2}  # with the values in each entry
_BULK = (b"$", b"=", b"!")


class IncompleteError(Exception):
    """More bytes are needed."""


class Failure(NamedTuple):
    text: bytes


class Push(list[Any]):
    """A value that answers no command."""


def encode(*words: bytes | str | int) -> bytes:
    parts = (word if isinstance(word, bytes) else str(word).encode() for word in words)
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(part), part) for part in parts)


def read_command(buffer: bytearray) -> tuple[list[bytes], int]:
    """With where it ends. Raises IncompleteError, or ValueError."""
    if not buffer.startswith(b"*"):  # as a person types it
        line, end = _read_line(buffer, 0)
        return line.split(), end
    words, end = read_value(buffer)
    if not all(isinstance(word, bytes) for word in words or ()):
        raise ValueError
    return words or [], end


def read_value(buffer: bytearray, start: int = 0, depth: int = 0) -> tuple[Any, int]:
    line, end = _read_line(buffer, start)
    kind, text = line[:1], line[1:]
    if kind == b"_" or (text == b"-1" and kind != b":"):
        return None, end
    if kind in _BULK:
        if len(buffer) < end + int(text) + 2:
            raise IncompleteError
        return bytes(buffer[end : end + int(text)]), end + int(text) + 2
    if kind not in _AGGREGATES:
        return int(text) if kind == b":" else Failure(text) if kind == b"-" else text, end
    if depth > _MAX_NESTING:
        raise ValueError
    values: list[Any] = Push() if kind == b">" else []
    for _ in range(int(text) * _AGGREGATES[kind]):
        value, end = read_value(buffer, end, depth + 1)
        values.append(value)
    return values, end


def _read_line(buffer: bytearray, start: int) -> tuple[bytes, int]:
    if (end := buffer.find(b"\n", start)) < 0:
        raise IncompleteError
    return bytes(buffer[start:end]).removesuffix(b"\r"), end + 1
