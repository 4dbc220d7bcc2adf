"""What only PostgreSQL brings: standbys, poolers, schemas, restarts and a clock of its own."""

import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from ledgers import audit, run_sql
from postgres import Cluster, Pooler
from support import wait_for

from indoubt import Denied, InDoubt, Ledger, StoreError


def test_workers_share_a_pooler_and_leave_its_sessions_as_they_were(cluster):
    with closing(Pooler(cluster)) as pooler:
        url, ran = pooler.in_front_of(cluster.new_database()), []

        def work(_):
            with Ledger(url) as ledger:
                send = ledger.effect(key="{number}")(lambda number: ran.append(number) or number)
                return [send(number) for number in range(30)]

        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(work, range(6))) == [list(range(30))] * 6
        assert sorted(ran) == list(range(30))
        assert run_sql(url, "SELECT current_setting('enable_seqscan'), current_setting('lock_timeout')") == [
            ("on", "0")
        ]
        with Ledger(url) as ledger:
            assert audit(ledger) == []


def test_search_path_never_splits_a_ledger(cluster):
    url = cluster.new_database()
    run_sql(url, "CREATE SCHEMA web; CREATE SCHEMA jobs")

    def send(query):
        with Ledger(f"{url}?{query}") as ledger:
            return ledger.effect(key="k")(lambda: query)()

    first = send("options=-csearch_path%3Dweb")
    with pytest.raises(StoreError, match=r"Add \?ledger_schema=web to the URL"):
        send("options=-csearch_path%3Djobs")
    assert send("options=-csearch_path%3Djobs&ledger_schema=web") == first
    assert send("ledger_schema=jobs") == "ledger_schema=jobs"
    assert send("options=-csearch_path%3Dweb") == first


def test_time_passes_while_the_machine_is_suspended(cluster, monkeypatch):
    """CLOCK_MONOTONIC stands still in a suspend. Here it is held back in the store alone."""
    ledger, sent = Ledger(cluster.new_database()), []
    pay = ledger.effect(key="k", replay_safe=True, key_lifetime=1, retries=0)(lambda: sent.append(1) or 1 / 0)
    with suppress(InDoubt):
        pay()
    grant = ledger.grant(subject="agent", job="other", actions=["*"], expires=1)
    time.sleep(1.5)
    suspended = types.SimpleNamespace(monotonic=lambda: time.monotonic() - 1.5)
    monkeypatch.setattr("indoubt.store.postgres.time", suspended)
    with pytest.raises(InDoubt):
        pay()
    with ledger.scope(grant=grant), pytest.raises(Denied, match="EXPIRED"):
        ledger.effect(key="k")(lambda: pytest.fail("it ran"))()
    assert sent == [1]


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
@pytest.mark.parametrize("timeout", [10, 1])
def test_a_success_outlasts_a_restart_of_the_server(timeout):
    with closing(Cluster()) as own:
        ledger, restart = Ledger(own.new_database(), timeout=timeout), threading.Timer(4, own.start)

        @ledger.effect(key="k")
        def refund():
            own.crash()
            restart.start()
            return "re_1"

        if timeout > 4:
            assert refund() == "re_1"
        else:
            with pytest.raises(InDoubt) as caught:
                refund()
            assert caught.value.result == "re_1"
        restart.join()
        wait_for(lambda: ledger.find("k").state == "committed")
        assert refund() == "re_1"


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pg_terminate_backend", "pg_cancel_backend"])
def test_no_effect_runs_on_an_intent_that_the_standby_lacks(ending):
    sent = []

    def refund(url):
        with Ledger(url, timeout=2) as ledger:
            ledger.effect(key="k")(lambda: sent.append(1))()

    with closing(Cluster()) as primary, ThreadPoolExecutor() as pool:
        Ledger(url := primary.url("postgres")).close()
        with closing(Cluster(standby_of=primary)) as standby:
            run_sql(url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
            run_sql(url, "SELECT pg_reload_conf()")
            wait_for(lambda: run_sql(url, "SELECT sync_state FROM pg_stat_replication") == [("sync",)])
            standby.crash()
            call = pool.submit(refund, url)
            wait_for(lambda: run_sql(url, f"SELECT {ending}(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
            assert isinstance(call.exception(60), StoreError)
            assert sent == []
            primary.crash()
            standby.start()
            standby.promote()
            refund(standby.url("postgres"))
    assert sent == [1]
