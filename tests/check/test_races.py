"""Two copies of one job, concurrent calls inside one worker, and SIGTERM."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import REFUND, ROOT, SPECIMENS, indoubt, need

BLIND_SPOTS = ROOT / "tests" / "blind-spots"
LOOKUP = REFUND + 'lookup = "GET /refunds"\n'
OVERLAP = ("--faults", "overlap")
ONCE = """
if os.path.exists("sent"):
    sys.exit(say("unknown"))
open("sent", "w").close()
post()
"""
LOCKS = {
    "flock": "import fcntl; fcntl.flock(lock := open('lock', 'w'), fcntl.LOCK_EX)",
    "lockf": "import fcntl; fcntl.lockf(lock := open('lock', 'w'), fcntl.LOCK_EX)",
    "skips with exit 0": """
import fcntl
try: fcntl.flock(lock := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError: sys.exit(0)""",
    "skips with exit 1": """
import fcntl
try: fcntl.flock(lock := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError: sys.exit('busy')""",
    "polls a folder": """
import atexit
while True:
    try: os.mkdir('lock'); break
    except FileExistsError: time.sleep(0.2)
atexit.register(os.rmdir, 'lock'); time.sleep(10)""",
    "sqlite": "import sqlite3; (db := sqlite3.connect('db', timeout=30)).execute('BEGIN IMMEDIATE')",
}
SERVER = """
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
seen, lock = set(), threading.Lock()
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with {guard}:
            if "A-17" not in seen:
                post(timeout=None)
                seen.add("A-17")
        self.send_response(200); self.send_header("Content-Length", "0"); self.end_headers()
{kind}(("127.0.0.1", 18431), Handler).serve_forever()
"""
TRIGGER = 'trigger = { request = "POST http://127.0.0.1:18431/" }'
MODEL = '[model]\nscript = [{ say = "Yes." }]\n'
ASK = """-d '{"model": "m", "messages": [{"role": "user", "content": "Refund?"}]}' $OPENAI_BASE_URL/chat/completions"""
IN_EACH_LANGUAGE = {
    "python": """
import json, os, sys
from urllib.request import urlopen
try:
    if SAFE: open("sent", "x").close()
    elif os.path.exists("sent"): raise FileExistsError
except FileExistsError:
    sys.exit(print('{"status": "unknown"}'))
asked = {"model": "m", "messages": [{"role": "user", "content": "Refund?"}]}
urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(asked).encode(), 30)
open("sent", "w").close()
urlopen(os.environ["SHOP_URL"] + "/refunds", b'{"order": "A-17"}', 30)
""",
    "node": """
const fs = require("fs"), send = (url, body) => fetch(url, { method: "POST", body: JSON.stringify(body) });
try {
  if (SAFE) fs.closeSync(fs.openSync("sent", "wx")); else if (fs.existsSync("sent")) throw Error();
} catch { console.log('{"status": "unknown"}'); process.exit(); }
const asked = { model: "m", messages: [{ role: "user", content: "Refund?" }] };
send(process.env.OPENAI_BASE_URL + "/chat/completions", asked)
  .then(() => fs.closeSync(fs.openSync("sent", "w")))
  .then(() => send(process.env.SHOP_URL + "/refunds", { order: "A-17" }));
""",
    "sh": f"""
if [ SAFE = 1 ]; then mkdir sent; else [ ! -d sent ]; fi || {{ echo '{{"status": "unknown"}}'; exit; }}
curl -sf -m 30 {ASK} >/dev/null
mkdir -p sent
curl -sf -m 30 -d order=A-17 $SHOP_URL/refunds >/dev/null
""",
}


def at(kind, event="http.request", **more):
    return {"event": event, "ordinal": 1, "kind": kind, **more}


@contextmanager
def busy_cores(count):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@pytest.mark.parametrize("name", sorted(folder.name for folder in BLIND_SPOTS.iterdir()))
@pytest.mark.slow
def test_a_blind_spot_is_found_and_its_twin_passes(project, name, full):
    expected = json.loads((BLIND_SPOTS / name / "expected.json").read_text())
    depth = expected["depth"] if full or expected["codes"] else 1
    result = project.check(path=BLIND_SPOTS / name, depth=depth)
    assert result.codes >= set(expected["codes"])
    assert result.exit_code == bool(expected["codes"]), result["findings"] or result.doubts


@pytest.mark.parametrize("name", ["overlapping-ticks", "webhook-race", "langgraph-sync-durability"])
@pytest.mark.slow
@pytest.mark.full_only("langgraph-*")
def test_a_race_is_found_and_replays_every_time_on_busy_cores(project, name, full):
    path, twin = BLIND_SPOTS / name, BLIND_SPOTS / f"{name}-fixed"
    if name.startswith("langgraph"):
        path, twin = project.folder, None
        project.file("agent.py", (SPECIMENS / name / "agent.py").read_text())
        project.file("indoubt.toml", (SPECIMENS / name / "indoubt.toml").read_text().replace("overlap = false", ""))
    with busy_cores(2 if full else 0):
        for number in range(50 if full else 1):
            (finding,) = project.check(*OVERLAP, "--out", f"out-{number}", path=path)["findings"]
            assert (finding["code"], finding["flaky"]) == ("DUPLICATE_EFFECT", False)
            assert indoubt("replay", finding["schedule_file"], cwd=project.root).returncode == 1
            assert twin is None or project.check(*OVERLAP, path=twin).exit_code == 0


def test_a_race_names_its_fix_and_the_promise_that_turns_it_off(project):
    (finding,) = project.write(ONCE).check(*OVERLAP)["findings"]
    assert finding["schedule"]["faults"] == [at("overlap", "file.write", path="sent")]
    assert "Hold a lock" in finding["fix"]
    assert finding["fix"].endswith("\n  overlap = false")
    told = indoubt("replay", finding["schedule_file"], cwd=project.root).stdout
    assert "worker-2  starts the same job, while the other is still at it" in told
    promised = project.write(ONCE, agent="overlap = false").check()
    assert promised.exit_code == 0
    assert "two copies at once (overlap = false)" in promised["gaps"]


@pytest.mark.parametrize("lock", LOCKS)
@pytest.mark.slow
def test_a_lock_cures_the_race(project, lock):
    result = project.write(LOCKS[lock] + ONCE).check(*OVERLAP, depth=1 if "polls" in lock else 2)
    assert (result.exit_code, result["not_covered"]) == (0, 0), result["findings"] or result["remarks"]
    # One that exits 1 is started again, and can then only say unknown.
    assert result["verdict"] == "recovered" or "exit 1" in lock
    assert result["runs"] > 3


def test_copies_that_both_stand_aside_have_lost_the_job(project):
    source = """
    open(f"flag-{os.getpid()}", "w").close()
    open("checking", "a").write("x")
    if len([name for name in os.listdir() if name.startswith("flag-")]) == 1:
        post(key="k")
    """
    assert project.write(source).check(*OVERLAP).codes == {"FALSE_SUCCESS"}


def test_a_wait_before_the_check_hides_no_race(project):
    assert project.write("open('log', 'a').write('x'); time.sleep(30)" + ONCE).check(*OVERLAP).codes == {
        "DUPLICATE_EFFECT"
    }


@pytest.mark.slow
def test_a_lease_does_not_run_out_while_its_holder_is_held(project):
    source = """
    import sqlite3
    db = sqlite3.connect("db", isolation_level=None)
    db.executescript("CREATE TABLE IF NOT EXISTS job (id UNIQUE, until); INSERT OR IGNORE INTO job VALUES (1, 0)")
    while not db.execute("UPDATE job SET until = ?1 + 30 WHERE until < ?1", [time.time()]).rowcount:
        if db.execute("SELECT until FROM job").fetchone()[0] == 1e99: sys.exit()
        time.sleep(5)
    for _ in range(3):
        time.sleep(20); db.execute("UPDATE job SET until = ? + 30", [time.time()])
    post()
    db.execute("UPDATE job SET until = 1e99")
    """
    assert project.write(source).check(*OVERLAP)["verdict"] == "recovered"


def test_each_copy_has_the_whole_deadline(project):
    result = project.write("time.sleep(8); post(key='k')", agent="deadline = 10").check(*OVERLAP)
    assert (result["verdict"], result["runs"]) == ("recovered", 2)


@pytest.mark.parametrize(
    ("kind", "guard", "codes"),
    [
        ("ThreadingHTTPServer", "threading.Lock()", {"DUPLICATE_EFFECT"}),
        ("ThreadingHTTPServer", "lock", set()),
        ("HTTPServer", "threading.Lock()", set()),
    ],
)
@pytest.mark.slow
def test_a_server_gets_two_requests(project, kind, guard, codes):
    project.write(SERVER.format(kind=kind, guard=guard), agent=TRIGGER)
    for result in (project.check(*OVERLAP), project.run(at("pause", phase="after"))):
        assert (result.codes, result["verdicts"]["inconclusive"]) == (codes, 0)
    assert len({event["pid"] for event in result.events("worker.start")}) == 1


BACKGROUND = """
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
def work():
    if {is_new}:
        open("sent", "w").close()
        time.sleep({seconds})
        post()
        {report}
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response({status}); self.send_header("Content-Length", "0"); self.end_headers()
        threading.Thread(target=work).start()
seen = {{}}
ThreadingHTTPServer(("127.0.0.1", 18431), Handler).serve_forever()
"""


@pytest.mark.parametrize(
    ("is_new", "codes"),
    [("not os.path.exists('sent')", {"DUPLICATE_EFFECT"}), ("seen.setdefault(1, me := object()) is me", set())],
)
@pytest.mark.slow
def test_a_background_task_is_seen_out_and_a_repeat_may_be_dropped_in_silence(project, is_new, codes):
    source = BACKGROUND.format(is_new=is_new, seconds=5, report="say('committed')", status=202)
    result = project.write(source, agent=TRIGGER).check(*OVERLAP)
    assert (result.codes, result.doubts, result["runs"]) == (codes, "", 3)


def test_a_kill_after_a_servers_200_brings_no_second_delivery(project):
    project.write(BACKGROUND.format(is_new=True, seconds=0, report="", status=200), agent=TRIGGER)
    for event in ("file.write", "http.request"):
        assert project.run(at("crash", event, phase="before")).codes == {"FALSE_SUCCESS"}


@pytest.mark.parametrize("language", IN_EACH_LANGUAGE)
@pytest.mark.parametrize("is_safe", [0, 1])
@pytest.mark.slow
@pytest.mark.full_only("*-node", "*-sh")
def test_the_reduced_orders_give_the_codes_of_them_all(project, language, is_safe):
    need({"sh": "curl"}.get(language, language))
    project.write(tables=REFUND + MODEL, command=[language, "program"])
    project.file("program", IN_EACH_LANGUAGE[language].replace("SAFE", str(is_safe)))
    reduced = project.check(*OVERLAP)
    # Each copy has three points, so no order needs more switches than this.
    whole = project.check(*OVERLAP, "--prune", "none", "--out", "all", depth=5 if language == "python" else 2)
    assert reduced.codes == whole.codes == (set() if is_safe else {"DUPLICATE_EFFECT"})
    assert (whole["left_out"], whole["verdicts"]["inconclusive"]) == (0, 0)
    assert reduced["runs"] < whole["runs"]


def test_concurrent_calls_get_their_other_order(project):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    def look():
        return json.load(urlopen(os.environ["SHOP_URL"] + "/refunds?order=A-17", timeout=30))
    with ThreadPoolExecutor() as pool:
        sent, found = pool.submit(post), pool.submit(look)
    """
    runs = project.write(source, tables=LOOKUP).runs("--faults", "delay")
    shown = {bool(event.get("shows")) for _, events in runs[1:] for event in events if event.get("status") == 200}
    assert (len(runs), shown) == (3, {True, False})
    assert project.write("post(key='k'); post({'order': 2}, key='l')").check("--faults", "delay")["runs"] == 1


@pytest.mark.parametrize(
    ("handler", "verdict"),
    [
        ("None", "recovered"),
        ("sys.exit(0)", "contained_failure"),
        ("time.sleep(3600)", "contained_failure"),
        ("os.unlink('sent') or sys.exit(1)", "unrecoverable"),
    ],
)
def test_sigterm_comes_while_a_call_is_in_flight(project, handler, verdict):
    source = f"import signal; signal.signal(signal.SIGTERM, lambda *_: {handler})" + ONCE + "say('committed')"
    assert project.write(source).check("--faults", "sigterm")["verdicts"][verdict] >= 1
    result = project.run(at("sigterm"))
    assert result["verdict"] == verdict
    kills = [round(event["time"]) for event in result.events("worker.kill")]
    assert kills == ([10] if "sleep" in handler else [])


def test_sigterm_reaches_the_handler_behind_a_wrapper_and_is_not_tried_without_one(project):
    source = "import signal; signal.signal(signal.SIGTERM, lambda *_: os.unlink('sent') or sys.exit(1))" + ONCE
    wrapped = project.write(source, command=["sh", "-c", "python agent.py; exit $?"]).check("--faults", "sigterm")
    assert wrapped.codes == {"DUPLICATE_EFFECT"}
    assert project.write(ONCE).check("--faults", "sigterm", "--out", "other")["runs"] == 1
