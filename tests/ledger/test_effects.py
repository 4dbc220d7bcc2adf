import asyncio
import contextvars
import dataclasses
import inspect
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pydantic
import pytest
from ledgers import move_clock
from support import wait_for

from indoubt import Conflict, Exhausted, InDoubt, Ledger, NotApplied, ResultUnavailable, current
from indoubt.ledger import values

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def ledger(any_ledger):
    return any_ledger


@pytest.fixture(params=["sync", "async"])
def shop(request, ledger, monkeypatch):
    """Makes a refund effect that meets the given fates in turn, and then succeeds."""
    monkeypatch.setattr("indoubt.ledger.call._FIRST_PAUSE_SECONDS", 0.001)

    def make(*fates, **options):
        fates, calls = list(fates), []

        def refund(order, amount=40, reason="first"):
            calls.append((current().key, amount, reason))
            if fates:
                raise fates.pop(0)
            return {"id": len(calls)}

        async def refund_async(order, amount=40, reason="first"):
            return refund(order, amount, reason)

        decorate = ledger.effect(key="refund:{order}", ignore=["reason"], **options)
        if request.param == "sync":
            return decorate(refund), calls
        return lambda *args, **more: asyncio.run(decorate(refund_async)(*args, **more)), calls

    return make


def test_the_same_payload_is_replayed_and_another_conflicts(shop):
    refund, calls = shop()
    assert refund("A-17") == refund(order="A-17", amount=40, reason="reworded") == {"id": 1}
    with pytest.raises(Conflict, match="already committed with another amount") as caught:
        refund("A-17", 41)
    assert pickle.loads(pickle.dumps(caught.value)).fields == ["amount"]
    assert len(calls) == 1


def test_doubt_is_never_simply_run_again(shop):
    refund, calls = shop(TimeoutError())
    with pytest.raises(InDoubt) as caught:
        refund("A-17")
    assert isinstance(caught.value.__cause__, TimeoutError)
    with pytest.raises(InDoubt):
        refund("A-17")
    with pytest.raises(Conflict):
        refund("A-17", 41)
    assert len(calls) == 1


@pytest.mark.parametrize("refusal", [NotApplied, PermissionError])
def test_what_was_not_applied_may_be_corrected(shop, refusal):
    refund, calls = shop(refusal(), not_applied=[PermissionError])
    with pytest.raises(refusal):
        refund("A-17", 4000)
    assert refund("A-17", 40) == {"id": 2}
    assert [amount for _, amount, _ in calls] == [4000, 40]


def test_a_refusal_after_silence_is_still_doubt(shop):
    refund, calls = shop(TimeoutError(), NotApplied(), replay_safe=True)
    with pytest.raises(InDoubt):
        refund("A-17")
    assert len(calls) == 2


def test_replay_safe_sends_the_same_key_and_the_first_arguments(shop):
    refund, calls = shop(TimeoutError(), TimeoutError(), replay_safe=True, retries=1)
    with pytest.raises(InDoubt):
        refund("A-17", reason="first words")
    assert refund("A-17", reason="other words") == {"id": 3}
    assert calls == [(calls[0][0], 40, "first words")] * 3


def test_a_key_that_the_service_has_forgotten_is_no_protection(shop, ledger):
    refund, calls = shop(TimeoutError(), replay_safe=True, retries=0, key_lifetime="1h")
    for _ in range(2):
        with pytest.raises(InDoubt):
            refund("A-17")
        move_clock(ledger, 3601)
    assert len(calls) == 1


def test_reconcile_finds_the_receipt(shop):
    refund, calls = shop(TimeoutError(), reconcile=lambda order: {"id": f"found {order}"})
    assert refund("A-17") == refund("A-17") == {"id": "found A-17"}
    assert len(calls) == 1


@pytest.mark.parametrize("absent", [None, [], False])
def test_absent_proves_nothing_without_settle(shop, ledger, absent):
    refund, calls = shop(TimeoutError(), reconcile=lambda *_: absent)
    for _ in range(2):
        with pytest.raises(InDoubt, match="may still land"):
            refund("A-17")
        move_clock(ledger, 1e6)
    assert len(calls) == 1


def test_absent_allows_a_new_attempt_only_after_settle(shop, ledger):
    refund, _ = shop(TimeoutError(), reconcile=lambda: None, settle="10m")
    for _ in range(2):
        with pytest.raises(InDoubt) as caught:
            refund("A-17")
        assert 0 < caught.value.retry_after <= 600
        move_clock(ledger, 301)
    assert refund("A-17") == {"id": 2}


def test_a_failed_lookup_is_not_absent(shop):
    refund, calls = shop(TimeoutError(), reconcile=lambda: 1 / 0, settle=0)
    with pytest.raises(InDoubt, match="ZeroDivisionError"):
        refund("A-17")
    assert len(calls) == 1


