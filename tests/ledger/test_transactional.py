"""Effects and messages that share the user's own transaction, on every kind of connection."""

import asyncio
import inspect
import multiprocessing
import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import aiosqlite
import psycopg
import pytest
import sqlalchemy
from ledgers import audit, make_doubt, run_sql
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from indoubt import Conflict, Denied, Ledger, StoreError, current

KINDS = ["driver", "async driver", "connection", "session", "async connection", "async session"]


async def settled(value):
    return await value if inspect.isawaitable(value) else value


def connect(location):
    return (
        psycopg.connect(location, row_factory=dict_row) if "://" in location else sqlite3.connect(location, timeout=60)
    )


class Client:
    """One kind of connection, with a ledger's effect and outbox on it, behind one async interface."""

    def __init__(self, kind, location, ledger):
        self.kind, self.location, self.ledger, self.is_async = kind, location, ledger, "async" in kind
        self.after_insert = lambda: None
        run_sql(location, "CREATE TABLE refunds (id text)")

        def refund(connection, order, cents=40):
            connection.execute(self.statement(f"INSERT INTO refunds VALUES ('{order}')"))
            self.after_insert()
            return Decimal(cents), current().name

        async def refund_async(connection, order, cents=40):
            await connection.execute(self.statement(f"INSERT INTO refunds VALUES ('{order}')"))
            await settled(self.after_insert())
            return Decimal(cents), current().name

        self.effect = ledger.transactional(key="refund:{order}")(refund_async if self.is_async else refund)

    def statement(self, sql):
        return sql if "driver" in self.kind else sqlalchemy.text(sql)

    def run(self, scenario):
        async def main():
            self.connection, engine = await self._open()
            try:
                await scenario()
            finally:
                await settled(self.connection.close())
                await settled(engine and engine.dispose())

        asyncio.run(main())

    async def refund(self, *args):
        return await settled(self.effect(self.connection, *args))

    async def enqueue(self, *args):
        return await settled(
            (self.ledger.enqueue_async if self.is_async else self.ledger.enqueue)(self.connection, *args)
        )

    async def insert(self, order):
        await settled(self.connection.execute(self.statement(f"INSERT INTO refunds VALUES ('{order}')")))

    @property
    def rows(self):
        return sorted(order for (order,) in run_sql(self.location, "SELECT id FROM refunds"))

    async def _open(self):
        location, is_postgres = self.location, "://" in self.location
        if self.kind == "driver":
            return connect(location), None
        if self.kind == "async driver":
            return await (psycopg.AsyncConnection.connect if is_postgres else aiosqlite.connect)(location), None
        if is_postgres:
            url = location.replace("://", "+asyncpg://" if self.is_async else "+psycopg://")
        else:
            url = f"sqlite{'+aiosqlite' * self.is_async}:///{location}"
        engine = (create_async_engine if self.is_async else sqlalchemy.create_engine)(url)
        if "session" in self.kind:
            return (AsyncSession if self.is_async else Session)(engine), engine
        return await settled(engine.connect()), engine


@pytest.fixture(params=KINDS)
def client(request, location, ledger):
    return Client(request.param, location, ledger)


def test_an_effect_runs_once_and_a_failed_one_leaves_nothing(client, ledger):
    async def scenario():
        client.after_insert = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            await client.refund("A")
        assert (client.rows, list(ledger.effects()), list(ledger.log())) == ([], [], [])
        client.after_insert = lambda: None
        assert await client.refund("A") == await client.refund("A") == (Decimal(40), "refund:A")
        assert (client.rows, ledger.find("refund:A").state) == (["A"], "committed")
        with pytest.raises(Conflict, match="another cents"):
            await client.refund("A", 41)
        ledger.revoke(job="default")
        with pytest.raises(Denied):
            await client.refund("B")
        assert (client.rows, [entry.status for entry in ledger.log("refund:B")]) == (["A"], ["DENIED"])

    client.run(scenario)


def test_inside_the_users_transaction_all_commits_or_nothing_does(client, ledger):
    async def scenario():
        for ending in (client.connection.rollback, client.connection.commit):
            assert (await client.enqueue("mail:A", {"to": "a"})).status == "COMMITTED"
            await client.refund("A")
            client.after_insert = lambda: 1 / 0
            with pytest.raises(ZeroDivisionError):
                await client.refund("B")
            client.after_insert = lambda: None
            await client.insert("own")
            assert (client.rows, list(ledger.effects())) == ([], [])
            await settled(ending())
        assert client.rows == ["A", "own"]
        assert (await client.enqueue("mail:A", {"to": "a"})).status == "REPLAY"
        assert (await client.enqueue("mail:A", {"to": "b"})).status == "CONFLICT"
        await settled(client.connection.commit())
        assert [each.payload for each in iter(ledger.claim, None)] == [{"to": "a"}]

    client.run(scenario)


