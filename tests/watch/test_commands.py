import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from ledgers import run_sql
from support import BIN, ENVIRONMENT, indoubt, wait_for
from watching import T0

from indoubt import Watch

SWEEPER = {"job": "sweeper", "at": T0, "period": 60, "next_due": T0 + 60, "verdict": "NO_WORK", "generation": "g7"}


@pytest.fixture
def watch(tmp_path):
    return lambda *words, **options: indoubt("watch", *words, cwd=tmp_path, **options)


@pytest.fixture
def host():
    """Its clock is an hour ahead, and it serves the generation g7."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response_only(404 if "gone" in self.path else 200)
            self.send_header("Date", formatdate(time.time() + 3600, usegmt=True))
            self.end_headers()
            self.wfile.write(b"g7\n")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def job_of(ran):
    return json.loads(ran.stdout)["jobs"][0]


def test_an_empty_file_is_never_silence(watch, tmp_path):
    (tmp_path / "r.jsonl").touch()
    ran = watch("audit", "r.jsonl", "--expect", "a,b, c,d")
    lines = ran.stdout.splitlines()
    assert [line.split()[:2] for line in lines[:4]] == [["NO_RECEIPT", job] for job in "abcd"]
    assert (ran.returncode, lines[-1]) == (1, "checked 0 of 4 expected")
    assert (watch("audit", "r.jsonl").returncode, watch("audit", "typo.jsonl").returncode) == (1, 2)
    assert (watch("audit").returncode, watch("audit", "r.jsonl", "--now", "noon").returncode) == (2, 2)


def test_json_exit_codes_and_a_torn_line(watch, tmp_path):
    receipts = tmp_path / "r.jsonl"
    receipts.write_text(json.dumps(SWEEPER) + "\n")
    assert watch("audit", receipts, "--now", "2026-09-06T13:07:00Z").returncode == 0
    ran = watch("audit", receipts, "--expect", "sweeper,other", "--now", T0 + 1318, "--json")
    assert (ran.returncode, json.loads(ran.stdout)["checked"], json.loads(ran.stdout)["expected"]) == (1, 1, 2)
    assert job_of(ran).items() >= {"state": "STALE", "next_due": T0 + 60, "late": 1258, "missed_dues": 21}.items()
    assert receipts.read_text() == json.dumps(SWEEPER) + "\n"
    receipts.write_text('{"job": "swee\n' + json.dumps(SWEEPER | {"job": "\x1b[2Jx"}))
    ran = watch("audit", "r.jsonl", "--now", T0)
    assert (ran.returncode, ran.stdout.split()[:2]) == (1, ["OK", r"\x1b[2Jx"])
    assert "r.jsonl, line 1: torn" in ran.stdout
    assert r"caf\xe9" in watch("audit", "r.jsonl", "--expect", "café", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_an_edited_config_does_not_erase_a_miss(watch, tmp_path):
    (tmp_path / "r.jsonl").write_text(json.dumps({"job": "sweeper", "at": time.time() - 100_000, "verdict": "OK"}))
    for every in ("1d", "1w"):
        (tmp_path / "watch.toml").write_text(f'receipts = "r.jsonl"\n[jobs.sweeper]\nevery = "{every}"')
        assert job_of(watch("audit", "--json"))["state"] == "STALE"
    assert "every 1d, grace 5m" in watch("history", "sweeper").stdout


def test_a_schedule_counts_from_its_edit_and_expect_still_reads_the_config(watch, tmp_path):
    config = 'receipts = "r.jsonl"\n[jobs.other]\ncron = "%s"\n[jobs.job]\ngrace = 0\nevery = "%s"'
    (tmp_path / "watch.toml").write_text(config % ("@daily", "1h"))
    watch("audit")
    (tmp_path / "watch.toml").write_text(config % ("a slip", "1h"))
    assert watch("run", "job", "--", "true").stderr == ""
    (tmp_path / "watch.toml").write_text(config % ("@daily", "2h"))
    edited = (tmp_path / "watch.toml").stat().st_ctime
    assert watch("audit", "--expect", "job").stdout.endswith("checked 1 of 1 expected\n")
    assert json.loads(watch("history", "job", "--json").stdout)["plan"]["versions"][1]["start"] == edited


@pytest.mark.parametrize("place", ["r.jsonl", "effects.db"])
def test_a_what_if_stores_nothing(watch, tmp_path, host, place):
    config = f'receipts = "{place}"\nmarkers = "state"\nping = "{host.url}"\nkeep = "1h"\n[jobs.job]\nevery = "%s"'
    (tmp_path / "watch.toml").write_text(config % "1h")
    watch("schedule")
    for command in ("false", "true"):
        watch("run", "job", "--", command)
    (tmp_path / "watch.toml").write_text(config % "1w")
    database = str(tmp_path / (place if place.endswith(".db") else f"{place}.watch/state.db"))
    stored = run_sql(database, "SELECT * FROM indoubt_documents")
    later = time.time() + 86400
    assert job_of(watch("audit", "--now", later, "--json"))["next_due"] > later
    for words in (["schedule"], ["ack", "job"]):
        assert "a date in the future" in watch(*words, "--now", later).stderr
    assert run_sql(database, "SELECT * FROM indoubt_documents") == stored
    assert (host.paths, (tmp_path / "state").exists()) == ([], False)
    assert [job_of(watch("audit", "--json"))["state"] for _ in "12"] == ["FAILED", "OK"]


def test_every_command_takes_a_name_however_it_is_spelt(watch):
    composed, apart = "caf\u00e9", " cafe\u0301"
    watch("run", apart, "--", "true")
    assert watch("history", apart).stdout.startswith(f"{composed} is OK")
    assert (watch("ack", apart).returncode, watch("audit", "--expect", apart).returncode) == (0, 0)


def test_a_file_with_nowhere_to_keep_state_is_still_audited(watch, tmp_path):
    (tmp_path / "r.jsonl").write_text(json.dumps({"job": "sweeper", "at": time.time(), "verdict": "OK"}))
    (tmp_path / "r.jsonl.watch").touch()
    (tmp_path / "watch.toml").write_text('[jobs.sweeper]\nevery = "1h"')
    ran = watch("audit", "r.jsonl")
    assert (ran.returncode, "no history of the schedules is kept" in ran.stderr) == (0, True)


def test_run_passes_everything_through(watch, location):
    ran = watch("run", "job", "--db", location, "--", "sh", "-c", "echo out; echo err >&2; exit 7")
    assert (ran.returncode, ran.stdout, ran.stderr) == (7, "out\n", "err\n")
    assert job_of(watch("audit", "--db", location, "--json"))["detail"].endswith("exit code 7: err")
    assert watch("run", "job", "--db", location, "--every", "1h", "--no-work-exit", 1, "--", "false").returncode == 1
    ran = watch("audit", "--db", location, "--json")
    assert (ran.returncode, job_of(ran)["verdict"]) == (0, "NO_WORK")
    assert json.loads(ran.stdout)["previous_audit"] > time.time() - 600
    assert json.loads(ran.stdout)["clock"]["name"].startswith("PostgreSQL" if "://" in location else "this machine")


@pytest.mark.parametrize(
    "words",
    [
        ["--receipts", "no/r.jsonl"],
        ["--receipts", "/dev/full"],
        ["--db", "junk"],
        ["--config", "junk"],
        ["--every", "x"],
    ],
)
def test_a_receipt_that_cannot_be_written_never_stops_the_job(watch, tmp_path, words):
    (tmp_path / "junk").write_text("junk " * 100)
    ran = watch("run", "job", *words, "--", "sh", "-c", "echo ran; exit 4")
    assert (ran.returncode, ran.stdout, ran.stderr[:9]) == (4, "ran\n", "indoubt: ")


def test_a_command_can_say_more_in_its_receipt(watch):
    def run(text):
        watch("run", "job", "--", "sh", "-c", 'echo "$0" > "$INDOUBT_RECEIPT"', text)
        return job_of(watch("audit", "--json"))

    assert run('{"verdict": "no_work", "next_expects": "rows", "safe_since": 5}')["safe_since"] == 5
    assert run("{}")["state"] == "UNMET_PROMISE"
    assert [run(text)["state"] for text in ('{"period": 9999}', '{"verdict": "bad"}')] == ["FAILED", "FAILED"]
    assert watch("run", "job", "--", "no-such-program").returncode == 127


@pytest.mark.parametrize(("number", "detail"), [(signal.SIGTERM, "exit code 143"), (signal.SIGKILL, "has not ended")])
def test_a_run_that_is_stopped_or_killed(watch, tmp_path, number, detail):
    command = [BIN / "indoubt", "watch", "run", "job", "--receipts", "r.jsonl", "--", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        wait_for(lambda: (tmp_path / "r.jsonl").exists() and (tmp_path / "r.jsonl").read_text())
        running.send_signal(number)
        running.wait()
    assert detail in job_of(watch("audit", "r.jsonl", "--now", time.time() + 4000, "--json"))["detail"]
    if number == signal.SIGKILL:
        assert watch("ack", "job", "--receipts", "r.jsonl").returncode == 0
        assert job_of(watch("audit", "r.jsonl", "--now", time.time() + 4000, "--json"))["state"] == "FAILED"


def test_a_python_worker_keeps_the_generation_that_it_started_with(watch, tmp_path):
    (tmp_path / "watch.toml").write_text('receipts = "r.jsonl"\n[jobs.job]\ngeneration = { file = "generation" }')
    (tmp_path / "generation").write_text("g7")
    worker = Watch(config=tmp_path / "watch.toml")
    with pytest.raises(KeyError), worker.run("job"):
        raise KeyError("a secret")
    assert job_of(watch("audit", "--json"))["state"] == "FAILED"
    assert "secret" not in (tmp_path / "r.jsonl").read_text()

    async def work():
        async with worker.run("job", every=60) as run:
            run.verdict = "NO_WORK"

    (tmp_path / "generation").write_text("g8")
    asyncio.run(work())
    job = job_of(watch("audit", "--json"))
    assert (job["state"], job["verdict"], job["generation"]) == ("UNKNOWN_GENERATION", "NO_WORK", "g7")


def test_another_hosts_clock_generation_and_attention(watch, tmp_path, host):
    (tmp_path / "watch.toml").write_text(f'[jobs.job]\nevery = "10m"\ngeneration = "{host.url}/generation"')
    watch("run", "job", "--", "true")
    assert (watch("audit", "--ping", f"{host.url}/alive").returncode, host.paths[-1]) == (0, "/alive")
    report = json.loads(watch("audit", "--clock", f"{host.url}/gone", "--json").stdout)
    assert (report["jobs"][0]["state"], round(report["clock"]["offset"], -2)) == ("STALE", 3600)
    ran = watch("audit", "--ping", f"{host.url}/gone/secret")
    assert (ran.returncode, "could not be pinged" in ran.stdout, "secret" in ran.stdout) == (1, True, False)


def test_the_watcher_can_be_watched(watch, tmp_path):
    (tmp_path / "watch.toml").write_text('receipts = "r.jsonl"\n[jobs.indoubt-audit]\nevery = "10m"')
    later = ["--now", time.time() + 2000]
    states = [job_of(watch("audit", "--json", *words))["state"] for words in ([], [], later)]
    assert states == ["NO_RECEIPT", "OK", "STALE"]


def test_markers_hold_the_state_in_their_names(watch, tmp_path):
    (tmp_path / "r.jsonl").write_text(json.dumps(SWEEPER))
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "sweeper.txt").touch()
    for now in (T0, T0 + 100):
        watch("audit", "r.jsonl", "--expect", "sweeper,../x", "--now", now, "--markers", "state")
    names = ["%2E%2E%2Fx.NO_RECEIPT.no-due", "sweeper.STALE.due-20260906T130740Z", "sweeper.txt"]
    assert sorted(os.listdir(tmp_path / "state")) == names


def test_an_imported_crontab_runs_as_it_did(watch, tmp_path):
    (tmp_path / "crontab").write_text(
        "\ufeffMAILTO=ops\r\n# nightly\n30 2 * * * cd . && /usr/bin/env echo 'it''s' \"$HOME\" 100\\%\n\n"
        "CRON_TZ=Asia/Tokyo\n@reboot start\n@hourly\tcat%fed\n0 0 * * sat-sun cat\n0 0 31 2 * off\n"
    )
    ran = watch("import", "crontab", "--timezone", "Europe/Berlin")
    printed = ran.stdout.splitlines()
    assert printed[:2] + printed[3:6] == ["MAILTO=ops", "# nightly", "", "CRON_TZ=Asia/Tokyo", "@reboot start"]
    assert printed[6].endswith(" -c cat%fed")
    command, variables = printed[2].split(None, 5)[5].replace("\\%", "%"), {"SHELL": "/bin/sh", "HOME": "/a b"}
    assert subprocess.check_output(command, shell=True, cwd="/", env=variables, text=True) == "its /a b 100%\n"
    jobs = json.loads(watch("audit", "--json").stdout)["jobs"]
    assert [(job["job"], job["state"]) for job in jobs] == [("echo", "OK"), ("cat", "NOT_DUE"), ("cat-2", "NOT_DUE")]
    assert "0 * * * * in Asia/Tokyo" in watch("history", "cat").stdout
    assert watch("import", "crontab", "--timezone", "Europe/Berlin").stdout == ran.stdout
    (tmp_path / "crontab").write_text(ran.stdout)
    assert watch("import", "crontab", "--output", "again.toml").stdout == ran.stdout
    (tmp_path / "crontab").write_text("\n0 30 2 * * * job")
    assert "line 2: '0 30 2 * * *' has six fields" in watch("import", "crontab", "--output", "new.toml").stderr


def test_nothing_that_only_unix_has_is_used(tmp_path):
    program = """
import os, signal, sys
sys.modules.update(dict.fromkeys(["fcntl", "pwd", "grp", "resource", "termios"]))
import subprocess, tempfile
for name in "fork register_at_fork getuid geteuid killpg setsid lockf fdatasync uname".split():
    delattr(os, name)
for name in "SIGHUP SIGQUIT SIGKILL SIGALRM".split():
    delattr(signal, name)
from indoubt import Ledger
from indoubt.cli import main
assert Ledger("effects.db").effect(key="k")(lambda: 5)() == 5
for place in (["--db", "effects.db"], ["--receipts", "r.jsonl"]):
    assert main(["watch", "run", "job", *place, "--every", "1h", "--", sys.executable, "-V"]) == 0
    assert main(["watch", "ack", "job", *place]) == 0
    assert main(["watch", "audit", place[1], "--markers", "state"]) == 0
"""
    variables = ENVIRONMENT | {"USERNAME": "tester"}
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, capture_output=True, check=False)
    assert (ran.returncode, ran.stderr.decode()) == (0, f"indoubt: made a new, empty ledger: {tmp_path}/effects.db\n")
