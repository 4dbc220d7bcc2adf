import os
from contextlib import suppress

import pytest
from watching import DAY, HOUR, T0, at

from indoubt import InDoubt, Ledger
from indoubt.watch.audit import own_receipt
from indoubt.watch.history import with_standing

NIGHT = at("2026-09-01T01:00Z")
NIGHTLY = 'cron = "0 1 * * *"\n'
in_a_database = pytest.mark.parametrize("desk", ["sqlite", "postgres"], indirect=True)


def test_silence_is_a_line_for_each_expected_job(desk):
    desk.write(T0, job="stranger")
    audit = desk.audit(T0, "a", "b", "c", "Stranger")
    assert [job.state for job in audit.jobs] == ["NO_RECEIPT"] * 4
    assert (audit.ok, audit.checked, audit.expected, audit.unexpected) == (False, 0, 4, ["stranger"])
    assert audit.jobs[3].notes == ["there are receipts for 'stranger'"]


def test_a_new_job_is_not_due_until_its_first_due(desk):
    desk.configure(NIGHTLY, NIGHT - HOUR, is_new=True)
    assert [desk.state(NIGHT + late) for late in (-1, 300, 301)] == ["NOT_DUE", "NOT_DUE", "NO_RECEIPT"]
    assert desk.judge(NIGHT + DAY + 1).missed_dues == 2


def test_a_job_of_unknown_age_was_due_unless_it_says_since(desk):
    desk.configure(NIGHTLY, NIGHT - HOUR)
    assert desk.state(NIGHT - HOUR) == "NO_RECEIPT"


def test_since_is_in_the_jobs_zone(desk):
    desk.configure(NIGHTLY + 'timezone = "asia/tokyo"\nsince = 2026-09-01')
    job = desk.judge(at("2026-08-20T00:00Z"))
    assert (job.state, job.next_due) == ("NOT_DUE", at("2026-09-01T01:00+09:00"))


@pytest.mark.parametrize("verdict", ["OK", "NO_WORK"])
@pytest.mark.parametrize("due", [{"period": 60}, {"next_due": T0 + 60}, {"period": 60, "next_due": T0 + 60}])
def test_a_receipt_closes_one_due_and_then_goes_stale(desk, verdict, due):
    desk.write(T0, verdict, **due)
    assert (desk.judge(T0 + 20).slack, desk.state(T0 + 60), desk.state(T0 + 61)) == (40, "OK", "STALE")
    job = desk.judge(T0 + 60 + 1258)
    assert (job.state, job.next_due, job.late, job.missed_dues) == ("STALE", T0 + 60, 1258, 21)


def test_a_job_with_no_schedule_is_taken_to_be_daily_and_is_told_so(desk):
    desk.write(T0)
    assert [desk.state(T0 + late) for late in (DAY + HOUR, DAY + HOUR + 1)] == ["OK", "STALE"]
    assert "taken to be daily" in desk.judge(T0).notes[0]
    assert desk.judge(T0 + 365 * DAY).missed_dues == 365
    desk.configure("on_demand = true")
    assert (desk.state(T0 + 365 * DAY), desk.judge(T0).notes) == ("NOT_DUE", [])


def test_a_failure_between_two_audits_is_told_once(desk):
    for second, verdict in enumerate(["FAIL", "OK", "FAIL", "OK"]):
        desk.write(T0 + second, verdict, period=DAY)
    job = desk.judge(T0 + 9)
    assert (job.state, job.detail[:17]) == ("FAILED", "said FAIL 2 times")
    desk.tell(T0 + 9)
    assert desk.state(T0 + 10) == "OK"
    desk.write(T0 + 11, "FAIL")
    desk.tell(T0 + 12)
    desk.write(T0 + 13)
    assert desk.state(T0 + 14) == "OK"
    desk.write(T0 + 15, "FAIL")
    desk.write(T0 + 16)
    assert desk.state(T0 + 17) == "FAILED"
    desk.acknowledge(T0 + 18)
    assert desk.state(T0 + 19) == "OK"


def test_a_run_by_hand_does_not_end_the_watch(desk):
    desk.write(T0, period=DAY)
    for second in (5, 10):
        desk.write(T0 + second)
    job = desk.judge(T0 + 3 * DAY)
    assert (job.state, job.next_due, job.missed_dues) == ("STALE", T0 + 10 + DAY, 2)


