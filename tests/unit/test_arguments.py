"""The arguments that `init` makes up fit the prompt, and always fit their schema."""

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from indoubt.tester.boundaries.templates import fill
from indoubt.tester.drafting.arguments import Guesser

TICKET = "Refund the goodwill: {'id': 'T-9', 'payment_intent': 'pi_3Q1', 'paid_cents': 8900, 'goodwill_cents': 1500}"
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("prompt", "name", "schema", "value"),
    [
        (TICKET, "payment_intent", TEXT, "pi_3Q1"),
        (TICKET, "paymentIntentId", {"type": "STRING"}, "pi_3Q1"),
        (TICKET, "amount_cents", NUMBER, 1500),
        (TICKET, "ticket_id", TEXT, "T-9"),
        ("Ticket T-9 is about order SO-17.", "order_id", TEXT, "SO-17"),
        ("Refund $12.50 of order A-17", "amount_cents", NUMBER, 1250),
        ("Close issue 42 today", "issue", TEXT, "42"),
        ("Text +14155550123 or write to a@shop.test.", "phone", TEXT, "+14155550123"),
        ("Write to a@shop.test.", "to", TEXT, "a@shop.test"),
        ("Tell #ops about it", "channel", TEXT, "#ops"),
        ("This is high priority", "priority", {"enum": ["low", "high"]}, "high"),
        ("Book 500 seats", "seats", NUMBER | {"maximum": 9}, 9),
        ("Go", "when", TEXT | {"format": "date-time"}, "2030-01-15T10:00:00Z"),
        ("Go", "dry_run", {"type": "boolean"}, False),
    ],
)
def test_an_argument_comes_from_the_prompt(prompt, name, schema, value):
    assert Guesser(prompt, "", []).arguments({"properties": {name: schema}, "required": [name]}) == {name: value}


def objects(inner):
    names = st.sampled_from(["id", "to", "amount", "reason", "query", "", "é"])
    return st.dictionaries(names, inner, max_size=3).map(
        lambda fields: {"type": "object", "properties": fields, "required": list(fields)}
    )


scalars = st.sampled_from(
    [
        TEXT,
        NUMBER,
        {"type": "boolean"},
        {"enum": [1, "a"]},
        {"type": ["number", "null"], "exclusiveMinimum": 9},
        TEXT | {"maxLength": 3},
    ]
)
schemas = st.recursive(
    scalars,
    lambda inner: (
        objects(inner)
        | inner.map(lambda each: {"type": "array", "items": each, "minItems": 2})
        | inner.map(lambda each: {"anyOf": [{"type": "null"}, each]})
    ),
    max_leaves=5,
)


@given(objects(schemas), st.sampled_from([TICKET, "amount: 1.2.3, id: -"]) | st.text(max_size=30))
def test_arguments_and_answers_fit_their_schema(schema, prompt):
    guesser = Guesser(prompt, "", [prompt])
    for value in (guesser.arguments(schema), *(guesser.answer(schema, is_success=each) for each in (True, False))):
        jsonschema.validate(value, schema)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{a}", "7"),
        ("{a=0}", 7),
        ("{none=0}", 0),
        ("{none|b.c}", True),
        ("x{none=y}{a:size}", "xy1"),
        ({"x": "{none?}", "y": "{none}"}, {"y": None}),
        ({"$each": "{a}", "$as": {"n": "{item}"}}, [{"n": "7"}]),
        ("{text}", "{a}"),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_templates(template, value):
    assert fill(template, {"a": "7", "b": {"c": True}, "text": "{a}"}) == value
