"""Old receipts can go, by retention or by logrotate, and nothing that they showed goes with them."""

import gzip
import os
import random
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from ledgers import AS_IN_OLDER_PYTHON, check_out_release, run_sql
from watching import CHANGES, DAY, HOUR, T0, Desk, rewrite

from indoubt import Watch

in_a_database = pytest.mark.parametrize("desk", ["sqlite", "postgres"], indirect=True)
in_a_file = pytest.mark.parametrize("desk", ["plain", "sealed"], indirect=True)


def rotate(desk, way):
    """As logrotate does, keeping one old file."""
    path, older = Path(desk.location), Path(f"{desk.location}.1")
    if way == "copytruncate":
        shutil.copy(path, older)
        path.write_bytes(b"")
    elif way == "compress":
        Path(f"{older}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    else:
        path.rename(older)
    path.touch()


def test_a_store_that_drops_old_receipts_judges_as_one_that_keeps_them(desk, tmp_path):
    (tmp_path / "whole").mkdir()
    whole = Desk("plain" if desk.kind == "plain" else "sealed", str(tmp_path / "whole" / "r.jsonl"), tmp_path / "whole")
    chance, now = random.Random(1), T0
    with closing(whole.receipt_store):
        for each in (desk, whole):
            each.configure('every = "1h"')
        for step in range(60):
            now += chance.choice([600, 3000, 3 * HOUR])
            verdict = chance.choice(["OK", "OK", "FAIL", "STARTED"])
            for each in (desk, whole):
                each.write(now, verdict)
            if step % 7 == 6 and desk.is_file:
                rotate(desk, chance.choice(["rename", "copytruncate", "compress"]))
            elif step % 7 == 6:
                desk.receipt_store.drop_older(4 * HOUR)
            assert desk.judge(now + 60) == whole.judge(now + 60), step
    assert len(desk.receipt_store.history("job", 100)[1]) < 25


@in_a_database
def test_dropping_hides_no_damage_and_a_new_schedule_no_miss(desk):
    desk.configure('every = "1h"')
    for hour in (0, 1, 5, 6, 7):
        desk.write(T0 + hour * HOUR, note="FAIL" if hour == 1 else None)
    rewrite(desk, CHANGES["changed"])
    desk.receipt_store.drop_older(60)
    assert (desk.judge(desk.now).detail, len(desk.receipt_store.history("job", 9)[1])) == ("receipt 2 was changed", 1)
    desk.configure('every = "1d"', desk.now)
    assert desk.judge(desk.now).missed_dues == 3
    desk.acknowledge(desk.now)
    desk.write(desk.now + HOUR)
    desk.receipt_store.drop_older(60)
    assert desk.state(desk.now) == "OK"
    run_sql(
        desk.location,
        """UPDATE indoubt_documents SET body = replace(body, '"seq":5', '"seq":6') WHERE space = 'receipt base'""",
    )
    assert desk.state(desk.now) == "TAMPERED"


@pytest.mark.parametrize("desk", ["sealed"], indirect=True)
def test_a_file_that_is_edited_as_it_is_rotated_is_still_tampered(desk):
    for second in range(3):
        desk.write(T0 + second, period=DAY)
    rewrite(desk, CHANGES["middle removed"])
    rotate(desk, "rename")
    assert desk.state(T0 + 5) == "TAMPERED"
    os.remove(f"{desk.location}.1")
    assert desk.state(T0 + 5) == "TAMPERED"
    desk.acknowledge(T0 + 6)
    desk.write(T0 + 7, period=DAY)
    assert desk.state(T0 + 7) == "OK"


@in_a_file
def test_a_copy_beside_the_file_counts_no_line_twice(desk):
    desk.write(T0, "STARTED")
    shutil.copy(desk.location, f"{desk.location}.1")
    desk.write(T0 + 1, period=DAY)
    assert (desk.state(T0 + 2 * HOUR), len(desk.receipt_store.history("job", 9)[1])) == ("OK", 2)


@in_a_file
def test_retention_moves_a_file_aside_and_deletes_it_once_it_is_old(desk):
    desk.write(T0, period=9 * DAY)
    for day, files in ((0, 1), (1, 2), (2, 2), (5, 1)):
        assert desk.state(T0 + day * DAY) == "OK"
        desk.receipt_store.drop_older(3 * DAY)
        found = [path for path in desk.folder.glob("receipts.jsonl*") if path.is_file()]
        assert len(found) == files
        for path in found:
            os.utime(path, (T0, T0))
    assert desk.state(T0 + 10 * DAY) == "STALE"


@pytest.mark.parametrize("place", ["r.jsonl", "effects.db"])
def test_receipts_that_the_first_release_signed_still_verify(tmp_path, place, monkeypatch):
    monkeypatch.setenv("INDOUBT_WATCH_KEY", "secret")
    program = f"""{AS_IN_OLDER_PYTHON}
from indoubt import Watch
for verdict in ("OK", "NO_WORK"):
    with Watch({place!r}).run("job", every="1h") as run: run.verdict = verdict"""
    variables = os.environ | {"PYTHONPATH": check_out_release(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, check=True)
    desk = Desk("sealed" if "jsonl" in place else "sqlite", str(tmp_path / place), tmp_path)
    with closing(desk.receipt_store), closing(Watch(tmp_path / place)) as watch:
        now = desk.receipt_store.history("job", 1)[1][0].at
        assert (desk.state(now), desk.judge(now).seal) == ("OK", "signed")
        with watch.run("job", every="1h"):
            pass
        assert desk.state(now) == "OK"