def test_since_can_be_given_after_the_first_audit(desk):
    desk.configure(NIGHTLY, NIGHT + HOUR)
    desk.configure(NIGHTLY + f"since = {NIGHT + HOUR}", NIGHT + 2 * HOUR)
    assert (desk.state(NIGHT + 2 * HOUR), desk.state(NIGHT + DAY + HOUR)) == ("NOT_DUE", "NO_RECEIPT")


@pytest.mark.parametrize("reports_start", [True, False])
def test_a_job_that_died_has_failed_until_it_runs_again(desk, reports_start):
    desk.configure(NIGHTLY)
    desk.write(NIGHT - DAY)
    desk.write(NIGHT, "STARTED")
    desk.acknowledge(NIGHT + 2 * HOUR)
    assert desk.state(NIGHT + 2 * HOUR) == "FAILED"
    for verdict in ["STARTED"] * reports_start + ["OK"]:
        desk.write(NIGHT + DAY, verdict)
    desk.configure(NIGHTLY + 'max_runtime = "3h"', NIGHT + DAY + 1)
    assert desk.state(NIGHT + DAY + HOUR) == "OK"


def test_runs_that_are_slower_than_the_period_and_within_the_grace(desk):
    desk.configure('cron = "*/15 * * * *"\ngrace = "30m"')
    for minute in (5, 31, 36, 50):
        desk.write(NIGHT + minute * 60)
    assert desk.state(NIGHT + 51 * 60) == "OK"


@pytest.mark.parametrize("minutes", [63, 90])
def test_a_due_that_comes_during_a_run_is_no_miss(desk, minutes):
    desk.configure('cron = "0 * * * *"\nmax_runtime = "2h"')
    desk.write(NIGHT, "STARTED")
    desk.write(NIGHT + minutes * 60)
    assert desk.state(NIGHT + 100 * 60) == "OK"


def test_a_schedule_has_five_minutes_of_grace(desk):
    desk.configure('every = "60s"')
    desk.write(T0)
    assert (desk.state(T0 + 360), desk.state(T0 + 361), desk.judge(T0 + 1318).missed_dues) == ("OK", "STALE", 21)


def test_a_job_cannot_extend_its_own_deadline(desk):
    desk.configure('every = "60s"\ngrace = 0')
    desk.write(T0, period=DAY)
    assert (desk.state(T0 + 61), desk.judge(T0 + 61).next_due) == ("STALE", T0 + 60)
    desk.write(T0 + 62, next_due=T0 + DAY)
    job = desk.judge(T0 + 200)
    assert (job.state, job.next_due, job.late) == ("CLOCK_SKEW", T0 + 122, 78)


def test_a_receipt_from_the_future(desk):
    desk.write(T0, at=T0 + 120, period=HOUR)
    assert desk.state(T0) == "OK"
    desk.write(T0, at=T0 + 121, period=HOUR)
    assert desk.state(T0) == "CLOCK_SKEW"
    desk.write(T0 + 0.5, period=HOUR)
    assert desk.state(T0 + 0.5) == "OK"


def test_a_slow_reader_does_not_see_everything_as_fresh(desk):
    desk.write(T0, period=60)
    assert desk.state(T0 - 600) == "CLOCK_SKEW"


def test_more_slack_than_the_period_allows(desk):
    desk.write(T0, period=60, next_due=T0 + 181)
    assert (desk.state(T0), desk.state(T0 + 1)) == ("CLOCK_SKEW", "OK")


def test_a_daily_claim_is_no_skew_under_a_daily_schedule(desk):
    desk.configure(NIGHTLY)
    desk.write(NIGHT + 200, next_due=NIGHT + 200 + DAY)
    assert desk.state(NIGHT + 200) == "OK"
    desk.write(NIGHT + 201, next_due=NIGHT + 2 * DAY)
    assert desk.state(NIGHT + 201) == "CLOCK_SKEW"


def test_the_generation_is_read_at_each_audit(desk):
    source = desk.folder / "generation"
    desk.configure('generation = { file = "generation", max_age = "1h" }')
    desk.write(T0, period=DAY, generation="g7")
    assert desk.state(T0) == "UNKNOWN_EXPECTATION"
    for text, state in [
        ("\ufeffg7\r\n", "OK"),
        ("g8", "UNKNOWN_GENERATION"),
        ("", "UNKNOWN_EXPECTATION"),
        (f'{{"generation": "g7", "valid_until": {T0 - 1}}}', "UNKNOWN_EXPECTATION"),
        (f'{{"generation": "g7", "valid_until": {T0 + DAY}}}', "OK"),
    ]:
        source.write_text(text)
        os.utime(source, (T0, T0))
        assert desk.state(T0) == state, text
    assert desk.state(T0 + HOUR + 1) == "UNKNOWN_EXPECTATION"


