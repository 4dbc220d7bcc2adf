"""As much of PostgreSQL's protocol as a proxy needs: where messages end, and the few that it reads or writes."""

import re
import struct

PROTOCOL_3 = 196608
CANCEL_REQUEST, TLS_REQUEST, GSS_REQUEST = 80877102, 80877103, 80877104

_SET_CONFIG = 2078  # the function's fixed id
_CLOCK_WORDS = re.compile(
    rb"""'[^']*'|"[^"]*"|--[^\n]*|(?<![\w.])(current_timestamp|localtimestamp|current_date)\b(\s*\(\d\))?""", re.I
)
_CLOCK_TYPES = {b"current_timestamp": b"timestamptz", b"localtimestamp": b"timestamp", b"current_date": b"date"}
_STATEMENT = re.compile(
    r"(?:\s|--[^\n]*|/\*.*?\*/|\()*+(select|insert|update|delete|merge|with|copy|call|lock)\b", re.I | re.S
)
_TABLE = re.compile(r"""'[^']*'|\b(?:from|into|update|copy|call|lock(?:\s+table)?)\s+(?:only\s+)?([\w".]+)""", re.I)
_LOCK_FUNCTION = re.compile(r"pg_(try_)?advisory\w*", re.I)
_CATALOG = re.compile(r"(pg_|information_schema\.)")


def message(kind: bytes, body: bytes) -> bytes:
    return kind + struct.pack("!I", len(body) + 4) + body


def find_end(buffer: bytearray, start: int = 0) -> int | None:
    """Of the message that starts there, if it is whole."""
    if len(buffer) < start + 5:
        return None
    end = start + 1 + max(4, int.from_bytes(buffer[start + 1 : start + 5]))
    return end if end <= len(buffer) else None


def startup(version: int, parameters: dict[bytes, bytes]) -> bytes:
    pairs = b"".join(b"%s\0%s\0" % pair for pair in parameters.items())
    return message(b"", struct.pack("!I", version) + pairs + b"\0")


def read_parameters(body: bytes) -> dict[bytes, bytes]:
    words = body.removesuffix(b"\0").split(b"\0")
    return dict(zip(words[0::2], words[1::2], strict=False))


def read_fields(body: bytes) -> dict[bytes, bytes]:
    """Of an error or a notice."""
    return {field[:1]: field[1:] for field in body.split(b"\0") if field}


def error(code: bytes, text: bytes) -> bytes:
    return message(b"E", b"SERROR\0VERROR\0C%s\0M%s\0\0" % (code, text))


def set_config(name: bytes, value: bytes) -> bytes:
    """As a function call, which unlike a query leaves the client's unnamed statement alone."""
    arguments = b"".join(struct.pack("!I", len(each)) + each for each in (name, value, b"false"))
    return message(b"F", struct.pack("!IHH", _SET_CONFIG, 0, 3) + arguments + bytes(2))


def with_run_clock(sql: bytes) -> bytes:
    """These keywords are no functions, so they cannot be redefined as now() is."""

    def replace(found: re.Match[bytes]) -> bytes:
        if found[1] is None:
            return found[0]
        return b"CAST(now() AS %s%s)" % (_CLOCK_TYPES[found[1].lower()], found[2] or b"")

    return _CLOCK_WORDS.sub(replace, sql) if re.search(rb"(?i)current_|localt", sql) else sql


def name_statement(sql: bytes) -> tuple[str, str] | None:
    """Its verb and its first table, to call it by. None for one that touches nothing of the job's."""
    text = sql[:100_000].decode(errors="replace")
    if (verb := _STATEMENT.match(text)) is None:
        return None
    if lock := _LOCK_FUNCTION.search(text):
        return verb[1].upper(), lock[0].lower()
    table = next((found[1] for found in _TABLE.finditer(text, verb.start(1)) if found[1]), "")
    table = table.replace('"', "").removeprefix("public.")
    return (verb[1].upper(), table) if table and not _CATALOG.match(table) else None