def test_attempts_are_durable_until_a_person_renews_them(shop, ledger):
    refund, calls = shop(*[NotApplied(retry_after=0)] * 2, max_attempts=2, retries=9)
    with pytest.raises(NotApplied):
        refund("A-17")
    restarted, later_calls = shop(max_attempts=2)
    with pytest.raises(Exhausted):
        restarted("A-17")
    assert (len(calls), later_calls) == (2, [])
    ledger.resolve("refund:A-17", committed=False)
    assert restarted("A-17") == {"id": 1}


def test_a_deadline_is_durable(shop, ledger):
    refund, _ = shop(NotApplied(), deadline="1m")
    with pytest.raises(NotApplied):
        refund("A-17")
    move_clock(ledger, 61)
    with pytest.raises(Exhausted):
        refund("A-17")


def test_a_person_settles_doubt(shop, ledger):
    refund, _ = shop(TimeoutError(), TimeoutError())
    for order in "AB":
        with pytest.raises(InDoubt):
            refund(order)
    ledger.resolve("refund:A", committed=True, result={"id": "by hand"})
    ledger.resolve("refund:B", committed=False)
    assert (refund("A"), refund("B")) == ({"id": "by hand"}, {"id": 3})
    with pytest.raises(ValueError, match="is committed"):
        ledger.resolve("refund:A", committed=False)


def test_jobs_keep_their_keys_apart(shop, ledger):
    refund, calls = shop()
    for job in ("a", "b", "a"):
        with ledger.scope(job):
            refund("A-17")
    assert len({key for key, _, _ in calls}) == len(calls) == 2


def test_pruning_never_lets_a_key_run_again(shop, ledger):
    refund, calls = shop(TimeoutError())
    with pytest.raises(InDoubt):
        refund("doubtful")
    refund("A-17")
    assert ledger.prune("1d") == 0
    move_clock(ledger, 86_401)
    assert (ledger.prune("1d"), ledger.find("refund:A-17").payload) == (1, None)
    for error, args in ((ResultUnavailable, ["A-17"]), (Conflict, ["A-17", 41]), (InDoubt, ["doubtful"])):
        with pytest.raises(error):
            refund(*args)
    assert len(calls) == 2


@dataclasses.dataclass
class Money:
    amount: Decimal
    at: datetime


class Order(pydantic.BaseModel):
    id: uuid.UUID
    total: Decimal = pydantic.Field(alias="Total")


ORDER = Order(id=uuid.UUID(int=7), Total=Decimal("1.10"))
REAL = [
    (int, 2**64 - 1),
    (Decimal, Decimal("40.10")),
    (bytes, b"\0\xff"),
    (str, "\0 é"),
    (Money, Money(Decimal(1), datetime(2027, 1, 2, tzinfo=UTC))),
    (Order, ORDER),
    (list[Order] | None, [ORDER]),
    (dict[int, set[str]], {2: {"b", "a"}, 1: set()}),
    (tuple[uuid.UUID, None], (uuid.UUID(int=1), None)),
]


def test_real_values_come_back_in_their_declared_type(ledger):
    for number, (kind, value) in enumerate(REAL):
        results = [value]

        @ledger.effect(key=f"echo-{number}")
        def echo(value) -> kind:
            return results.pop()  # noqa: B023

        assert echo(value) == echo(value) == value


def test_a_subclass_of_a_plain_type_is_stored_as_that():
    assert values.encode([type("Own", (kind,), {})(1) for kind in (str, int, float)]) == '["1",1,1.0]'


def test_the_digest_is_that_of_compact_sorted_json():
    payload = {"remediation": "replace-simulated-route", "incident": "synthetic-A"}
    assert values.digest(values.encode(payload)) == "f266a1dfb2d0ee763549ca6524a2ea5a39f82af7a966c6e50a1e374cfa64b7dd"


def test_a_result_that_cannot_be_stored_is_no_repeat(ledger):
    results = [threading.Lock()]
    send = ledger.effect(key="k")(lambda: results.pop())
    assert hasattr(send(), "acquire")
    with pytest.raises(ResultUnavailable, match="could not be stored"):
        send()


def test_an_argument_that_cannot_be_stored_is_named_before_anything_runs(ledger):
    with pytest.raises(TypeError, match=r"exclude=\['client'\]"):
        ledger.effect(key="k")(lambda client: 1 / 0)(threading.Lock())
    assert ledger.effect(key="k", exclude=["client"])(lambda client: 1)(threading.Lock()) == 1


