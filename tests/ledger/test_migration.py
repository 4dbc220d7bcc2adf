"""A database that the first release wrote opens whole. Its data is made by that release's own code, from git."""

import json
import multiprocessing
import os
import signal
import stat
import subprocess
import sys

import httpx
import pytest
from ledgers import AS_IN_OLDER_PYTHON, audit, check_out_release, run_sql
from support import indoubt

from indoubt import Conflict, Denied, HttpWriter, Ledger, ResultUnavailable
from indoubt.ledger import version1

# Both releases run this. `act` stands for the service.
PROGRAM = """
import dataclasses, datetime, decimal, httpx, pydantic
from indoubt import HttpWriter, current

class Order(pydantic.BaseModel):
    id: str
    tags: set[str]

@dataclasses.dataclass
class Receipt:
    id: str
    total: decimal.Decimal

def calls(ledger, act):
    @ledger.effect(key="refund:{order.id}")
    def refund(order: Order, lines: tuple) -> Receipt:
        return Receipt(act(current().key), decimal.Decimal("40.10"))

    @ledger.effect(key="pay:{amount}:{at}")
    def pay(amount: float, at: datetime.datetime) -> str:
        return act(current().key)

    @ledger.effect(key="long")
    def long(note: str) -> str:
        return act(current().key) + note

    class Mailer:
        sender = "shop"

        @ledger.effect(key="mail")
        def send(self) -> str:
            return act(current().key) + self.sender

    @ledger.effect(key="doubt", ignore=["why"], replay_safe=True, retries=0)
    def doubt(why: str) -> str:
        return act(current().key + why)

    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=act(request.headers["Key"])))
    writer = HttpWriter(ledger, httpx.Client(transport=transport), key_header="Key")
    url = "http://me:HUNTER2@shop.test/hook/HUNTER2"
    paris = datetime.timezone(datetime.timedelta(hours=1))
    return doubt, [
        lambda: refund(Order(id="A", tags=set("abcdefgh")), (1, b"x", {2: 2.0})),
        lambda: pay(40.0, datetime.datetime(2026, 1, 2, tzinfo=paris)),
        lambda: long("x" * 5000),
        lambda: Mailer().send(),
        lambda: writer.post(url, key="http", json={"a": 1}, params={"b": "HUNTER2"}),
    ]
"""
WRITE = """
import contextlib, sys, time
from indoubt import InDoubt, Ledger

ledger, seen = Ledger(sys.argv[1]), []
ledger.effect(key="pruned")(lambda number: number)(4.0)
time.sleep(0.05)
ledger.prune("1ms")
doubt, others = calls(ledger, lambda text: 1 / 0 if seen.append(text) or text.endswith("first") else text)
with contextlib.suppress(InDoubt):
    doubt("first")
print(seen[0])
results = [call() for call in others]
ledger.commit(ledger.begin("message", {"note": "y" * 5000}))
ledger.revoke(ledger.grant(subject="agent", job="revoked", actions=["*"], id="grant-1"))
print(repr(results), flush=True)
if input():
    ledger.effect(key="late")(lambda: print("it ran"))()
"""


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The variables under which Python imports the release."""
    return os.environ | {"PYTHONPATH": check_out_release(tmp_path_factory.mktemp("released"))}


@pytest.fixture
def old_worker(released, location):
    """It has written one of everything, and is still connected."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    source = AS_IN_OLDER_PYTHON + PROGRAM + WRITE
    with subprocess.Popen([sys.executable, "-c", source, location], env=released, text=True, **pipes) as worker:
        worker.doubtful, worker.results = (worker.stdout.readline().strip() for _ in range(2))
        assert worker.results, worker.stderr.read()
        assert run_sql(location, "SELECT version FROM indoubt_schema") == [(1,)]
        yield worker
        worker.kill()


def assert_whole(location, old_worker):
    program = {"__name__": "__main__"}
    exec(PROGRAM, program)
    with Ledger(location) as ledger:
        assert audit(ledger) == []
        _, others = program["calls"](ledger, lambda _: pytest.fail("it ran again"))
        assert repr([call() for call in others]) == old_worker.results
        doubt, _ = program["calls"](ledger, str)
        assert doubt("second") == old_worker.doubtful
        with pytest.raises(ResultUnavailable, match="pruned"):
            ledger.effect(key="pruned")(lambda number: pytest.fail("it ran again"))(4.0)
        with pytest.raises(Conflict):
            ledger.effect(key="long", action="long")(lambda note: pytest.fail("it ran again"))("other")
        with pytest.raises(Conflict):
            HttpWriter(ledger, httpx.Client()).post("http://shop.test/other", key="http", json={"a": 1})
        assert ledger.claim().payload == {"note": "y" * 5000}
        with ledger.scope("revoked", subject="agent", grant="grant-1"), pytest.raises(Denied, match="REVOKED"):
            ledger.effect(key="new")(lambda: pytest.fail("it ran"))()
        assert audit(ledger) == []


def test_every_key_replays_and_doubt_keeps_the_key_that_its_service_saw(location, old_worker):
    old_worker.communicate("\n")
    assert_whole(location, old_worker)


def test_a_worker_of_the_old_release_can_no_longer_act(location, old_worker):
    Ledger(location).close()
    output, errors = old_worker.communicate("go on\n")
    assert (output, "StoreError" in errors) == ("", True)
    assert_whole(location, old_worker)


def migrate_until(location, last_statement):
    upgrade = version1.upgrade

    def upgrade_and_die(query):
        statements = iter(range(last_statement))
        upgrade(lambda *words: os.kill(os.getpid(), 9) if next(statements, None) is None else query(*words))

    version1.upgrade = upgrade_and_die
    Ledger(location)


def test_a_kill_at_any_statement_of_the_migration_loses_nothing(location, old_worker):
    old_worker.kill()
    for last_statement in range(100):
        process = multiprocessing.get_context("fork").Process(target=migrate_until, args=(location, last_statement))
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        assert run_sql(location, "SELECT version FROM indoubt_schema") == [(1,)]
    assert (process.exitcode, last_statement > 10) == (0, True)
    assert_whole(location, old_worker)


def test_the_old_secrets_of_a_url_are_not_shown_and_do_not_outlive_pruning(location, old_worker):
    old_worker.communicate("\n")
    shown = indoubt("ledger", "show", "http", "--json", "--db", location).stdout
    assert json.loads(shown)["state"] == "committed"
    assert "HUNTER2" not in shown
    indoubt("ledger", "prune", "--older-than", "1ms", "--db", location)
    assert "HUNTER2" not in str(
        run_sql(location, "SELECT body FROM indoubt_documents UNION SELECT body FROM indoubt_log")
    )
    if "://" not in location:
        assert stat.S_IMODE(os.stat(location).st_mode) == 0o600
        assert subprocess.run(["grep", "-q", "HUNTER2", location], check=False).returncode == 1
