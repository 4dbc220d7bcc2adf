"""What a real server has committed: from a command that lists its effects, or else from its answers."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from indoubt.tester.boundaries.effect_store import Desk, Write
from indoubt.tester.boundaries.payload import digest, field_text
from indoubt.tester.boundaries.records import Record
from indoubt.tester.engine.calls import UnservedError


class Witness:
    def __init__(self, desk: Desk, list_effects: Callable[[], bytes] | None) -> None:
        self._desk = desk
        self._list_effects = list_effects
        self._by_id: dict[tuple[str, str | None], Record] = {}  # each table may count its ids from 1
        self._uncommitted: list[Write] = []
        self._listed: Counter[str] | None = None

    def expect(self, write: Write) -> None:
        """Call before the write is passed on."""
        if self._list_effects is not None and self._listed is None:
            self._listed = Counter(map(_mark, self._read_listing()))
        self._uncommitted.append(write)

    def observe(self, write: Write, was_accepted: bool, answer: Any) -> list[str]:
        """Commit what the server did, and return the commits that its answer shows."""
        if self._list_effects is not None:
            self.catch_up()
            same = (each for each in self._desk.records.by_id.values() if each.identity == write.event.identity)
            return [record.id for record in same if record.effect == write.name] if was_accepted else []
        if not was_accepted:
            return []
        given = field_text(answer, write.effect.id_field) if isinstance(answer, dict) else None
        # An id that the caller chose would be the same for a second copy.
        given = None if given == field_text(write.payload, write.effect.id_field) else given
        known = self._by_id.get((write.name, given)) if given else self._desk.earlier(write)
        is_repeat = known is not None and (known.effect, known.identity) == (write.name, write.event.identity)
        if known is None or not is_repeat:
            known = self._by_id[write.name, given] = self._desk.commit(write, given)
        return [known.id]

    def catch_up(self) -> None:
        if self._listed is None:
            return
        seen: Counter[str] = Counter()
        for item in self._read_listing():
            seen[mark := _mark(item)] += 1
            if seen[mark] > self._listed[mark]:
                self._listed[mark] += 1
                self._attribute(item)

    def shown_in(self, text: str) -> list[str]:
        return [record.id for record in self._desk.records.by_id.values() if _appears(record, text)]

    def _attribute(self, item: dict[str, Any]) -> None:
        for write in reversed(self._uncommitted):
            fields = {name: field_text(item, name) for name in write.effect.identity or ()}
            if item.get("effect", write.name) == write.name and fields.items() <= write.event.identity.items():
                self._uncommitted.remove(write)
                self._desk.commit(write, field_text(item, write.effect.id_field))
                return
        raise UnservedError(
            f"list_effects of {self._desk.service} lists an effect that no write explains. Each item needs the fields "
            'of its effect\'s `identity`, and its "effect" if there are several'
        )

    def _read_listing(self) -> list[dict[str, Any]]:
        text = self._list_effects().strip() if self._list_effects else b""
        try:
            if text.startswith(b"["):
                return msgspec.json.decode(text, type=list[dict[str, Any]])
            return msgspec.json.Decoder(dict[str, Any]).decode_lines(text)
        except msgspec.DecodeError as error:
            raise UnservedError(f"list_effects must print JSON objects, as a list or one a line: {error}") from None


def _mark(item: dict[str, Any]) -> str:
    """By id where there is one, so that a record which is later updated is not taken for a new one."""
    return digest([item.get("effect"), item["id"]] if "id" in item else item)


def _appears(record: Record, text: str) -> bool:
    def has(word: str) -> bool:
        return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text) is not None

    return (has(record.id) and not record.id.isdigit()) or (
        "digest" not in record.identity and all(map(has, record.identity.values()))
    )