def test_a_function_that_commits_by_itself_is_refused_and_still_never_repeats(client):
    async def scenario():
        client.after_insert = client.connection.commit
        for _ in range(2):
            with pytest.raises(Exception, match=r"(?i)commit"):
                await client.refund("A")
        assert client.rows in ([], ["A"])

    client.run(scenario)


def test_many_callers_of_one_key_make_one_row(location, ledger):
    client = Client("driver", location, ledger)
    client.after_insert = lambda: time.sleep(0.01)

    def call(order):
        with closing(connect(location)) as connection:
            return client.effect(connection, order)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(call, "AAAABBBB" * 2))) == 2
    assert client.rows == ["A", "B"]


def test_a_grant_is_checked_and_a_long_result_is_replayed(location, ledger):
    effect = ledger.transactional(key="k:{n}", connection="db", action="note")(lambda n, db: "x" * 5000)
    grant = ledger.grant(subject="agent", actions=["note"])
    with closing(connect(location)) as db, ledger.scope(grant=grant):
        assert effect(1, db) == effect(1, db) == "x" * 5000
        ledger.revoke(grant)
        with pytest.raises(Denied, match="REVOKED"):
            effect(2, db)


def test_what_cannot_be_exactly_once_is_refused(location, ledger, tmp_path, request):
    effect = ledger.transactional(key="k", job="mine", action="refund")(lambda db: pytest.fail("it ran"))
    other = request.getfixturevalue("cluster").new_database() if "://" in location else str(tmp_path / "other.db")
    Ledger(other).close()
    with closing(connect(other)) as db, pytest.raises(StoreError, match="another database"):
        effect(db)
    with pytest.raises(TypeError, match="connection="):
        effect("A-17")
    make_doubt(ledger)
    with closing(connect(location)) as db:
        with pytest.raises(Exception, match="may or may not have happened"):
            effect(db)
        db.autocommit = True
        with pytest.raises(ValueError, match="begin a transaction"):
            ledger.enqueue(db, "mail", {})


def pay_until_killed(location, acknowledged):
    ledger, db, chance = Ledger(location, timeout=60), connect(location), random.Random()

    @ledger.transactional(key="pay:{number}")
    def pay(db, number):
        db.execute(f"INSERT INTO payments VALUES ({number})")
        ledger.enqueue(db, f"mail:{number}", number)
        db.execute("UPDATE total SET paid = paid + 1")

    with open(acknowledged, "a", buffering=1) as file:
        while True:
            pay(db, number := int(time.time() * 50) % 10**7 - chance.randrange(10))
            print(number, file=file)


@pytest.mark.slow
def test_random_kills_leave_each_row_once_with_its_receipt_and_its_message(location, tmp_path, full):
    for sql in ("CREATE TABLE payments (n int)", "CREATE TABLE total (paid int)", "INSERT INTO total VALUES (0)"):
        run_sql(location, sql)
    Ledger(location).close()
    chance, workers, context = random.Random(0), [], multiprocessing.get_context("fork")
    try:
        for _ in range(2000 if full else 80):
            while len(workers) < 3:
                workers.append(context.Process(target=pay_until_killed, args=(location, tmp_path / "acknowledged")))
                workers[-1].start()
            time.sleep(chance.uniform(0, 0.06))
            (victim := workers.pop(chance.randrange(3))).kill()
            victim.join()
            assert victim.exitcode == -9
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    with Ledger(location) as ledger:
        paid = sorted(number for (number,) in run_sql(location, "SELECT n FROM payments"))
        receipts = sorted(int(each.key[4:]) for each in ledger.effects() if each.key.startswith("pay:"))
        assert paid == receipts == sorted(each.payload for each in iter(lambda: ledger.claim(lease="1h"), None))
        assert (len(set(paid)), {each.state for each in ledger.effects()}) == (len(paid), {"committed"})
        assert run_sql(location, "SELECT paid FROM total") == [(len(paid),)]
        assert set(map(int, (tmp_path / "acknowledged").read_text().split())) <= set(paid)
        assert audit(ledger) == []
        print(f"{len(paid):,} payments")