def test_a_run_cannot_borrow_a_newer_generation(desk):
    (desk.folder / "generation").write_text("g8")
    desk.configure('generation = { file = "generation" }')
    desk.write(T0, "STARTED", run="a", generation="g7")
    desk.write(T0 + 9, run="a", generation="g8")
    assert desk.state(T0 + 9) == "UNKNOWN_GENERATION"


def test_the_first_state_that_applies_wins(desk):
    (desk.folder / "generation").write_text("g8")
    desk.write(T0, "FAIL", period=60, valid_for=10)
    assert (desk.state(T0 + 30), desk.state(T0 + 90)) == ("FAILED", "STALE")
    desk.configure('generation = { file = "generation" }')
    job = desk.judge(T0 + 90)
    assert job.state == "UNKNOWN_GENERATION"
    assert [note.split(":")[0] for note in job.notes] == ["also STALE", "also FAILED", "also EXPIRED"]


def test_a_hung_run_is_reported_though_a_later_one_ended(desk):
    desk.configure('max_runtime = "10m"')
    desk.write(T0, "STARTED", run="A")
    desk.write(T0 + 1, "STARTED", run="B")
    desk.write(T0 + 2, run="B", period=DAY)
    assert (desk.state(T0 + 600), desk.state(T0 + 601)) == ("OK", "FAILED")
    assert "run A started" in desk.judge(T0 + 601).detail
    desk.acknowledge(T0 + 602)
    assert desk.state(T0 + 603) == "OK"


def test_a_job_that_only_ever_starts_fails(desk):
    desk.configure('every = "10s"\nmax_runtime = "20m"')
    for number in range(130):
        desk.write(T0 + number * 10, "STARTED")
    assert desk.state(T0 + 1300) == "FAILED"


@pytest.mark.parametrize("schedule", [NIGHTLY, 'every = "60s"\n', 'cron = "* * * * *"\n'])
def test_a_run_that_has_started_is_healthy(desk, schedule):
    desk.configure(schedule)
    desk.write(NIGHT, "STARTED", run="a")
    assert desk.state(NIGHT + 3000) == "OK"
    desk.write(NIGHT + 3000, run="a")
    assert desk.state(NIGHT + 3001) == "OK"


@pytest.mark.parametrize(
    ("promise", "kept", "broken"),
    [("rows", ["rows"], None), (["a", "b"], {"a": 0, "b": 1}, "a"), ({"day": 2}, {"day": 2}, {"day": 1})],
)
def test_a_promise_binds_the_next_receipt_alone(desk, promise, kept, broken):
    states = []
    for second, fields in enumerate([{"next_expects": promise}, {"content": kept, "next_expects": promise}]):
        desk.write(T0 + second, period=60, **fields)
        states.append(desk.state(T0 + second))
    for second in (2, 3):
        desk.write(T0 + second, period=60, content=broken)
        states.append(desk.state(T0 + second))
    assert states == ["OK", "OK", "UNMET_PROMISE", "OK"]


def test_a_result_expires_before_its_job_is_due(desk):
    desk.write(T0, period=DAY, valid_for="1h")
    assert (desk.state(T0 + HOUR), desk.state(T0 + HOUR + 1)) == ("OK", "EXPIRED")
    desk.configure('valid_for = "1m"')
    assert desk.state(T0 + 61) == "EXPIRED"


@pytest.mark.parametrize("schedule", [NIGHTLY, 'every = "1d"'])
@pytest.mark.parametrize("is_known_first", [True, False])
def test_a_miss_stays_until_it_is_acknowledged(desk, schedule, is_known_first):
    if is_known_first:
        desk.configure(schedule)
    for day in (0, 3, 4):
        desk.write(NIGHT + day * DAY - 1)
    desk.configure(schedule, NIGHT + 4 * DAY)
    job = desk.judge(NIGHT + 4 * DAY)
    assert job.state == "DUE_UNOBSERVED_AFTER_GRACE"
    assert job.missed_dues == 2
    desk.acknowledge(NIGHT + 4 * DAY)
    assert desk.state(NIGHT + 4 * DAY + 1) == "OK"
    desk.acknowledge(NIGHT + 5 * DAY + HOUR)
    assert desk.state(NIGHT + 5 * DAY + HOUR) == "STALE"
    desk.write(NIGHT + 7 * DAY - 1)
    assert desk.judge(NIGHT + 7 * DAY).missed_dues == 1


