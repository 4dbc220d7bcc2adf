"""Documents of one type, and how they are laid out in rows.

A long text has a row of its own, so that it is written once however often its document changes.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from indoubt.store.base import Reader, StoreError

Row = tuple[str, str, int, float | None, str]

MAX_INLINE_CHARS = 2000
TEXTS_PREFIX = "text/"

_APART = "@"  # in place of the text. No JSON is spelt so
encode = msgspec.json.Encoder().encode


class Space[Document]:
    """Its documents must be immutable, since transactions share them. `texts` are the fields that may be long."""

    def __init__(
        self, name: str, shape: type[Document], *, read_often: bool = False, texts: tuple[str, ...] = ()
    ) -> None:
        self.name = name
        self.read_often = read_often
        self._shape = shape
        self._texts = texts

    def decode(self, body: str) -> Document:
        """Without its long texts."""
        try:
            return msgspec.json.decode(body, type=self._shape)
        except msgspec.DecodeError as error:
            raise StoreError(f"a stored {self.name} is corrupt: {error}") from None

    def read(self, reader: Reader, key: str) -> tuple[int, Document | None]:
        """The whole document, and its version."""
        row = reader.read(self.name, key)
        while row is not None:
            document: Any = self.decode(row[1])
            apart = {field: reader.read(self._space_of(field), key) for field in self._fields_apart(document)}
            if not apart:
                return row[0], document
            before, row = row, reader.read(self.name, key)
            if row == before:  # else a text may be newer than its document
                texts = {field: found[1] for field, found in apart.items() if found and found[1]}
                if len(texts) < len(apart):
                    raise StoreError(f"a stored {self.name} is corrupt: its {', '.join(apart)} is missing")
                return before[0], replace(document, **texts)
        return 0, None

    def load(self, reader: Reader, rows: Iterable[tuple[str, str]]) -> Iterator[Document]:
        """The whole documents of rows that a scan gave."""
        for key, body in rows:
            document: Document | None = self.decode(body)
            if f'"{_APART}"' in body:
                _, document = self.read(reader, key)
            if document is not None:
                yield document

    def scan(self, reader: Reader) -> Iterator[Document]:
        return self.load(reader, reader.scan(self.name))

    def rows(self, key: str, version: int, due: float | None, document: Any, before: Any) -> list[Row]:
        """What to write to turn `before`, which may be None, into `document`."""
        rows: list[Row] = []
        for field in self._texts:
            text, old = getattr(document, field), before and getattr(before, field)
            if text is not None and len(text) > MAX_INLINE_CHARS:
                document = replace(document, **{field: _APART})
                if text != old:
                    rows.append((self._space_of(field), key, version, None, text))
            elif old is not None and len(old) > MAX_INLINE_CHARS:
                rows.append((self._space_of(field), key, version, None, ""))
        rows.append((self.name, key, version, due, encode(document).decode()))
        return rows

    def _fields_apart(self, document: Any) -> list[str]:
        return [field for field in self._texts if getattr(document, field) == _APART]

    def _space_of(self, field: str) -> str:
        return f"{TEXTS_PREFIX}{field}/{self.name}"
