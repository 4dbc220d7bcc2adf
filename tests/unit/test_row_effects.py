"""Which changes of rows are which effects. Each test has a clean run, and a run that goes another way."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from indoubt.tester.boundaries.data.calibration import learn_usual_rows
from indoubt.tester.boundaries.data.names import is_frameworks_table, key_pattern
from indoubt.tester.boundaries.data.postgres.wire import name_statement
from indoubt.tester.boundaries.data.redis import wire
from indoubt.tester.boundaries.data.row_effects import Made, RowEffects, RowState, Table
from indoubt.tester.boundaries.data.rows import RowChange, Shape, net_changes
from indoubt.tester.contract.model import Effect

BY_ID = Shape(("id",), frozenset({"id"}))


def change(old, new, table="t", shape=BY_ID):
    return Table(table, table, Effect(table=table)), RowChange(table, shape, old, new)


def life(*states, **options):
    """One row, with a transaction for each change. None is no row."""
    rows = [None if state is None else {"id": 1} | state for state in states]
    return [[change(old, new, **options)] for old, new in pairwise(rows)]


def judge(clean, run, second_clean=None):
    """How many effects the run made twice, made beyond the clean run's, and left missing."""
    usual, state = learn_usual_rows(clean, second_clean or clean), RowState()
    effects, twice, beyond = RowEffects(state, usual), 0, 0
    for transaction in run:
        for made in effects.apply(transaction):
            if isinstance(made, Made):
                twice += state.copies[subject := state.live[made.id]] > 1
                beyond += subject not in usual.lasting
    return twice, beyond, (usual.lasting - Counter(state.live.values())).total()


def insert(**row):
    return [change(None, row)]


SAFE, TWICE, MISSING = (0, 0, 0), (1, 0, 0), (0, 0, 1)
PAYS = life({"cents": 100}, {"cents": 60})
CLOSES = life({"status": "open"}, {"status": "busy"}, {"status": "done"})
TWO_ALIKE = [insert(id=1, item="pen"), insert(id=2, item="pen")]
CASES = {
    "inserted twice": ([insert(id=1, order="A")], [insert(id=1, order="A"), insert(id=2, order="A")], TWICE),
    "another time and wording": (
        [insert(id=1, made="2026-01-01 10:00", why="late (wording 1)", data={"sent_at": 1})],
        [insert(id=5, made="2026-01-02 11:00", why="late (wording 2)", data={"sent_at": 2})],
        SAFE,
    ),
    "two alike in the clean run": (TWO_ALIKE, TWO_ALIKE, SAFE),
    "a third": (TWO_ALIKE, [*TWO_ALIKE, insert(id=3, item="pen")], TWICE),
    "only one of the two": (TWO_ALIKE, TWO_ALIKE[:1], MISSING),
    "inserted and updated by another path": (
        life(None, {"state": "new", "attempts": 1}, {"state": "sent", "attempts": 1}),
        life(
            None, {"state": "retry", "attempts": 1}, {"state": "retry", "attempts": 2}, {"state": "sent", "attempts": 2}
        ),
        SAFE,
    ),
    "deleted and made again": (life(None, {"n": "a"}), life(None, {"n": "a"}, None, {"n": "a"}), SAFE),
    "deleted for good": (life(None, {"n": "a"}), life(None, {"n": "a"}, None), MISSING),
    "a row that only passes": (life(None, {"n": "a"}, None), life(None, {"n": "a"}), SAFE),
    "an upsert that adds": (life(None, {"cents": 40}), life(None, {"cents": 40}, {"cents": 80}), TWICE),
    "moved twice": (PAYS, life({"cents": 100}, {"cents": 60}, {"cents": 20}), TWICE),
    "a share taken twice": (PAYS, life({"cents": 100}, {"cents": 60}, {"cents": 36}), TWICE),
    "moved, moved back and moved": (PAYS, life({"cents": 100}, {"cents": 60}, {"cents": 100}, {"cents": 60}), SAFE),
    "a float": (life({"sum": 0.3}, {"sum": 0.2}), life({"sum": 0.3}, {"sum": 0.2}, {"sum": 0.1}), TWICE),
    "never moved": (PAYS, [], MISSING),
    "closed by another path": (CLOSES, life({"status": "open"}, {"status": "failed"}, {"status": "done"}), SAFE),
    "left half way": (CLOSES, CLOSES[:1], MISSING),
    "opened again": (CLOSES, [*CLOSES, *life({"status": "done"}, {"status": "busy"})], MISSING),
    "another row deleted too": (life({}, None), [*life({}, None), [change({"id": 2}, None)]], (0, 1, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_run_is_compared_with_the_clean_one(name):
    clean, run, verdict = CASES[name]
    assert (judge(clean, clean), judge(clean, run)) == (SAFE, verdict)


@pytest.mark.parametrize("references", [{}, {"invoice_id": "invoices"}], ids=["by its name", "declared"])
def test_a_foreign_key_stands_for_its_row_whatever_id_that_has(references):
    def run(number, period="June"):
        line = change(None, {"invoice_id": number}, "lines", Shape(references=references))
        return [[line, change(None, {"id": number, "period": period}, "invoices")]]

    assert (judge(run(1), run(2)), judge(run(1), run(1) + run(2)), judge(run(1), run(1, "July"))) == (
        SAFE,
        (2, 0, 0),
        (0, 2, 2),
    )


def test_what_differs_between_clean_runs_is_noise():
    first, second, third = ([insert(id=1, order="A", reference=each)] for each in "xyz")
    assert (judge(first, third, second), judge(first, third)) == (SAFE, (0, 1, 1))


STATES = st.lists(
    st.none() | st.fixed_dictionaries({"cents": st.integers(0, 3), "name": st.sampled_from("ab")}), max_size=8
)


@given(STATES, st.sampled_from([BY_ID, Shape()]))
def test_no_run_is_accused_of_differing_from_itself(states, shape):
    run = [each for each in life(*states, shape=shape) if each[0][1].old != each[0][1].new]
    assert judge(run, run) == SAFE


@given(STATES, st.sampled_from([BY_ID, Shape()]))
def test_net_changes_lead_from_the_first_state_to_the_last(states, shape):
    changes = [each for ((_, each),) in life(*states, shape=shape) if each.old != each.new]
    table = [changes[0].old] if changes and changes[0].old else []
    for each in net_changes(changes):
        if each.old:
            table.remove(each.old)
        table += [each.new] if each.new else []
    assert table == ([changes[-1].new] if changes and changes[-1].new else [])


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=4), st.data())
def test_a_command_of_redis_is_read_only_once_it_is_whole(words, data):
    encoded = wire.encode(*words)
    assert wire.read_command(bytearray(encoded + b"*")) == (words, len(encoded))
    with pytest.raises(wire.IncompleteError):
        wire.read_command(bytearray(encoded[: data.draw(st.integers(0, len(encoded) - 1))]))


def test_names():
    assert [key_pattern(key) for key in ("notice:4.12:sent", "outbox", "to:a@b.test", "job7")] == [
        "notice:*",
        "outbox",
        "to:*",
        "job*",
    ]
    assert [is_frameworks_table("events", frozenset(others)) for others in ([], ["app_states"])] == [False, True]
    statements = (b"-- x\nselect 'from a' FROM public.\"B\"", b"BEGIN", b"SELECT 1", b"SELECT pg_advisory_lock(1)")
    assert list(map(name_statement, statements)) == [("SELECT", "B"), None, None, ("SELECT", "pg_advisory_lock")]
