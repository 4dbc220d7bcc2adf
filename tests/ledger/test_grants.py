import itertools
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
from ledgers import move_clock

from indoubt import Denied, InDoubt, Ledger


@pytest.fixture
def chain(ledger):
    root = ledger.grant(subject="lead", job="A", actions=["enq*", "refund"], delegations=2, expires="1h")
    middle = ledger.grant(parent=root, subject="helper", resources=["orders/*"], delegations=1)
    return root, middle, ledger.grant(parent=middle, subject="agent", resources=["orders/eu"])


def begin(ledger, grant, key="k", payload=1, **changes):
    return ledger.begin(key, payload, **{"queue": "orders/eu", "grant": grant, **changes})


def test_a_denial_gives_its_true_reason(ledger, chain):
    leaf = chain[-1]
    assert begin(ledger, leaf).status == "PENDING"
    assert begin(ledger, leaf, subject="other").reason == "SUBJECT_MISMATCH"
    for change in ({"job": "B"}, {"queue": "orders/us"}, {"action": "delete"}):
        assert begin(ledger, leaf, **change).reason == "SCOPE_MISMATCH"
    assert begin(ledger, None, job="A").reason == begin(ledger, "invented").reason == "NO_GRANT"
    assert begin(ledger, None, job="B").status == "PENDING"
    move_clock(ledger, 3601)
    assert begin(ledger, leaf).reason == "EXPIRED"


@pytest.mark.parametrize(
    "wider",
    [
        {"actions": ["*"]},
        {"actions": ["read"]},
        {"resources": ["*"]},
        {"expires": "2h"},
        {"delegations": 1},
        {"job": "B"},
    ],
)
def test_a_child_can_only_narrow(ledger, chain, wider):
    with pytest.raises(Denied, match="SCOPE_MISMATCH"):
        ledger.grant(parent=chain[1], subject="agent", **wider)


def test_only_the_holder_may_delegate_and_only_so_far(ledger, chain):
    with pytest.raises(Denied, match="SUBJECT_MISMATCH"):
        ledger.grant(parent=chain[0], issuer="agent", subject="agent")
    with pytest.raises(Denied, match="SCOPE_MISMATCH"):
        ledger.grant(parent=chain[2], subject="another")


@pytest.mark.parametrize("target", [0, 1, 2, "job"])
def test_revocation_between_begin_and_commit(ledger, location, chain, target):
    reader = ledger.grant(subject="agent", job="A", actions=["read"])
    assert ledger.commit(begin(ledger, chain[-1], "early")).status == "COMMITTED"
    pending = begin(ledger, chain[-1])
    with Ledger(location) as elsewhere:
        elsewhere.revoke(job="A") if target == "job" else elsewhere.revoke(chain[target])
    assert ledger.commit(pending).reason == begin(ledger, chain[-1]).reason == "REVOKED"
    assert [ledger.lookup(key, grant=reader).status for key in ("early", "k")] == ["FOUND", "ABSENT"]
    assert ledger.lookup("early", grant=chain[-1]).reason == "SCOPE_MISMATCH"
    assert ledger.commit(ledger.begin("k", 1, job="B")).status == "COMMITTED"


def test_a_restart_that_issues_its_grant_again_does_not_undo_a_revocation(ledger):
    ledger.revoke(ledger.grant(id="g", subject="agent", actions=["*"], expires="1h"))
    assert ledger.grant(id="g", subject="agent", actions=["*"], expires="1h").revoked


def test_revocation_stops_the_decorator_and_hides_nothing(ledger):
    @ledger.effect(key="{order}", replay_safe=True, retries=0)
    def refund(order):
        calls.append(order)
        return 1 / (order != "doubtful")

    calls = []
    grant = ledger.grant(subject="agent", actions=["refund"])
    with ledger.scope(grant=grant):
        refund("done")
        with pytest.raises(InDoubt):
            refund("doubtful")
        ledger.revoke(grant)
        assert refund("done") == 1
        with pytest.raises(InDoubt, match="REVOKED"):
            refund("doubtful")
        with pytest.raises(Denied, match="REVOKED"):
            refund("new")
    with pytest.raises(Denied, match="NO_GRANT"):
        refund("done")
    assert calls == ["done", "doubtful"]


def commit_elsewhere(location, request):
    return Ledger(location).commit(request).status


def test_begin_commit_and_the_queue_across_processes(ledger, location):
    with ProcessPoolExecutor(1, get_context("fork")) as elsewhere:
        requests = [ledger.begin("k", {"n": number}).request for number in (1, 1, 2)]
        assert ledger.lookup("k").status == "ABSENT"
        statuses = list(elsewhere.map(commit_elsewhere, [location] * 3, requests))
    assert statuses == ["COMMITTED", "REPLAY", "CONFLICT"]
    first = ledger.claim(lease=60)
    assert (first.id, first.payload, ledger.claim()) == (ledger.lookup("k").receipt.id, {"n": 1}, None)
    move_clock(ledger, 61)
    second = ledger.claim()
    assert (second.number, ledger.acknowledge(first), ledger.acknowledge(second)) == (2, False, True)
    move_clock(ledger, 61)
    assert (ledger.claim(), ledger.prune(1), ledger.commit(requests[0]).status) == (None, 1, "REPLAY")


def test_racing_consumers_each_get_different_messages(ledger):
    for number in range(60):
        ledger.commit(ledger.begin(f"k{number}", number))
    with ThreadPoolExecutor(6) as pool:
        batches = pool.map(lambda _: [each.payload for each in iter(lambda: ledger.claim(lease=600), None)], range(6))
        assert sorted(itertools.chain(*batches)) == list(range(60))


def test_no_commit_gets_through_after_a_revocation(ledger, location, full):
    """Whatever the revoker sees once its revocation has returned must be the end of it."""
    chance, start, head_start = random.Random(0), threading.Barrier(2), [0.0]

    def after_a_moment(action, seconds):
        start.wait()
        time.sleep(seconds)
        return action()

    def race(number):
        job = f"job-{number}"
        grant = ledger.grant(subject="agent", job=job, actions=["enqueue"]) if number % 2 else None
        request = ledger.begin("k", 1, job=job, grant=grant)

        def revoke():
            revoker.revoke(grant) if grant else revoker.revoke(job=job)
            return revoker.find("k", job=job) is not None

        seen = pool.submit(after_a_moment, revoke, chance.uniform(0, 0.0004) + max(0, head_start[0]))
        status = after_a_moment(
            lambda: ledger.commit(request).status, chance.uniform(0, 0.0004) - min(0, head_start[0])
        )
        head_start[0] += 2e-5 if status == "DENIED" else -2e-5  # keeps the race close
        return status, seen.result()

    with Ledger(location) as revoker, ThreadPoolExecutor(1) as pool:
        outcomes = [race(number) for number in range(10_000 if full else 400)]
    print({outcome: outcomes.count(outcome) for outcome in set(outcomes)})
    assert set(outcomes) == {("COMMITTED", True), ("DENIED", False)}
