import json
import multiprocessing
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from ledgers import run_sql
from watching import CHANGES, DAY, T0, UNSEALED, Desk, rewrite

from indoubt import StoreError, Watch
from indoubt.watch.receipts import Evidence, Receipt
from indoubt.watch.seals import Head, Sealer

everywhere = pytest.mark.parametrize("desk", ["sealed", "sqlite", "postgres"], indirect=True)
in_a_file = pytest.mark.parametrize("desk", ["sealed"], indirect=True)


def on_head(desk, statement):
    location = f"{desk.location}.watch/state.db" if desk.is_file else desk.location
    run_sql(location, f"{statement} WHERE space LIKE '% head'")


def write_three(desk):
    for second, verdict in enumerate(("OK", "FAIL", "OK")):
        desk.write(T0 + second, verdict, period=DAY)
    desk.receipt_store.note_reported({"job": T0 + 1})


@everywhere
@pytest.mark.parametrize("change", CHANGES)
def test_tampering_shows_for_good_until_it_is_acknowledged(desk, change):
    write_three(desk)
    assert (desk.state(T0 + 5), desk.judge(T0 + 5).seal) == ("OK", "sealed")
    rewrite(desk, CHANGES[change])
    assert desk.state(T0 + 5) == "TAMPERED"
    assert desk.audit(T0 + 5, checks_seals=False).jobs[0].state == "TAMPERED"
    desk.acknowledge(T0 + 6)
    desk.write(T0 + 7, period=DAY, note="later")
    assert desk.state(T0 + 7) == "OK"
    rewrite(desk, lambda lines: [line.replace("later", "other") for line in lines])
    desk.write(T0 + 8, period=DAY)
    assert desk.state(T0 + 8) == "TAMPERED"


@everywhere
@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM indoubt_documents",
        "UPDATE indoubt_documents SET version = 9, body = 'junk'",
        """UPDATE indoubt_documents SET version = 9, body = replace(body, '"seq":3', '"seq":2')""",
    ],
)
def test_the_next_run_does_not_hide_a_changed_head(desk, statement):
    write_three(desk)
    on_head(desk, statement)
    assert desk.state(T0 + 5) == "TAMPERED"
    desk.write(T0 + 6, period=DAY)
    assert desk.state(T0 + 6) == "TAMPERED"
    desk.acknowledge(T0 + 7)
    for second in range(8, 12):
        desk.write(T0 + second, period=DAY)
        assert desk.state(T0 + second) == "OK"


@everywhere
def test_one_without_the_key_cannot_write_a_signed_job(desk):
    signer = Desk(desk.kind, desk.location, desk.folder, key="secret")
    with closing(signer.receipt_store):
        write_three(signer)
        assert (signer.state(T0 + 5), signer.judge(T0 + 5).seal) == ("OK", "signed")
        assert (desk.state(T0 + 5), desk.judge(T0 + 5).seal) == ("OK", "sealed")
        desk.write(T0 + 6, period=DAY)
        assert signer.state(T0 + 6) == "TAMPERED"
        signer.write(T0 + 7, period=DAY)
        assert signer.state(T0 + 7) == "TAMPERED"
        signer.acknowledge(T0 + 8)
        assert signer.state(T0 + 8) == "OK"
        if not desk.is_file:
            with pytest.raises(StoreError, match="set INDOUBT_WATCH_KEY"):
                desk.configure('every = "1h"')


@everywhere
def test_a_broken_seal_is_accepted_only_by_one_who_means_to(desk):
    write_three(desk)
    desk.write(T0 + 3, "FAIL", period=DAY)
    rewrite(desk, CHANGES["middle removed"])
    for seals in (None, "another fingerprint"):
        with pytest.raises(ValueError, match=r"broken seal: .*Nothing was acknowledged"):
            desk.acknowledge(T0 + 4, seals)
    assert desk.state(T0 + 5) == "TAMPERED"
    desk.acknowledge(T0 + 6)
    desk.acknowledge(T0 + 7, None)
    assert desk.state(T0 + 7) != "TAMPERED"


def report_often(location):
    watch = Watch(location)
    for _ in range(15):
        with watch.run("job", every="1h"):
            pass


@everywhere
def test_writers_and_audits_at_once_break_no_chain(desk):
    writers = [multiprocessing.get_context("fork").Process(target=report_often, args=[desk.location]) for _ in range(4)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        audit = desk.audit(T0)
        assert (audit.jobs[0].state != "TAMPERED", audit.problems) == (True, []), audit
    job_record, receipts = desk.receipt_store.history("job", 1000)
    assert (job_record.summary.open_runs, [each.seal.seq for each in receipts]) == ((), list(range(1, 121)))


@in_a_file
def test_a_writer_that_died_before_its_head_is_no_tampering(desk):
    desk.write(T0, period=DAY)
    (before,) = run_sql(f"{desk.location}.watch/state.db", "SELECT body FROM indoubt_documents")
    desk.write(T0 + 1, period=DAY)
    on_head(desk, f"UPDATE indoubt_documents SET body = '{before[0]}'")
    assert desk.state(T0 + 1) == "OK"
    desk.write(T0 + 2, period=DAY)
    assert desk.state(T0 + 2) == "OK"


@in_a_file
def test_a_job_may_move_from_plain_lines_to_sealed_ones(desk):
    Path(desk.location).write_text(UNSEALED + '\n{"job": "torn')
    desk.write(T0 + 5, period=DAY, content={"rows": 1.0, "é": [2**70]})
    rewrite(desk, lambda lines: [line if "torn" in line else json.dumps(json.loads(line)) + "\r" for line in lines])
    audit = desk.audit(T0 + 5)
    assert (audit.jobs[0].state, len(audit.problems)) == ("OK", 1)
    rewrite(desk, lambda lines: [lines[0], UNSEALED.replace(str(T0 + 3), str(T0 + DAY)), *lines[1:]])
    assert desk.state(T0 + DAY) == "TAMPERED"


@in_a_file
def test_a_sealed_file_without_its_heads(desk):
    write_three(desk)
    desk.receipt_store.close()
    shutil.rmtree(f"{desk.location}.watch")
    assert desk.judge(T0 + 5).detail == "the head of the chain is missing"


def test_version_1_of_a_seal_never_changes():
    receipt = Receipt("job", T0, "OK", 60.0, content={"b": 1, "a": [0.5]}, evidence=Evidence("key"))
    seal = Sealer("key").extend(Head(), receipt, T0).seal
    assert (seal.hash[:16], seal.signature[:16]) == ("9daa2a9dcf334b0b", "e57c40844d7c462f")
