"""Programs in other languages: their waits are skipped, and their lines are found."""

import ctypes
import os
from types import SimpleNamespace

import pytest
from support import CRASH_AFTER, TIMEOUT_BEFORE, need

from indoubt.tester.runner.native_clock import NativeClock
from indoubt.tester.sandbox.timed_waits import TimedWait

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86-64 has this clock")

NANOSLEEP = 35
POST = 'curl -sf -d order=A-17 -H "Idempotency-Key: k" "$SHOP_URL/refunds"'
# Each takes an hour, so the test ends only if the clock jumps.
WAITS = {
    "sleep": "sleep 3600",
    "select": "perl -e 'select(undef, undef, undef, 3600)'",
    "event loop": "node -e 'setTimeout(() => process.exit(+(performance.now() < 3599e3)), 3600e3)'",
    "deadline": "node -e 'Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3600e3)'",
}


def shell(project, script):
    need("curl")
    project.write(command=["bash", "run.sh"]).file("run.sh", f"set -e\n{script}\n")
    return project


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_costs_nothing_and_old_and_new_processes_see_it(project, wait):
    need(WAITS[wait].split()[0])
    script = f"""
        began=$(date +%s)
        {WAITS[wait]}
        for now in $(date +%s) $((began + SECONDS)) $(perl -e 'print time'); do
            test $((now - began)) -ge 3599 -a $((now - began)) -lt 3660
        done
        {POST}
    """
    result = shell(project, script).check(depth=0)
    assert result["verdict"] == "recovered", result.stderr
    assert result.events("http.request")[0]["time"] >= 3600


def test_it_works_without_namespaces_and_without_root(system):
    assert shell(system, f"sleep 3600; {POST}").check(depth=0)["verdict"] == "recovered"


@pytest.mark.parametrize(("option", "by", "seconds"), [("--max-time 7", "client", 7), ("", "time_limit", 10)])
def test_a_client_gives_up_or_is_cut_off_when_it_really_would(project, option, by, seconds):
    result = shell(project, f"{POST} {option}").run(TIMEOUT_BEFORE)
    (hangup,) = result.events("connection.end")
    assert (hangup["by"], round(hangup["time"] - result.events("http.request")[0]["time"])) == (by, seconds)


@pytest.mark.parametrize(("seconds", "waking"), [(3600, 3600), (10**11, None)])
def test_a_wait_of_centuries_is_never_skipped(seconds, waking):
    native = NativeClock(None, SimpleNamespace(now=lambda: 0), lambda: True)
    timeout = (ctypes.c_long * 2)(seconds, 0)
    native.note_waits([TimedWait(os.getpid(), b"", NANOSLEEP, (ctypes.addressof(timeout),))])
    assert native.first_waking() == waking


def test_a_timer_that_no_wait_shows_is_never_overtaken(project):
    result = shell(project, f"if timeout 0.2 sleep 3600; then exit 1; fi; {POST}").check(depth=0)
    assert result["verdict"] == "recovered"
    assert result.events()[-1]["time"] < 60


def test_a_file_is_as_old_as_the_clock_says(project):
    script = f"""
        if [ -e new ]; then
            test $(($(date +%s) - $(stat -c %Y new))) -lt 60 -a $(($(date +%s) - $(stat -c %Y old))) -ge 3599
        else
            touch old; sleep 3600; touch new
        fi
        {POST}
    """
    assert shell(project, script).run(CRASH_AFTER)["verdict"] == "recovered"


@pytest.mark.parametrize(
    "call",
    [
        "await fetch(`${process.env.SHOP_URL}/refunds`, { method: 'POST', body });",
        "await post(body);",
    ],
)
def test_a_finding_in_node_names_the_users_line(project, call):
    need("node")
    library = """
        const http = require("node:http");
        exports.post = (body) => new Promise((done, fail) => setTimeout(() => {
          const request = http.request(`${process.env.SHOP_URL}/refunds`, { method: "POST" });
          request.on("response", (reply) => done(reply.resume())).on("error", fail).end(body);
        }, 1));
    """
    project.file("node_modules/vendor/index.js", library)
    project.file(
        "agent.mjs", f"import {{ post }} from 'vendor';\nconst body = '{{\"order\": \"A-17\"}}';\nawait null;\n{call}\n"
    )
    (finding,) = project.write(command=["node", "agent.mjs"]).run(CRASH_AFTER)["findings"]
    assert (finding["code"], finding["site"]) == ("DUPLICATE_EFFECT", "agent.mjs:4")
