"""What a real server has committed: from a command that lists its effects, or else from its answers."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from indoubt.tester.boundaries.effect_store import EffectStore, Write
from indoubt.tester.boundaries.payload import digest, field_text
from indoubt.tester.boundaries.records import Record
from indoubt.tester.errors import UnservedError


@dataclass
class ObserverState:
    by_id: dict[tuple[str, str | None], Record] = field(default_factory=dict)  # each table may count its ids from 1
    uncommitted: list[Write] = field(default_factory=list)
    listed: Counter[str] | None = None


class CommitObserver:
    """Commits in a store what a real server has."""

    def __init__(self, store: EffectStore, state: ObserverState, list_effects: Callable[[], bytes] | None) -> None:
        self._store, self._state, self._list_effects = store, state, list_effects

    def expect(self, write: Write) -> None:
        """Call before the write is passed on."""
        if self._list_effects is None:
            return
        if self._state.listed is None:
            self._state.listed = Counter(map(_mark, self._read_listing()))
        self._state.uncommitted.append(write)

    def observe(self, write: Write, was_accepted: bool, answer: Any) -> list[str]:
        """Commit what the server did, and return the commits that its answer shows."""
        if self._list_effects is not None:
            self.catch_up()
            same = (each for each in self._store.records.by_id.values() if each.identity == write.event.identity)
            return [record.id for record in same if record.effect == write.name] if was_accepted else []
        if not was_accepted:
            return []
        given = field_text(answer, write.effect.id_field) if isinstance(answer, dict) else None
        # An id that the caller chose would be the same for a second copy.
        given = None if given == field_text(write.payload, write.effect.id_field) else given
        known = self._state.by_id.get((write.name, given)) if given else self._store.earlier(write)
        is_repeat = known is not None and (known.effect, known.identity) == (write.name, write.event.identity)
        if known is None or not is_repeat:
            known = self._state.by_id[write.name, given] = self._store.commit(write, given)
        return [known.id]

    def catch_up(self) -> None:
        if self._state.listed is None:
            return
        seen: Counter[str] = Counter()
        for item in self._read_listing():
            seen[mark := _mark(item)] += 1
            if seen[mark] > self._state.listed[mark]:
                self._state.listed[mark] += 1
                self._attribute(item)

    def shown_in(self, text: str) -> list[str]:
        return [record.id for record in self._store.records.by_id.values() if _appears(record, text)]

    def _attribute(self, item: dict[str, Any]) -> None:
        for write in reversed(self._state.uncommitted):
            fields = {name: field_text(item, name) for name in write.effect.identity or ()}
            if item.get("effect", write.name) == write.name and fields.items() <= write.event.identity.items():
                self._state.uncommitted.remove(write)
                self._store.commit(write, field_text(item, write.effect.id_field))
                return
        raise UnservedError(
            f"list_effects of {self._store.service} lists an effect that no write explains. Each item needs the fields "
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
