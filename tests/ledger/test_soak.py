"""Eight processes race over the same keys, and are killed at random, while the database is copied and restarted."""

import multiprocessing
import os
import random
import time
from contextlib import ExitStack, closing, suppress

import pytest
from ledgers import audit
from postgres import Cluster, Pooler

from indoubt import InDoubt, Ledger, StoreError

WORKERS = 8


def append(path, text):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, f"{text}\n".encode())
    os.close(descriptor)


def work(location, folder):
    while True:
        with suppress(StoreError):  # the server is restarting
            work_on(Ledger(location, timeout=60), folder)
        time.sleep(0.05)


def work_on(ledger, folder):

    def send(key):
        time.sleep(random.uniform(0, 0.01))
        append(folder / f"sent-{key}", receipt := os.urandom(6).hex())
        time.sleep(random.uniform(0, 0.01))
        return receipt

    def find(key):
        with suppress(FileNotFoundError):
            return (folder / f"sent-{key}").read_text().strip() or None

    def enqueue(key):
        return ledger.commit(ledger.begin(key, {"key": key})).receipt.id

    ways = {
        "plain": ledger.effect(key="{key}")(send),
        "found": ledger.effect(key="{key}", reconcile=find, settle=0, max_attempts=1000)(send),
        "queue": enqueue,
    }
    while True:
        way = random.choice(list(ways))
        key = f"{way}-{int(time.monotonic() * 100) - random.randrange(20)}"
        with suppress(InDoubt):
            append(folder / "acknowledged", f"{key} {ways[way](key)}")


def read_acknowledged(folder):
    return {tuple(line.split()) for line in (folder / "acknowledged").read_text().splitlines()}


def check_a_backup(ledger, folder):
    acknowledged = {key for key, _ in read_acknowledged(folder)}
    with Ledger(ledger.backup(folder / "backup")) as backup:
        assert acknowledged <= {effect.key for effect in backup.effects(state="committed")}
        assert audit(backup) == []
    os.remove(folder / "backup")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """The places at which workers reach it, and the servers behind those."""
    if request.param == "sqlite":
        yield [str(tmp_path / "effects.db")], []
        return
    request.getfixturevalue("cluster")
    with ExitStack() as stack:
        cluster = stack.enter_context(closing(Cluster()))
        pooler, url = stack.enter_context(closing(Pooler(cluster))), cluster.new_database()
        yield [url, pooler.in_front_of(url)], [cluster, pooler]


@pytest.mark.slow
def test_random_kills_cause_no_duplicate_and_lose_nothing(database, tmp_path, full):
    def start():
        worker = multiprocessing.get_context("fork").Process(target=work, args=(chance.choice(locations), tmp_path))
        worker.start()
        workers.append(worker)

    def kill(victims):
        for victim in victims:
            victim.kill()
        for victim in victims:
            victim.join()
            workers.remove(victim)
        assert all(victim.exitcode == -9 for victim in victims)

    (locations, servers), chance, workers = database, random.Random(0), []
    kills = 5000 if full else 100
    (tmp_path / "acknowledged").touch()
    Ledger(locations[0]).close()
    try:
        for number in range(1, kills + 1):
            while len(workers) < WORKERS:
                start()
            time.sleep(chance.uniform(0, 0.06))
            kill([chance.choice(workers)])
            if number % (kills // (10 if full else 2)) == 0:
                with Ledger(locations[0], timeout=60) as ledger:
                    check_a_backup(ledger, tmp_path)
            elif number % (101 if full else 23) == 0 and servers:
                servers.reverse()
                servers[0].crash()
                servers[0].start()
            elif number % (101 if full else 23) == 0:  # the next worker must recover the write-ahead log
                kill(list(workers))
    finally:
        kill(list(workers))
    with Ledger(locations[0]) as ledger:
        assert_nothing_doubled_or_lost(ledger, tmp_path)
        assert audit(ledger) == []


def assert_nothing_doubled_or_lost(ledger, folder):
    sent = {path.name.removeprefix("sent-"): path.read_text().split() for path in folder.glob("sent-*")}
    queued = [(message.key, message.id) for message in iter(lambda: ledger.claim(lease="1h"), None)]
    assert all(len(receipts) <= 1 for receipts in sent.values())
    assert len(message_ids := dict(queued)) == len(queued)
    acknowledged = read_acknowledged(folder)
    records = {effect.key: effect for effect in ledger.effects()}
    for key, receipt in acknowledged:
        assert records[key].state == "committed"
        assert message_ids[key] == receipt if key.startswith("queue") else sent[key] == [receipt]
        assert receipt in (records[key].id, (records[key].result or "").strip('"'))
    assert all(records[key].state in ("committed", "in_doubt") for key in sent if sent[key])
    interrupted = sum(entry.step == "lapse" for entry in ledger.log())
    print(f"{len(records)} keys, {len(acknowledged)} acknowledged, {interrupted} attempts cut short")
    assert acknowledged
    assert interrupted
