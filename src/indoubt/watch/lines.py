"""Receipts from JSON Lines. A block decodes in one call; only one that fails is read line by line."""

import codecs
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, BinaryIO

import msgspec
from msgspec import Meta

from indoubt.common.times import LATEST_TIME, parse_time
from indoubt.watch.receipts import MAX_RECEIPT_BYTES, Receipt, Time, field_named, job_name, make_receipt

MAX_PROBLEMS_LISTED = 100

_BLOCK_BYTES = MAX_RECEIPT_BYTES  # so a line that is too long always runs past a block's end
_MOST_OWN_FIELDS = 50
_PAUSES_FOR_A_WRITER = (0.001, 0.01, 0.1)
_Moment = Time | Annotated[datetime, Meta(tz=True)]
_decode_any = msgspec.json.Decoder().decode_lines


class _Dated(Receipt):
    at: _Moment  # type: ignore[assignment]
    next_due: _Moment | None = None  # type: ignore[assignment]


class LineReader:
    def __init__(self, name: str) -> None:
        self._name = name
        self._problems: list[str] = []
        self._bad_lines = 0
        self._line = 1
        self._own_fields: set[str] = set()
        self._make_decoders()

    @property
    def problems(self) -> list[str]:
        unlisted = self._bad_lines - len(self._problems)
        return self._problems + ([f"{self._name}: {unlisted:,} more lines cannot be read"] if unlisted else [])

    def blocks(self, file: BinaryIO) -> Iterator[list[Receipt]]:
        block = file.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
        while block:
            block += file.readline(MAX_RECEIPT_BYTES)
            for pause in _PAUSES_FOR_A_WRITER:  # a line that is being appended can be seen in part
                if not block.endswith(b"\n") and _may_grow(block.rpartition(b"\n")[2]):
                    time.sleep(pause)
                    block += file.readline(MAX_RECEIPT_BYTES)
            last_line = block.rfind(b"\n", 0, -1) + 1
            is_too_long = len(block) - last_line > MAX_RECEIPT_BYTES
            whole = block[:last_line] if is_too_long else block
            receipts = self._decode_quickly(whole) or list(self._decode_each(whole))
            for receipt in () if whole.isascii() and b"\\" not in whole else receipts:
                receipt.job = job_name(receipt.job)
            yield receipts
            self._line += len(whole) - len(whole.replace(b"\n", b""))  # count() takes five times as long
            if is_too_long:
                self._complain(self._line, f"longer than the limit of {MAX_RECEIPT_BYTES // 1024} KiB")
                self._line += 1
                while block and not block.endswith(b"\n"):
                    block = file.readline(_BLOCK_BYTES)
            block = file.read(_BLOCK_BYTES)

    def _make_decoders(self) -> None:
        """Unknown fields fail the quick way, so that each is looked at once. Then it is added to what that expects."""
        own = {f"own{number}": name for number, name in enumerate(self._own_fields)}
        fields = [(name, Any, None) for name in own]
        shapes: Iterator[Any] = (
            msgspec.defstruct("Line", fields, bases=(base,), rename=own) for base in (Receipt, _Dated)
        )
        self._decode_numeric, self._decode_dated = (msgspec.json.Decoder(shape).decode_lines for shape in shapes)

    def _decode_quickly(self, block: bytes) -> list[Receipt] | None:
        receipts: list[Any]
        try:
            try:
                return list(self._decode_numeric(block))
            except msgspec.ValidationError:
                receipts = self._decode_dated(block)
            for receipt in receipts:
                receipt.at, receipt.next_due = _seconds(receipt.at), _seconds(receipt.next_due)
        except msgspec.DecodeError, ValueError, RecursionError:
            return None
        return receipts

    def _decode_each(self, block: bytes) -> Iterator[Receipt]:
        known = len(self._own_fields)
        for number, line in enumerate(block.split(b"\n"), self._line):
            try:
                for fields in _decode_any(line.removeprefix(codecs.BOM_UTF8).decode()):
                    if not isinstance(fields, dict):
                        raise ValueError("expected one JSON object on each line")
                    yield make_receipt(fields)
                    if len(self._own_fields) < _MOST_OWN_FIELDS:
                        self._own_fields.update(key for key in fields if key.isidentifier() and not field_named(key))
            except UnicodeDecodeError:
                self._complain(number, "not UTF-8; save the file as UTF-8")
            except (msgspec.DecodeError, RecursionError) as error:
                self._complain(number, f"torn, or not JSON ({error})")
            except ValueError as error:
                self._complain(number, str(error))
        if len(self._own_fields) > known:
            self._make_decoders()

    def _complain(self, number: int, cause: str) -> None:
        self._bad_lines += 1
        if self._bad_lines <= MAX_PROBLEMS_LISTED:
            self._problems.append(f"{self._name}, line {number}: {cause}")


def _may_grow(tail: bytes) -> bool:
    try:
        _decode_any(tail)
    except ValueError, RecursionError:
        return tail.startswith(b"{") and len(tail) < MAX_RECEIPT_BYTES
    return False


def _seconds(moment: float | datetime | None) -> float | None:
    if not isinstance(moment, datetime):
        return moment
    seconds = moment.timestamp()
    return seconds if 0 <= seconds < LATEST_TIME else parse_time(moment)
