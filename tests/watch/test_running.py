"""`watch run` is transparent to its job, and `watch import` to its crontab."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time

import pytest
from support import BIN, ENVIRONMENT, indoubt

from indoubt import Watch
from indoubt.watch.crontab import read_crontab, watched

RUN = [BIN / "indoubt", "watch", "run", "job", "--receipts", "r.jsonl"]
COUNTS_SIGNALS = """
import os, signal, sys
reader, writer = os.pipe(); os.set_blocking(writer, False); signal.set_wakeup_fd(writer)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1): signal.signal(number, lambda *_: None)
print(flush=True)
while (number := os.read(reader, 1)[0]) != signal.SIGUSR1: print(number, flush=True)
"""


def last_receipt(folder):
    return json.loads((folder / "r.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_arrives_once_whether_it_is_sent_to_us_or_to_the_group(tmp_path, number):
    command = [*RUN, "--", sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as running:
        running.stdout.readline()
        for send in (os.killpg, os.kill, os.killpg):
            send(running.pid, number)
            assert int(running.stdout.readline()) == number
            time.sleep(0.5)
        running.send_signal(signal.SIGUSR1)
        assert (running.stdout.read(), running.wait()) == (b"", 0)


def test_the_job_has_our_variables_and_we_end_as_it_does(tmp_path):
    (tmp_path / "script").write_text("env; kill -TERM $$")
    (tmp_path / "script").chmod(0o755)
    ran = subprocess.run([*RUN, "--", "./script"], cwd=tmp_path, env={"A": "b"}, capture_output=True, check=False)
    assert {line.split(b"=")[0] for line in ran.stdout.split()} - {b"PWD", b"SHLVL", b"_"} == {b"A", b"INDOUBT_RECEIPT"}
    assert (ran.returncode, last_receipt(tmp_path)["exit_code"]) == (-signal.SIGTERM, 143)


@pytest.mark.parametrize("target", ["pipe", "file", "nowhere"])
def test_a_failed_jobs_last_output_is_in_its_receipt_and_all_of_it_where_it_belongs(tmp_path, target):
    script = "seq 100000; echo disk full >&2; echo bye; exit $0"
    with open(tmp_path / "log", "wb") as log:
        stdout = {"pipe": subprocess.PIPE, "file": log, "nowhere": subprocess.DEVNULL}[target]
        options = {"cwd": tmp_path, "stdout": stdout, "stderr": subprocess.STDOUT}
        ran = subprocess.run([*RUN, "--", "sh", "-c", script, "3"], check=False, **options)
    expected = b"".join(b"%d\n" % number for number in range(1, 100_001)) + b"disk full\nbye\n"
    assert (ran.stdout or (tmp_path / "log").read_bytes()) == (b"" if target == "nowhere" else expected)
    assert last_receipt(tmp_path)["note"] == expected[-1000:].decode().strip()
    for words, code in (([], "0"), (["--no-output"], "3")):
        subprocess.run([*RUN, *words, "--", "sh", "-c", script, code], cwd=tmp_path, capture_output=True, check=False)
        assert "note" not in last_receipt(tmp_path)


def test_a_process_that_the_job_leaves_behind_neither_holds_us_nor_loses_its_output(tmp_path):
    command = [*RUN, "--", "sh", "-c", "exec 3<&0; (read line <&3; echo $line) &"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        assert running.wait(60) == 0
        assert running.communicate(b"later\n")[0] == b"later\n"


def test_a_receipt_past_its_limit_names_the_limit(tmp_path):
    script = 'head -c 100000 /dev/zero > "$INDOUBT_RECEIPT"'
    assert "limit of 64 KiB" in indoubt(*RUN[1:], "--", "sh", "-c", script, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("script", "note"),
    [
        ("echo x > out/new.tar", None),
        ("echo y > out/old.tar", None),
        (": > out/new.tar", "new.tar is empty"),
        ("true", "was not written by this run"),
        ("rm out/old.tar", "does not exist"),
    ],
)
def test_what_a_job_produces_must_exist_and_be_fresh_and_not_empty(tmp_path, script, note):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old.tar").write_text("old")
    (tmp_path / "watch.toml").write_text('receipts = "r.jsonl"\n[jobs.job]\nproduces = "out/*.tar"')
    with Watch(config=tmp_path / "watch.toml").run("job"):
        subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    receipt = last_receipt(tmp_path)
    assert (receipt["verdict"], receipt.get("note", "").endswith(note or "")) == ("FAIL" if note else "OK", True)


def test_an_empty_backup_with_exit_0_has_failed(tmp_path):
    assert indoubt(*RUN[1:], "--produces", "backup", "--", "touch", "backup", cwd=tmp_path).returncode == 0
    assert re.match(r"FAILED .*backup is empty", indoubt("watch", "audit", "r.jsonl", cwd=tmp_path).stdout)


def as_cron_runs(command):
    """What it gives the shell, and what it feeds the command."""
    shell, is_escaped = "", False
    for place, letter in enumerate(command):
        if letter == "%" and not is_escaped:
            return shell, command[place + 1 :]
        shell = shell[:-1] + letter if is_escaped and letter == "%" else shell + letter
        is_escaped = letter == "\\" and not is_escaped
    return shell, None


def test_an_import_keeps_every_byte_of_any_command(tmp_path):
    chance, letters = (
        random.Random(0),
        ["a", " ", "\t", "\\", "%", "'", '"', "$", "\f", "\x85", "\u2028", "\xa0", "\udcff"],
    )
    commands = ["x" + "".join(chance.choices(letters, k=chance.randrange(12))) for _ in range(300)]
    script, expected = "", b""
    for command in commands:
        (line,) = read_crontab(f"@daily {command}\n", "crontab", "UTC", {}, has_users=False)
        shell, fed = as_cron_runs(watched(line, ["last"], "/a b/100%.toml").removeprefix("@daily "))
        assert fed == as_cron_runs(command)[1]
        script, expected = f"{script}{shell}\n", expected + os.fsencode(as_cron_runs(command)[0]) + b"\n"
    (tmp_path / "all").write_bytes(os.fsencode(f'last() {{ printf "%s\\n" "$9"; }}\n{script}'))
    assert subprocess.check_output(["sh", tmp_path / "all"]) == expected


def test_a_second_import_merges_and_a_failed_one_prints_the_crontab_as_it_was(tmp_path):
    def run(crontab):
        command = [BIN / "indoubt", "watch", "import", "--timezone", "UTC"]
        return subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, input=crontab, capture_output=True, check=False)

    first, config = run(b"0 1 * * * backup caf\xe9\n").stdout, tmp_path / "watch.toml"
    assert b"'backup caf\xe9'" in first
    config.write_text(config.read_text() + 'grace = "1h"  # it is slow\n')
    second = run(b"0 5 * * * backup other\n" + first.replace(b"0 1", b"0 2"))
    assert (second.returncode, re.findall(rb"watch run (\S+)", second.stdout)) == (0, [b"backup-2", b"backup"])
    assert re.findall(r'cron = "(.*)"|(# it is slow)', config.read_text()) == [
        ("0 2 * * *", ""),
        ("", "# it is slow"),
        ("0 5 * * *", ""),
    ]
    before = config.read_text()
    for crontab in (first + b"61 * * * * job\n", first + b"@daily " + b"x" * 990 + b"\n", b"MAILTO=ops\n"):
        refused = run(crontab)
        assert (refused.returncode, refused.stdout, config.read_text()) == (2, crontab, before)
