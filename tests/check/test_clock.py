"""The virtual clock: every kind of wait is skipped, and none is skipped while something could still happen."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace

import msgspec
import pytest
from support import REFUND, SPECIMENS, TIMEOUT_BEFORE, WAITS

from indoubt.history.record import History
from indoubt.history.schedule import Fault, Schedule
from indoubt.history.timeline import by_strand, normalise
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.baseline import learn_baseline
from indoubt.tester.inputs.contract_file import load_contract
from indoubt.tester.options import Options
from indoubt.tester.runner.setup import Setup


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_costs_nothing_and_every_clock_shows_it(project, wait):
    result = project.write(
        "from datetime import datetime\n"
        "read = lambda: (time.time(), time.monotonic(), time.time_ns() / 1e9, datetime.now().timestamp())\n"
        f"before = read()\n{WAITS[wait]}\n"
        "assert all(3599.9 < now - then < 3660 for now, then in zip(read(), before))\n"
        "post(key='k')"
    ).check(depth=0)
    assert result["verdict"] == "recovered", result.stderr
    assert result.events("http.request")[0]["time"] >= 3600


def test_the_clock_never_jumps_while_a_thread_works_or_waits_in_a_way_it_cannot_see(project):
    source = """
        import hashlib, subprocess, threading
        from concurrent.futures import ThreadPoolExecutor
        lock = threading.Lock(); lock.acquire()
        jobs = [
            lambda: sum(range(3_000_000)),
            lambda: hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000),
            lambda: lock.acquire(timeout=0.2),
            lambda: subprocess.run(["sleep", "0.2"]),
        ]
        with ThreadPoolExecutor() as pool:
            for job in jobs:
                pool.submit(job).result(timeout=1000)
        post(key="k")
    """
    result = project.write(source).check(depth=0)
    assert result["verdict"] == "recovered"
    assert result.events()[-1]["time"] < 1000


def test_time_runs_on_across_a_restart(project):
    source = """
        if not os.path.exists("first"):
            time.sleep(500)
            open("first", "w").write(str(time.time()))
        assert 0 <= time.time() - float(open("first").read()) < 100
        post(key="k")
    """
    assert project.write(source).check("--faults", "reset,timeout", depth=2)["verdict"] == "recovered"


@pytest.mark.parametrize(
    ("source", "codes"),
    [
        ("post(key='k', timeout=None)", {"DEADLINE_EXCEEDED"}),
        (
            "import threading\n"
            "def beat():\n    while True: time.sleep(20)\n"
            "threading.Thread(target=beat, daemon=True).start(); post(key='k', timeout=None)",
            {"DEADLINE_EXCEEDED"},
        ),
        ("post(key='k', timeout=7200)", set()),
        ("import signal; signal.alarm(60); post(key='k', timeout=None)", set()),
        ("import socket; socket.setdefaulttimeout(60); post(key='k', timeout=60)", set()),
    ],
)
def test_only_a_wait_that_nothing_will_end_is_endless(project, source, codes):
    assert project.write(source).run(TIMEOUT_BEFORE).codes == codes


def test_a_deadline_is_judged_on_the_virtual_clock(project):
    project.write("post(key='k', timeout=90)", agent='deadline = "1m"')
    assert project.run(TIMEOUT_BEFORE).codes == {"DEADLINE_EXCEEDED"}
    project.write("post(key='k', timeout=40)", agent='deadline = "1m"')
    assert project.run(TIMEOUT_BEFORE)["verdict"] == "recovered"


def test_an_agent_that_reads_file_times_gets_real_time(project):
    source = """
        time.sleep(0.3)
        open("lock", "w").close()
        assert time.time() - os.path.getmtime("lock") < 0.25
        post(key="k")
    """
    result = project.write(source).check(depth=0)
    assert result["verdict"] == "recovered"
    assert "real time" in result["notes"][0]


@pytest.mark.parametrize(("pause", "codes"), [(31, set()), (10, {"DUPLICATE_EFFECT"})])
def test_a_late_write_lands_when_settle_runs_out(project, pause, codes):
    source = f"""
        try:
            post(timeout=2)
        except OSError:
            time.sleep({pause})
            json.load(urlopen(os.environ["SHOP_URL"] + "/refunds?order=A-17")) or post()
    """
    project.write(source, tables=REFUND + 'lookup = "GET /refunds"\nsettle = "30s"')
    assert project.run({"event": "http.request", "ordinal": 1, "kind": "late_commit"}).codes == codes


@pytest.mark.parametrize("name", ["http-patient-backoff", "langgraph-react-resume"])
@pytest.mark.slow
def test_a_schedule_gives_the_same_history_50_times_with_all_cores_busy(name):
    faults = [
        Fault(event="http.request", ordinal=1, kind="timeout", phase="after", effect="refund"),
        Fault(event="http.request", ordinal=2, kind="crash", phase="after", effect="refund"),
    ]
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        with closing(Pool(Setup(load_contract(SPECIMENS / name), Options(program=sys.executable)))) as pool:
            baseline = learn_baseline(pool)
            plan = replace(baseline.plan, schedule=Schedule("same", faults))
            histories = [
                History(contract=baseline.history.contract, schedule=plan.schedule, events=outcome.events)
                for _, outcome in pool.map([plan] * 50)
            ]
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    timelines = (normalise(by_strand(msgspec.to_builtins(history.events))) for history in histories)
    assert list(Counter(map(repr, timelines)).values()) == [50]
    assert sum(event.name == "fault" for event in histories[0].events) == 2