def test_methods_and_every_kind_of_parameter(ledger):
    class Shop:
        @ledger.effect(key="{order}:{region}", ignore=["note"], replay_safe=True, retries=0)
        def refund(self, order, /, *items, note, **more):
            seen.append((order, items, note, more))
            return 1 / (len(seen) - 1)

    seen = []
    with pytest.raises(InDoubt):
        Shop().refund("A", 1, 2, note=Decimal(1), region="eu")
    Shop().refund("A", 1, 2, note=Decimal(2), region="eu")
    assert seen == [("A", (1, 2), Decimal(1), {"region": "eu"})] * 2
    assert list(inspect.signature(Shop().refund).parameters) == ["order", "items", "note", "more"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"key": "{ordr}"}, "did you mean 'order'"), ({"key": "k", "settle": 5}, "needs reconcile")],
)
def test_a_mistake_shows_at_decoration(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        Ledger(tmp_path / "db").effect(**options)(lambda order: None)


def test_an_inner_refusal_does_not_vouch_for_the_outer_effect(ledger):
    @ledger.effect(key="inner")
    def inner():
        raise NotApplied

    with pytest.raises(InDoubt):
        ledger.effect(key="outer")(lambda: inner())()


def test_concurrent_callers_share_one_run_that_outlasts_its_lease(ledger):
    calls = []

    @ledger.effect(key="k", lease=1)
    def slow():
        calls.append(time.sleep(2.5))
        return "done"

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: slow(), range(8))) == ["done"] * 8
    assert len(calls) == 1


def test_many_tasks_and_threads_each_get_their_own_result(ledger):
    calls = []

    @ledger.effect(key="k{number}")
    async def double(number):
        calls.append(number)
        return number * 2

    async def gather():
        return await asyncio.gather(*(double(number) for number in range(60)))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: asyncio.run(gather()), range(3))) == [list(range(0, 120, 2))] * 3
    assert sorted(calls) == list(range(60))


@pytest.mark.parametrize(("when", "state"), [("starting", "not_applied"), ("running", "in_doubt")])
def test_cancellation(ledger, when, state):
    async def main():
        running = asyncio.Event()

        @ledger.effect(key="k", replay_safe=True)
        async def hang():
            running.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(hang())
        await (running.wait() if when == "running" else asyncio.sleep(0))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert ledger.find("k").state == state


def test_a_killed_worker_leaves_doubt_and_its_parent_keeps_working(ledger):
    die = ledger.effect(key="k", lease="1h")(lambda: os.kill(os.getpid(), signal.SIGKILL))
    ledger.effect(key="before")(lambda: 1)()
    child = FORK.Process(target=die)
    child.start()
    child.join()
    with pytest.raises(InDoubt):
        ledger.effect(key="k")(lambda: 1)()
    assert ledger.effect(key="after")(lambda: 2)() == 2


@pytest.mark.parametrize("zombie_succeeds", [True, False])
def test_a_zombie_overwrites_nothing_and_starts_nothing(ledger, tmp_path, zombie_succeeds):
    def pause():
        with (tmp_path / "attempts").open("a") as attempts:
            attempts.write("z")
        os.kill(os.getpid(), signal.SIGSTOP)
        return "zombie's" if zombie_succeeds else 1 / 0

    zombie = FORK.Process(target=ledger.effect(key="k", action="send", replay_safe=True, lease=0.6)(pause))
    zombie.start()
    wait_for(lambda: (tmp_path / "attempts").exists())
    replacement = ledger.effect(key="k", action="send", replay_safe=True)(lambda: "replacement's")
    assert replacement() == "replacement's"
    os.kill(zombie.pid, signal.SIGCONT)
    zombie.join()
    assert (replacement(), (tmp_path / "attempts").read_text()) == ("replacement's", "z")
    (evidence,) = (entry for entry in ledger.log("k") if entry.reason == "late")
    assert (evidence.attempt, evidence.status) == (1, "COMMITTED" if zombie_succeeds else "IN_DOUBT")


def test_the_ledger_loads_none_of_the_testing_machinery():
    source = "import sys; from indoubt import Ledger; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("indoubt.")}
    assert packages == {"common", "ledger", "store", "history"}
    assert not {"rich", "h11", "psycopg", "asyncio"} & set(loaded)


def test_a_thread_that_has_lost_its_scope_is_refused(ledger):
    refund = ledger.effect(key="k")(lambda: current().job)
    with ledger.scope("ticket-1"), ThreadPoolExecutor() as pool:
        with pytest.raises(RuntimeError, match="outside ledger"):
            pool.submit(refund).result()
        assert pool.submit(contextvars.copy_context().run, refund).result() == "ticket-1"


@pytest.mark.parametrize("unclear", [{}, 0, "", iter([])])
def test_an_empty_answer_from_reconcile_is_neither_found_nor_absent(shop, unclear):
    refund, calls = shop(TimeoutError(), reconcile=lambda: unclear, settle=0)
    with pytest.raises(InDoubt, match="TypeError"):
        refund("A-17")
    assert len(calls) == 1


def test_a_coroutine_that_never_ran_leaves_no_doubt(ledger):
    with pytest.raises(TypeError, match="async def"):
        ledger.effect(key="k")(lambda: asyncio.sleep(0))()
    assert ledger.find("k").state == "not_applied"
