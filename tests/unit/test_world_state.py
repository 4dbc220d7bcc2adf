"""The pruning key is derived from each boundary's state, so that a new field cannot be left out of it."""

import pickle
from dataclasses import dataclass, field

import pytest

from indoubt.tester.boundaries.base import NEEDS_RECALL
from indoubt.tester.boundaries.registry import BOUNDARIES
from indoubt.tester.runner.world_state import observable


@dataclass
class State:
    plain: list = field(default_factory=list)
    only_shown: int = field(default=0, compare=False)
    recalled: int = field(default=0, metadata=NEEDS_RECALL)


@pytest.mark.parametrize(
    ("changed", "differs", "differs_with_recall"),
    [
        (State(plain=[{"a": State(plain=[1])}]), True, True),
        (State(only_shown=1), False, False),
        (State(recalled=1), False, True),
    ],
)
def test_a_field_counts_unless_it_says_otherwise(changed, differs, differs_with_recall):
    for can_recall, expected in ((False, differs), (True, differs_with_recall)):
        assert (observable(changed, can_recall=can_recall) != observable(State(), can_recall=can_recall)) == expected


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_a_boundarys_state_is_plain_data(boundary):
    state = boundary.new_state()
    assert repr(observable(pickle.loads(pickle.dumps(state)), can_recall=True)) == repr(
        observable(state, can_recall=True)
    )
