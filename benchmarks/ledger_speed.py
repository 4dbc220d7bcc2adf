"""Effects per second, beside DBOS and beside two bare commits, all fully durable, in one run.

python benchmarks/ledger_speed.py [--stored N]

call4agents takes part if it can be imported: `pip install --target DIR call4agents`, and put DIR in PYTHONPATH.
"""

import argparse
import asyncio
import random
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import psycopg
from dbos import DBOS, SetWorkflowID
from measure import INDOUBT, databases, peak_megabytes, rates, run_command

from indoubt import Ledger

from ledgers import run_sql  # isort: skip

CALLERS = 64
NOTE = "x" * 10**6


def new_order():
    return f"{random.getrandbits(96):024x}"


def refund(order: str, amount: int) -> dict:
    return {"id": order, "amount": amount}


async def refund_async(order: str, amount: int) -> dict:
    return refund(order, amount)


dbos_step = DBOS.step()(refund)


@DBOS.workflow()
def dbos_steps(count, amount=40):
    for _ in range(count):
        dbos_step(new_order(), amount)


def dbos_workflows(count):
    for _ in range(count):
        with SetWorkflowID(new_order()):
            dbos_steps(1)


def bare_commits(location):
    if "://" in location:
        connection, mark = psycopg.connect(location, autocommit=True), "%s"
    else:
        connection, mark = sqlite3.connect(location, isolation_level=None), "?"
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
    connection.execute("CREATE TABLE bare (key TEXT PRIMARY KEY, state TEXT)")

    def run(count):
        for _ in range(count):
            connection.execute(f"INSERT INTO bare VALUES ({mark}, 'running')", [order := new_order()])
            connection.execute(f"UPDATE bare SET state = 'done' WHERE key = {mark}", [order])

    return run


def call4agents_effects(location):
    """Nothing, unless it is installed."""
    if "://" in location or not find_spec("call4agents"):
        return {}
    import call4agents

    call4agents.init(location)
    effect = call4agents.effect()(refund)

    def run(count):
        with call4agents.run(new_order()):
            for _ in range(count):
                effect(new_order(), 40)

    return {"call4agents effect": (run, 500)}


def ways_to_call(ledger):
    effect, effect_async = (ledger.effect(key="refund:{order}")(function) for function in (refund, refund_async))

    def one_caller(count):
        for _ in range(count):
            effect(new_order(), 40)

    def threads(count):
        with ThreadPoolExecutor(CALLERS) as pool:
            list(pool.map(one_caller, [count // CALLERS] * CALLERS))

    async def one_task(count):
        for _ in range(count):
            await effect_async(new_order(), 40)

    async def tasks(count):
        await asyncio.gather(*(one_task(count // CALLERS) for _ in range(CALLERS)))

    return {
        "ledger, one caller": (one_caller, 1000),
        "ledger, one async caller": (lambda count: asyncio.run(one_task(count)), 500),
        f"ledger, {CALLERS} threads": (threads, 3200),
        f"ledger, {CALLERS} tasks": (lambda count: asyncio.run(tasks(count)), 3200),
    }


def filled(location, count):
    """Copies of one real effect and its log, under random keys: a million real calls would take many minutes."""
    ledger = Ledger(location)
    ledger.effect(key="refund:{order}")(refund)(new_order(), 40)
    numbers = f"(WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count}) SELECT i FROM n) n"
    order = "substr(md5(i::text), 1, 24)" if "://" in location else "lower(hex(randomblob(12)))"
    key = f"substr(key, 1, length(key) - 24) || {order}"
    run_sql(
        location, f"INSERT INTO indoubt_documents SELECT space, {key}, 2, due, body FROM indoubt_documents, {numbers}"
    )
    run_sql(location, f"INSERT INTO indoubt_log (subject, body) SELECT subject, body FROM indoubt_log, {numbers}")
    run_sql(location, "CHECKPOINT" if "://" in location else "PRAGMA wal_checkpoint(TRUNCATE)")
    return ledger


def compare(title, new_location, stored):
    place = new_location()
    url = place if "://" in place else f"sqlite:///{place}"
    DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    contenders = {
        "two bare commits": (bare_commits(new_location()), 1000),
        "DBOS step": (dbos_steps, 300),
        "DBOS keyed workflow": (dbos_workflows, 100),
        **call4agents_effects(new_location()),
        **ways_to_call(Ledger(new_location())),
    }
    measured = rates(contenders)
    effect = Ledger(new_location()).effect(key="refund:{order}")(refund)
    large = rates(
        {
            "ledger": (lambda count: [effect(new_order(), NOTE) for _ in range(count)], 10),
            "DBOS": (lambda count: dbos_steps(count, NOTE), 10),
        },
        3,
    )
    DBOS.destroy()
    print(title)
    for name, rate in measured.items():
        step, bare = rate / measured["DBOS step"], rate / measured["two bare commits"]
        print(f"  {name:26} {rate:7,.0f}/s {step:6.2f} x DBOS step {bare:6.2f} x bare")
    if peer := measured.get("call4agents effect"):
        print(f"  one caller: {measured['ledger, one caller'] / peer:.2f} x call4agents")
    print(f"  1 MB in and out: {large['ledger']:.0f}/s, {large['ledger'] / large['DBOS']:.2f} x DBOS step")
    if stored:
        empty, large = ways_to_call(Ledger(new_location())), ways_to_call(filled(new_location(), stored))
        sizes = rates({"empty": empty["ledger, one caller"], "large": large["ledger, one caller"]})
        print(f"  with {stored:,} stored: {sizes['large']:,.0f}/s, {sizes['large'] / sizes['empty']:.0%} of empty")
        compare_listing(new_location)


def compare_listing(new_location):
    locations = {count: new_location() for count in (20_000, 200_000)}
    for count, location in locations.items():
        filled(location, count).close()
        for words in ([], ["--json"]):
            command, started = [INDOUBT, "ledger", "list", "--db", location, *words], time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                process.stdout.read(1)
                first = time.perf_counter() - started
                process.kill()
            seconds, megabytes, _ = run_command(command)
            name = " ".join(["list", *words])
            print(f"  {name} of {count:,}: first output {first:.2f} s, all {seconds:.1f} s, {megabytes:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, default=1_000_000, help="effects in the large ledger; 0 leaves it out")
    args = parser.parse_args()
    with databases() as kinds:
        for kind, new_database in kinds.items():
            compare(kind, new_database, args.stored)
    print(f"Peak memory, DBOS included: {peak_megabytes():.0f} MB")


if __name__ == "__main__":
    main()