def test_changing_daily_to_weekly_does_not_erase_a_miss(desk):
    desk.configure(NIGHTLY)
    desk.write(NIGHT)
    desk.configure('cron = "0 1 * * 0"', NIGHT + DAY + 9 * HOUR)
    job = desk.judge(NIGHT + 3 * DAY)
    assert (job.state, job.next_due, job.missed_dues) == ("STALE", NIGHT + DAY, 1)
    desk.write(at("2026-09-06T01:00Z"))
    job = desk.judge(at("2026-09-10T00:00Z"))
    assert (job.state, job.missed_dues, job.next_due) == ("DUE_UNOBSERVED_AFTER_GRACE", 1, at("2026-09-13T01:00Z"))


def test_a_change_cannot_be_dated_before_the_last_audit(desk):
    desk.configure(NIGHTLY)
    desk.write(NIGHT)
    desk.receipt_store.record(own_receipt(desk.audit(NIGHT + 2 * DAY)))
    desk.configure('cron = "0 1 * * 0"', NIGHT + 1)
    assert desk.state(NIGHT + 2 * DAY) == "STALE"


def test_a_pause_keeps_earlier_misses_and_adds_none(desk):
    desk.configure(NIGHTLY)
    desk.write(NIGHT)
    desk.configure(NIGHTLY + "paused = true", NIGHT + DAY + HOUR)
    job = desk.judge(NIGHT + 9 * DAY)
    assert (job.state, job.missed_dues) == ("DUE_UNOBSERVED_AFTER_GRACE", 1)
    desk.acknowledge(NIGHT + 9 * DAY)
    assert (desk.state(NIGHT + 10 * DAY), desk.judge(NIGHT + 10 * DAY).detail) == ("NOT_DUE", "paused")
    desk.configure(NIGHTLY, NIGHT + 10 * DAY + HOUR)
    job = desk.judge(NIGHT + 10 * DAY + 2 * HOUR)
    assert (job.state, job.next_due) == ("OK", NIGHT + 11 * DAY)
    desk.write(NIGHT + 11 * DAY)
    assert desk.state(NIGHT + 11 * DAY) == "OK"


def test_a_repeated_hour_is_due_once(desk):
    desk.configure('cron = "0 2 * * *"\ntimezone = "Europe/Copenhagen"')
    desk.write(at("2018-10-27T02:00+02:00"))
    assert desk.judge(desk.now).next_due == at("2018-10-28T02:00+02:00")
    desk.write(at("2018-10-28T02:00+02:00"))
    job = desk.judge(at("2018-10-28T02:30+01:00"))
    assert (job.state, job.next_due) == ("OK", at("2018-10-29T02:00+01:00"))


def test_a_skipped_hour_is_due_when_it_ends(desk):
    desk.configure('cron = "30 2 * * *"\ntimezone = "America/New_York"')
    desk.write(at("2027-03-13T02:30-05:00"))
    assert desk.judge(desk.now).next_due == at("2027-03-14T03:00-04:00")


def test_a_day_of_the_month_and_a_weekday_are_both_due(desk):
    desk.configure('cron = "30 0 1 * 1"')
    dues = [at("2026-09-21T00:30Z")]
    for _ in range(3):
        desk.write(dues[-1])
        dues.append(desk.judge(dues[-1]).next_due)
    assert dues[1:] == [at(f"2026-{day}T00:30Z") for day in ("09-28", "10-01", "10-05")]


@pytest.mark.parametrize(
    ("cron", "period", "early", "closes"),
    [
        ("0 1 * * *", DAY, 30, True),
        ("0 1 * * *", DAY, 120, True),
        ("0 1 * * *", DAY, 121, False),
        ("* * * * *", 60, 30, True),
        ("* * * * *", 60, 31, False),
    ],
)
def test_a_receipt_closes_a_due_only_a_little_early(desk, cron, period, early, closes):
    desk.configure(f'cron = "{cron}"')
    desk.write(NIGHT - period)
    desk.write(NIGHT - early)
    assert desk.judge(NIGHT).next_due == NIGHT + period * closes


