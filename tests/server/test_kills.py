"""The server is killed at random while clients write."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest
from servers import ServerProcess
from support import wait_for

from indoubt import Ledger
from indoubt.watch.connect import open_receipt_store


@pytest.mark.slow
def test_no_acknowledged_write_is_lost(ledger, location, full):
    pinged, committed, ran, numbers, done = set(), set(), Counter(), itertools.count(), threading.Event()
    with closing(ServerProcess(location, "--max-pings", 10**6)) as server, ThreadPoolExecutor(12) as threads:
        token, ping_token = server.token("worker", "*"), server.token("ping", "*")
        effect = Ledger(server.url, token=token, timeout=120).effect(key="{key}")(lambda key: ran.update([key]))

        def ping():
            with httpx.Client(verify=False) as http:
                while not done.is_set():
                    with suppress(httpx.TransportError):
                        number = next(numbers)
                        http.get(f"{server.url}/ping/{ping_token}/job{number % 3}?rid={number}").raise_for_status()
                        pinged.add(str(number))
                        continue
                    time.sleep(0.02)

        def act():
            while not done.is_set():
                effect(key := str(next(numbers)))
                committed.add(key)

        clients, chance = [threads.submit(work) for work in (ping, act) * 6], random.Random(0)
        try:
            for _ in range(kills := 100 if full else 5):
                before = len(pinged), len(committed)
                wait_for(lambda before=before: len(pinged) > before[0] and len(committed) > before[1])
                time.sleep(chance.uniform(0, 0.3))
                server.kill()
                server.start()
        finally:
            done.set()
        for client in clients:
            client.result()
    with closing(open_receipt_store(location, as_lines=False)) as receipt_store:
        stored = Counter(receipt.run for job in range(3) for receipt in receipt_store.history(f"job{job}", 10**6)[1])
        assert receipt_store.check_seals() == {}
    print(f"{kills} kills, {len(pinged):,} pings and {len(committed):,} effects acknowledged")
    assert pinged <= stored.keys()
    assert committed == {each.key for each in ledger.effects(state="committed")}
    assert set(ran.values()) == set(stored.values()) == {1}
