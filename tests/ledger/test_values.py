"""Equal values are equal in every process, different ones differ, and a replay gives an equal value or raises."""

import dataclasses
import math
import os
import pickle
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import pydantic
import pytest
import shapes
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr
from shapes import Declined, Order, Paid

from indoubt import Conflict, Ledger, ResultUnavailable, current
from indoubt.ledger.payloads import encode_payload
from indoubt.ledger.templates import FormatTemplate


@pytest.fixture
def ledger(tmp_path):
    with Ledger(tmp_path / "db") as opened:
        yield opened


def draw(strategy, count):
    drawn = []
    settings(max_examples=count)(given(strategy)(lambda value: drawn.append(value)))()
    return drawn


# Sets are built anew from the pickle, in this process's order. It prints the keys that it ran or refused.
CALL_EACH = """
import pickle, sys
from shapes import types_in
from indoubt import Ledger, current

ledger, (payloads, results) = Ledger(sys.argv[1]), pickle.load(sys.stdin.buffer)

def act(value, result):
    print("ran", ascii(current().name))
    return result

by_number = ledger.effect(key="payload:{number}", exclude=["result"])(lambda number, value, result: act(value, result))
by_value = ledger.effect(key="key:{value}", exclude=["value"])(lambda value: act(value, None))
for number, (value, result) in enumerate(zip(payloads, results)):
    got = by_number(number, value, result)
    assert got == result and types_in(got) == types_in(result), (got, result)
    try:
        by_value(value)
    except (TypeError, ValueError):
        print("refused", number)
"""


@pytest.mark.slow
def test_processes_with_other_hash_seeds_replay_every_key_payload_and_result(tmp_path):
    cases = pickle.dumps((draw(shapes.payloads, 400), draw(shapes.results, 400)))

    def call_each(seed):
        variables = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(Path(shapes.__file__).parent)}
        command = [sys.executable, "-c", CALL_EACH, tmp_path / "db"]
        return subprocess.check_output(command, input=cases, env=variables).decode().splitlines()

    first = call_each(1)
    refused = [line for line in first if line.startswith("refused")]
    assert sum("'payload:" in line for line in first) == 400
    assert sum("'key:" in line for line in first) > 50
    assert refused
    assert call_each(2) == call_each(3) == refused


def test_payloads_are_the_same_text_only_if_they_are_equal():
    by_text = {}
    for value in draw(shapes.payloads, 1500):
        assert by_text.setdefault(encode_payload(value), value) == value
    assert len(by_text) > 800


@given(shapes.payloads, st.randoms(use_true_random=False))
def test_the_order_in_which_a_value_was_built_does_not_matter(value, chance):
    def rebuilt(part):
        if isinstance(part, dict):
            return {key: rebuilt(part[key]) for key in chance.sample(list(part), len(part))}
        if isinstance(part, set | frozenset):
            return type(part)(chance.sample(list(part), len(part)))
        return [rebuilt(each) for each in part] if isinstance(part, list) else part

    assert encode_payload(rebuilt(value)) == encode_payload(value)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (math.nan, None),
        (math.inf, -math.inf),
        (True, 1),
        ("1", 1),
        ({1: "a"}, {"1": "a"}),
        (b"a", "YQ=="),
        (Decimal("0.1"), 0.1),
        (Paid(1), Declined(1)),
        (Paid(1), {"detail": 1}),
        ({"$set": ["a"]}, {"a"}),
        (SecretStr("4242"), SecretStr("5555")),
        (Order(detail=SecretStr("4242")), Order(detail=SecretStr("5555"))),
    ],
)
def test_different_payloads_conflict(ledger, first, second):
    send = ledger.effect(key="k")(lambda value: "sent")
    assert send(first) == send(first) == "sent"
    with pytest.raises(Conflict, match="value"):
        send(second)
    assert "4242" not in ledger.find("k").payload


NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    "same", [(40, 40.0, Decimal("40.00")), (NOON, NOON.astimezone(timezone(timedelta(hours=2)))), ([4], [4.0])]
)
def test_equal_values_make_one_key_and_one_payload(ledger, same):
    send = ledger.effect(key="k:{value}")(lambda value: os.urandom(4))
    assert len({send(value) for value in same}) == 1


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a", "b"}, "any order"),
        ([{"a": 1}], "any order"),
        (Order(detail=1, tags={"a"}), "any order"),
        (object(), "address"),
        (Paid(threading.Lock()), "address"),
        (SecretStr("4242"), "asterisks"),
    ],
)
def test_a_key_that_another_process_would_write_otherwise_is_refused(value, words):
    with pytest.raises(TypeError, match=words):
        FormatTemplate("key", "k:{value}")({"value": value})


def test_a_key_function_must_put_a_set_in_order(ledger):
    with pytest.raises(TypeError, match="order of the set names"):
        ledger.effect(key=lambda names: ",".join(names))(lambda names: pytest.fail("it ran"))({"a", "b"})
    assert ledger.effect(key=lambda names: ",".join(sorted(names)))(lambda names: current().name)({"b", "a"}) == "a,b"


def test_the_data_of_self_that_a_method_reads_is_compared(ledger):
    class Account:
        def __init__(self, customer, run):
            self.customer, self.run, self.lock, self.sent = customer, run, threading.Lock(), []

        @property
        def payee(self):
            return self.customer.upper()

        @ledger.effect(key="pay:{amount}")
        def pay(self, amount):
            with self.lock:
                self.sent.append(amount)
                return self.payee

        @ledger.effect(key="greet", exclude=["self.run"])
        def greet(self):
            return self.run

    first, restarted = Account("acme", 1), Account("acme", 2)
    assert first.pay(40) == first.pay(40) == restarted.pay(40) == "ACME"
    assert first.greet() == restarted.greet() == 1
    with pytest.raises(Conflict, match=r"exclude=\['self.customer'\]"):
        Account("globex", 1).pay(40)
    assert "acme" not in ledger.find("pay:40").payload


def test_two_functions_cannot_share_a_key_and_a_renamed_one_can_say_so(any_ledger):
    def charge(order):
        return "charged"

    def refund(order):
        return "refunded"

    any_ledger.effect(key="{order}")(charge)("A")
    with pytest.raises(Conflict, match="renamed or moved, pass action='charge'") as caught:
        any_ledger.effect(key="{order}")(refund)("A")
    assert caught.value.fields == ["function"]
    assert any_ledger.effect(key="{order}", action="charge")(refund)("A") == "charged"


def test_methods_of_one_name_are_different_functions(ledger):
    class Mail:
        @staticmethod
        def send(order):
            return "mailed"

    class Text:
        @staticmethod
        def send(order):
            return "texted"

    ledger.effect(key="{order}")(Mail.send)("A")
    with pytest.raises(Conflict, match=r"Mail\.send"):
        ledger.effect(key="{order}")(Text.send)("A")


def test_a_replay_keeps_the_class_whatever_the_annotation_says(any_ledger):
    @any_ledger.effect(key="k")
    def charge() -> Paid | Declined:
        return Declined("no funds")

    assert charge() == charge() == Declined("no funds")


def test_a_replay_runs_no_validator_twice(ledger):
    class Total(pydantic.BaseModel):
        cents: int

        @pydantic.field_validator("cents")
        @classmethod
        def from_dollars(cls, dollars):
            return dollars * 100

    total = ledger.effect(key="k")(lambda: Total(cents=4))
    assert total().cents == total().cents == 400


@pytest.mark.parametrize(
    ("result", "words"), [(Order(detail=SecretStr("hunter2")), "secrets are not stored"), ([object()], "not plain")]
)
def test_a_result_that_would_come_back_altered_raises(ledger, result, words):
    make = ledger.effect(key="k")(lambda: result)
    assert make() is result
    with pytest.raises(ResultUnavailable, match=words):
        make()
    assert "hunter2" not in repr(ledger.find("k"))


def test_a_class_that_has_changed_since(ledger):
    def replay(*fields):
        receipt = dataclasses.make_dataclass("Receipt", fields)

        @ledger.effect(key="k")
        def refund() -> receipt:
            return receipt("r1")

        return refund()

    replay("id")
    assert vars(replay("id", ("fee", int, 0))) == {"id": "r1", "fee": 0}
    with pytest.raises(ResultUnavailable, match="gained the field fee") as caught:
        replay("id", "fee")
    assert caught.value.stored == {"id": "r1"}
