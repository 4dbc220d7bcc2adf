"""Eight processes race over the same keys, and are killed at random."""

import multiprocessing
import os
import random
import time
from contextlib import suppress

import pytest

from indoubt import InDoubt, Ledger

WORKERS = 8


def append(path, text):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, f"{text}\n".encode())
    os.close(descriptor)


def work(location, folder):
    ledger = Ledger(location, timeout=60)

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


@pytest.mark.slow
def test_random_kills_cause_no_duplicate_and_lose_nothing(ledger, location, tmp_path, full):
    def start():
        worker = multiprocessing.get_context("fork").Process(target=work, args=(location, tmp_path))
        worker.start()
        return worker

    chance = random.Random(0)
    workers = [start() for _ in range(WORKERS)]
    try:
        for _ in range(1000 if full else 100):
            time.sleep(chance.uniform(0, 0.06))
            victim = workers.pop(chance.randrange(WORKERS))
            victim.kill()
            victim.join()
            workers.append(start())
            assert victim.exitcode == -9
    finally:
        for worker in workers:
            worker.kill()
            worker.join()

    sent = {path.name.removeprefix("sent-"): path.read_text().split() for path in tmp_path.glob("sent-*")}
    queued = [(message.key, message.id) for message in iter(lambda: ledger.claim(lease="1h"), None)]
    assert all(len(receipts) <= 1 for receipts in sent.values())
    assert len(dict(queued)) == len(queued)
    acknowledged = {tuple(line.split()) for line in (tmp_path / "acknowledged").read_text().splitlines()}
    records = {effect.key: effect for effect in ledger.effects()}
    for key, receipt in acknowledged:
        assert records[key].state == "committed"
        assert (key, receipt) in queued if key.startswith("queue") else sent[key] == [receipt]
        assert receipt in (records[key].id, (records[key].result or "").strip('"'))
    assert all(records[key].state in ("committed", "in_doubt") for key in sent if sent[key])
    interrupted = sum(entry.step == "lapse" for entry in ledger.log())
    print(f"{len(records)} keys, {len(acknowledged)} acknowledged, {interrupted} attempts cut short")
    assert acknowledged
    assert interrupted