def test_many_receipts_close_no_more_than_one_due(desk):
    desk.configure(NIGHTLY)
    for second in range(-30, 30, 10):
        desk.write(NIGHT + second)
    assert desk.judge(NIGHT + 60).next_due == NIGHT + DAY


def test_receipts_that_are_always_hours_off(desk):
    desk.configure('cron = "30 2 * * *"\ntimezone = "Europe/Berlin"')
    for day in range(3):
        desk.write(at("2026-09-01T02:30:07Z") + day * DAY)
    (note,) = desk.judge(desk.now + 60).notes
    assert note == (
        "the time zones may differ: its last 3 runs were all 2h late "
        "(due 02:30 Europe/Berlin = 00:30 UTC, ran 04:30 Europe/Berlin = 02:30 UTC)"
    )


def test_a_writer_that_takes_local_time_for_utc(desk):
    desk.write(NIGHT, at=NIGHT + 2 * HOUR, period=DAY)
    job = desk.judge(NIGHT + 5)
    assert job.state == "CLOCK_SKEW"
    assert job.notes == ["the time zones may differ: its receipt says 03:00 UTC, and was there at 01:00 UTC"]


def test_one_late_run_is_not_blamed_on_time_zones(desk):
    desk.configure(NIGHTLY)
    for moment in (NIGHT, NIGHT + DAY, NIGHT + 2 * DAY + HOUR):
        desk.write(moment)
    assert (desk.state(desk.now), desk.judge(desk.now).notes) == ("DUE_UNOBSERVED_AFTER_GRACE", [])


def test_a_fact_is_current_until_a_later_one_supersedes_it(desk):
    desk.configure("on_demand = true")
    assert (desk.state(T0 + DAY), desk.judge(T0).standing) == ("NOT_DUE", "unknown")
    desk.write(T0 + 5, content="old")
    desk.write(T0 + 6, "LOG")
    desk.write(T0 + 7, "NO_WORK", at=T0, content="new", safe_since=T0 - DAY, clock="scanner-2")
    job = desk.judge(T0 + 999 * DAY)
    assert (job.state, job.verdict, job.safe_since, job.clock) == ("NOT_DUE", "NO_WORK", T0 - DAY, "scanner-2")
    assert job.notes[-1] == "looked only as far as 2026-09-05T13:06:40Z"
    job_record, receipts = desk.receipt_store.history("job", 10)
    entries = [(e.number, e.standing, e.superseded_by) for e in with_standing(receipts, job_record.summary.last, job)]
    assert entries == [(3, "current", None), (2, "observed", None), (1, "superseded", 3)]


@pytest.mark.parametrize("desk", ["plain"], indirect=True)
def test_files_joined_out_of_order_show_no_false_miss(desk):
    desk.configure(NIGHTLY)
    for day in (0, 2, 4, 1, 3):
        desk.write(NIGHT + day * DAY, "OK" if day == 4 else "NO_WORK")
    assert (desk.state(NIGHT + 4 * DAY), desk.judge(NIGHT + 4 * DAY).verdict) == ("OK", "OK")


@in_a_database
def test_evidence_and_effects_in_doubt(desk):
    with Ledger(desk.location) as ledger:
        ledger.backend.store.now = lambda: desk.now
        with suppress(InDoubt):
            ledger.effect(key="export")(lambda: 1 / 0)()
        desk.write(T0, period=DAY, evidence="export")
        assert desk.judge(T0).detail == "said OK, but its evidence export is in doubt"
        assert desk.audit(T0 + 900).effects_in_doubt == []
        desk.write(T0 + 900, period=DAY)
        audit = desk.audit(T0 + 901)
        assert (audit.ok, audit.jobs[0].state, [each.key for each in audit.effects_in_doubt]) == (
            False,
            "OK",
            ["export"],
        )
        ledger.resolve("export", committed=True)
    desk.write(T0 + 902, period=DAY, evidence="export")
    assert desk.audit(T0 + 902).ok


@in_a_database
def test_a_quick_audit_reads_no_receipt(desk):
    desk.configure('every = "1m"')
    for minute in range(30):
        desk.write(T0 + minute * 60)
    store, spaces = desk.receipt_store.ledger.store, set()
    store._query = lambda sql, values=(): spaces.add(values[0]) or store.query(sql, values)
    assert desk.audit(desk.now, checks_seals=False).ok
    assert "receipt head" in spaces
    assert "receipt" not in spaces
