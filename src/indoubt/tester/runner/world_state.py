"""All that the world remembers of a run: one value for each boundary. The pruning key is derived from it."""

import dataclasses
import functools
import hashlib
from typing import Any

from indoubt.tester.boundaries.base import NEEDS_RECALL
from indoubt.tester.boundaries.learning import Calibration
from indoubt.tester.contract.model import Contract
from indoubt.tester.sandbox.workspace import SavedFile

WorldState = dict[str, Any]  # by each boundary's table


def digest_state(
    contract: Contract,
    calibration: Calibration,
    world: WorldState,
    files: list[SavedFile],
    workers: tuple[int, int],
    waited: float,
    *,
    has_storage: bool,
) -> str | None:
    """None where the very moment of each event matters. `workers` is their number, and the step that they are at."""
    if contract.agent.deadline or any(effect.settle or effect.key_lifetime for effect in contract.effects.values()):
        return None
    # An agent that has written nothing down cannot tell how long the one before it waited, or quote its replies.
    can_recall = bool(files or has_storage or calibration.volatile_fields)
    state = (
        workers,
        round(waited) if can_recall else None,
        sorted((file.path, file.mode, hashlib.sha256(file.content).digest()) for file in files),
        observable(world, can_recall=can_recall),
    )
    return hashlib.sha256(repr(state).encode()).hexdigest()


def observable(value: Any, *, can_recall: bool) -> Any:
    """A field counts unless it says otherwise, so forgetting one costs pruning, and never soundness."""
    if isinstance(value, dict):
        return [(key, observable(inner, can_recall=can_recall)) for key, inner in value.items()]
    if isinstance(value, list | tuple):
        return [observable(inner, can_recall=can_recall) for inner in value]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    names = _observable_fields(type(value), can_recall)  # type: ignore[arg-type]
    return value if names is None else [observable(getattr(value, name), can_recall=can_recall) for name in names]


@functools.cache
def _observable_fields(kind: type, can_recall: bool) -> list[str] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    fields = (field for field in dataclasses.fields(kind) if field.compare)
    return [field.name for field in fields if can_recall or field.metadata != NEEDS_RECALL]
