"""The ledger and LogicalRequest, each beside a small model, under random sequences of calls."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from indoubt import LedgerError, LogicalRequest, NotApplied
from indoubt.ledger.attempts import Finish, Limits, Start
from indoubt.ledger.operation import Caller
from indoubt.ledger.values import digest

KEYS, AMOUNTS = st.sampled_from("ab"), st.integers(1, 2)
MAX_ATTEMPTS, SETTLE, LEASE, LIFETIME = 3, 100, 50, 500


def test_the_ledger_agrees_with_a_model(ledger, monkeypatch):
    clock, jobs = [1e9], itertools.count()
    monkeypatch.setattr(ledger.backend.store, "now", lambda: clock[0])

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.job, self.revoked, self.zombies = f"job-{next(jobs)}", False, []
            self.keys = {key: {"state": "free", "spent": 0, "amount": None, "attempts": 0} for key in "ab"}

        def expect(self, model, amount, fate, recovery, listed):
            """What the caller gets, and whether the function runs."""
            if model["state"] != "free" and model["amount"] != amount:
                return "Conflict", False
            if model["state"] == "done":
                return "ok", False
            may_run = not self.revoked and model["spent"] < MAX_ATTEMPTS
            is_resend = recovery == "keys" and may_run and clock[0] < model.get("key_until", 0)
            if model["state"] == "doubt" and not is_resend:
                if recovery != "lookup" or (not listed and clock[0] < model["since"] + SETTLE):
                    return "InDoubt", False
                model["state"] = "done" if listed else "free"
                if listed:
                    return "ok", False
            if not may_run:
                return "Denied" if self.revoked else "Exhausted", False
            if model["state"] == "free":
                model.update(amount=amount, key_until=clock[0] + LIFETIME if recovery == "keys" else 0)
            model.update(spent=model["spent"] + 1, attempts=model["attempts"] + 1)
            if fate == "lost":
                model.update(state="doubt", since=clock[0])
            if fate == "refused" and model["state"] == "free":
                return "Denied" if self.revoked else "NotApplied", True
            if fate == "ok" or (recovery == "lookup" and listed):
                model["state"] = "done"
            return "ok" if model["state"] == "done" else "InDoubt", True

        @rule(
            key=KEYS,
            amount=AMOUNTS,
            fate=st.sampled_from(["ok", "lost", "lost", "refused", "refused"]),
            recovery=st.sampled_from(["none", "keys", "lookup"]),
            listed=st.sampled_from([False, False, True]),
        )
        def call(self, key, amount, fate, recovery, listed):
            options = {
                "keys": {"replay_safe": True, "key_lifetime": LIFETIME},
                "lookup": {"reconcile": lambda: "ok" if listed else None, "settle": SETTLE},
            }.get(recovery, {})
            ran = []

            @ledger.effect(key=key, job=self.job, retries=0, max_attempts=MAX_ATTEMPTS, **options)
            def send(amount):
                ran.append(amount)
                if fate != "ok":
                    raise TimeoutError if fate == "lost" else NotApplied
                return "ok"

            try:
                outcome = send(amount)
            except LedgerError as error:
                outcome = type(error).__name__
            assert (outcome, bool(ran)) == self.expect(self.keys[key], amount, fate, recovery, listed)

        @rule(key=KEYS, amount=AMOUNTS)
        def start_and_go_silent(self, key, amount):
            model, payload = self.keys[key], f'{{"amount":{amount}}}'
            if model["state"] == "free" and not self.revoked and model["spent"] < MAX_ATTEMPTS:
                limits = Limits(LEASE, MAX_ATTEMPTS)
                start = Start(Caller(self.job), key, "send", key, payload, digest(payload), None, limits, "far", "t")
                assert ledger.backend.perform(start).status == "STARTED"
                clock[0] += LEASE
                self.expect(model, amount, "lost", "none", False)
                start.token = "another"
                assert ledger.backend.perform(start).status == "IN_DOUBT"
                self.zombies.append((key, model["attempts"], digest(payload)))

        @rule()
        def a_zombie_reports_success(self):
            if self.zombies and self.keys[self.zombies[-1][0]]["attempts"] == self.zombies[-1][1]:
                key, attempt, payload_digest = self.zombies.pop()
                assert not ledger.backend.perform(
                    Finish(self.job, key, "t", attempt, payload_digest, "COMMITTED", '"ok"')
                )
                self.keys[key]["state"] = "done"

        @rule(seconds=st.sampled_from([SETTLE - 1, 1, LIFETIME]))
        def wait(self, seconds):
            clock[0] += seconds

        @rule(key=KEYS, committed=st.booleans())
        def resolve(self, key, committed):
            if self.keys[key]["state"] == "doubt":
                ledger.resolve(key, job=self.job, committed=committed, result="ok")
                self.keys[key].update(state="done" if committed else "free", spent=0)

        @rule(really=st.integers(0, 4))
        def revoke(self, really):
            if really == 4:
                ledger.revoke(job=self.job)
                self.revoked = True

    run_state_machine_as_test(Machine, settings=settings(max_examples=80, stateful_step_count=30))


RESPONSES = st.tuples(st.just("response"), st.integers(0, 3), st.sampled_from([199, 200, 299, 300, 429, 500, 503]))


@given(st.lists(st.tuples(st.sampled_from(["begin", "launch", "launch", "retry", "retry", "cancel"])) | RESPONSES))
def test_a_logical_request_agrees_with_a_table(calls):
    request, state, attempts, result = LogicalRequest(), "new", 0, None
    for name, *args in calls:
        getattr(request, name)(*args, *["body"] * bool(args))
        if name == "begin":
            state, attempts, result = "new", 0, None
        elif (state, name) in (("new", "launch"), ("allowed", "retry")):
            state, attempts = "active", attempts + 1
        elif name == "cancel" and state != "over":
            state, result = "over", ("cancelled", None)
        elif (state, name) == ("active", "response") and args[0] == attempts:
            results = {200: ("success", "body"), 299: ("success", "body"), 429: None, 503: None}
            result = results.get(args[1], ("failure", args[1]))
            state = "over" if result else "allowed"
        assert (request.result, request.attempts) == (result, attempts)


@pytest.mark.parametrize("status", [429, 503])
def test_a_late_reply_to_an_old_attempt_is_ignored(status):
    request = LogicalRequest()
    request.launch()
    request.response(1, status, None)
    request.retry()
    request.retry()
    request.response(1, 200, "late")
    assert (request.result, request.attempts) == (None, 2)
    request.response(2, 201, "body")
    request.cancel()
    assert request.result == ("success", "body")
