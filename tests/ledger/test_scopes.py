"""A call runs under the job that its author meant, or is refused."""

import asyncio
import contextvars
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from ledgers import refund_in_own_ledger

from indoubt import Denied, InDoubt, Ledger, NotApplied, current

REFUSED = "its job is not known, and nothing was done"


@pytest.fixture
def ledger(tmp_path):
    with Ledger(tmp_path / "db") as opened:
        yield opened


@pytest.fixture
def refund(ledger):
    """Returns the job that it ran under."""
    return ledger.effect(key="refund:{order}")(lambda order: current().job)


def jobs(ledger):
    return sorted(effect.job for effect in ledger.effects())


def test_a_program_without_scopes_needs_none(ledger, refund):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(refund, "A").result() == refund("B") == "default"


@pytest.mark.parametrize("has_closed", [False, True])
def test_a_pools_thread_is_refused_while_the_scope_lasts_and_after(ledger, refund, has_closed):
    go = threading.Event()
    with ThreadPoolExecutor() as pool:
        with ledger.scope("ticket-1"):
            future = pool.submit(lambda: go.wait() and refund("A"))
            if not has_closed:
                go.set()
                future.exception()
        go.set()
        with pytest.raises(RuntimeError, match=REFUSED):
            future.result()
    assert jobs(ledger) == []


def test_a_thread_that_is_given_the_context_keeps_the_job_and_its_revocation(ledger, refund):
    grant = ledger.grant(subject="agent", job="ticket-1", actions=["*"])
    with ThreadPoolExecutor() as pool, ledger.scope(grant=grant):
        assert pool.submit(contextvars.copy_context().run, refund, "A").result() == "ticket-1"
        ledger.revoke(grant)
        assert isinstance(pool.submit(contextvars.copy_context().run, refund, "B").exception(), Denied)


def test_a_job_template_needs_no_scope(ledger):
    refund = ledger.effect(key="k", job="{ticket}")(lambda ticket: current().job)
    with ThreadPoolExecutor() as pool, ledger.scope("other"):
        assert pool.submit(refund, "ticket-1").result() == "ticket-1"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("starts_first", [False, True])
def test_a_child_process_must_enter_a_scope_of_its_own(ledger, tmp_path, method, starts_first):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        if starts_first:
            pool.submit(int).result()
        with ledger.scope("ticket-1"), pytest.raises(RuntimeError, match=REFUSED):
            pool.submit(refund_in_own_ledger, tmp_path / "db").result()
        assert pool.submit(refund_in_own_ledger, tmp_path / "db", "ticket-2").result() == "ticket-2"
    assert jobs(ledger) == ["ticket-2"]


def test_a_process_forked_in_one_scope_does_not_serve_the_next_under_it(ledger, refund):
    context = multiprocessing.get_context("fork")
    orders, answers = context.SimpleQueue(), context.SimpleQueue()

    def serve():
        try:
            answers.put(refund(orders.get()))
        except RuntimeError as error:
            answers.put(str(error))

    with ledger.scope("ticket-1"):
        (worker := context.Process(target=serve)).start()
    with ledger.scope("ticket-2"):
        orders.put("A")
        assert "forked inside ledger.scope()" in answers.get()
    worker.join()


def test_scopes_on_one_database_leave_another_alone(ledger, tmp_path):
    source = "import sys, indoubt; indoubt.Ledger(sys.argv[1]).effect(key='k')(lambda: 1)()"
    with ledger.scope("ticket-1"):
        subprocess.run([sys.executable, "-c", source, tmp_path / "other"], check=True)
        assert Ledger(tmp_path / "third").effect(key="k")(lambda: current().job)() == "default"


def test_interleaved_generators_each_keep_their_job_and_leak_nothing(ledger, refund):
    def stream(job):
        with ledger.scope(job):
            yield refund("A")
            yield refund("B")

    first, second = stream("one"), stream("two")
    assert [next(first), next(second)] == ["one", "two"]
    with pytest.raises(RuntimeError, match=REFUSED):
        refund("C")
    with ledger.scope("three"):
        assert [next(first), refund("C"), next(second)] == ["one", "three", "two"]


def test_a_generator_that_runs_after_its_scope_has_closed_is_refused(tmp_path):
    ledger = Ledger(tmp_path / "db", job="own")
    refund = ledger.effect(key="{order}")(lambda order: current().job)
    with ledger.scope("ticket-1"):
        lazy = (refund(order) for order in "AB")
    with pytest.raises(RuntimeError, match=REFUSED):
        next(lazy)
    assert refund("A") == "own"


def test_a_context_manager_opens_a_scope_for_its_block(ledger, refund):
    @contextmanager
    def ticket(name):
        with ledger.scope(name):
            yield

    with ticket("one"):
        with ticket("two"):
            assert refund("A") == "two"
        assert refund("A") == "one"


def test_tasks_and_async_generators(ledger):
    @ledger.effect(key="refund:{order}")
    async def refund(order):
        await asyncio.sleep(0)
        return current().job

    async def stream(job):
        with ledger.scope(job):
            yield await refund("A")
            yield await asyncio.create_task(refund("B"))

    async def consume(queue):
        while True:
            await refund(await queue.get())

    async def main():
        first, second = stream("one"), stream("two")
        assert [await anext(each) for each in (first, second, first, second)] == ["one", "two"] * 2
        await first.aclose()
        await second.aclose()
        queue = asyncio.Queue()
        with ledger.scope("three"):
            once, consumer = asyncio.create_task(refund("A")), asyncio.create_task(consume(queue))
        assert await once == "three"
        with ledger.scope("four"):
            queue.put_nowait("B")
            with pytest.raises(RuntimeError, match="runs a loop"):
                await consumer

    asyncio.run(main())
    assert jobs(ledger) == ["one", "one", "three", "two", "two"]


@pytest.mark.parametrize("through", ["a call", "a thread", "a task"])
def test_an_inner_refusal_says_nothing_of_the_outer_effect(ledger, through):
    charges = []

    @ledger.effect(key="mail", retries=0)
    def mail():
        raise NotApplied(retry_after=0)

    @ledger.effect(key="charge")
    def charge():
        charges.append(1)
        if through == "a call":
            mail()
        elif through == "a task":
            asyncio.run(asyncio.to_thread(mail))
        with ThreadPoolExecutor() as pool:
            pool.submit(mail).result()

    for _ in range(2):
        with pytest.raises(InDoubt):
            charge()
    assert charges == [1]
