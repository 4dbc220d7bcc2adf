"""Amazon's binary framing of a stream of events. botocore can read it, and cannot write it."""

import struct
import zlib
from collections.abc import Iterable

import msgspec

from indoubt.tester.net.http_server import Response

_TEXT_HEADER = 7
_FRAMING_BYTES = 16  # two lengths and two checksums


def event_stream(events: Iterable[tuple[str, object]]) -> Response:
    body = b"".join(_frame(name, msgspec.json.encode(value)) for name, value in events)
    return Response(200, body, {"Content-Type": "application/vnd.amazon.eventstream"})


def _frame(name: str, payload: bytes) -> bytes:
    headers = b""
    for key, value in ((":event-type", name), (":content-type", "application/json"), (":message-type", "event")):
        headers += bytes([len(key)]) + key.encode() + struct.pack("!BH", _TEXT_HEADER, len(value)) + value.encode()
    lengths = struct.pack("!II", _FRAMING_BYTES + len(headers) + len(payload), len(headers))
    return _with_checksum(_with_checksum(lengths) + headers + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack("!I", zlib.crc32(data))
