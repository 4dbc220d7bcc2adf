"""Receipts, configs and schedules as people write them."""

import io
import json
import re
from datetime import datetime
from itertools import takewhile
from unittest.mock import patch
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from hypothesis import given
from hypothesis import strategies as st
from watching import DAY, T0, at

from indoubt import InputError
from indoubt.watch.config import load_config
from indoubt.watch.cron import count_dues, due_after
from indoubt.watch.lines import LineReader
from indoubt.watch.receipts import Receipt

CLEAN = {"job": "a", "at": 1788700000, "verdict": "NO_WORK", "period": 60, "next_due": 1788700060, "generation": "7"}
EXPECTED = ("a", T0, "NO_WORK", 60, T0 + 60, "7")


def line(**changes):
    return json.dumps({name: value for name, value in (CLEAN | changes).items() if value is not ...}).encode()


@pytest.fixture(autouse=True, scope="module")
def nobody_is_writing():
    with patch("indoubt.watch.lines._PAUSES_FOR_A_WRITER", (0,)):
        yield


def read(data):
    reader = LineReader("file")
    receipts = [receipt for block in reader.blocks(io.BytesIO(data)) for receipt in block]
    return [tuple(getattr(each, name) for name in Receipt.__struct_fields__[:6]) for each in receipts], reader.problems


@pytest.mark.parametrize(
    "written",
    [
        b"\xef\xbb\xbf" + line() + b"\r\n\r\n",
        line(at="2026-09-06T13:06:40Z", next_due="2026-09-06T15:07:40+02:00"),
        line(at="2026-09-06 13:06:40 UTC"),
        line(at="20260906T130640z"),
        line(at="Sun Sep  6 13:06:40 UTC 2026"),
        line(at="1788700000", period="1m", verdict="no work", generation=7),
        line(host="web-1", duration=3, valid_for=None),
        line(job=..., next_due=..., JOB="a", nextDue=1788700060),
    ],
)
def test_every_spelling_gives_the_clean_result(written):
    assert read((written + b"\n") * 1500) == ([EXPECTED] * 1500, [])


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (line()[:30], "torn, or not JSON"),
        (b"[" * 5000, "torn, or not JSON"),
        (b"[]", "expected one JSON object"),
        (line(job="é").replace(b"\\u00e9", b"\xe9"), "not UTF-8"),
        (line(at="2026-09-06T13:06:40"), "at: .* needs a time zone"),
        (line(at="09/06/2026"), "at: .* is not a time"),
        (line(at="0001-01-01T00:00:00Z"), "at: .* is not between"),
        (line(at=T0 * 1000), "at: .* looks like milliseconds"),
        (line(at=True), "at: .* is not a time"),
        (line(period=0), "period: 0 is not a duration"),
        (line(verdict="fine"), "verdict: 'fine' is not OK, NO_WORK or FAIL"),
        (line(verdict=...), "verdict: missing"),
        (line(job=["a"]), "job: expected a string"),
        (line(period=..., peroid=60), "peroid: unknown field; did you mean 'period'"),
        (line(note="x" * 200_000), "longer than the limit"),
    ],
)
@pytest.mark.parametrize("before", [0, 2000])
def test_a_bad_line_is_named_and_the_rest_are_read(written, cause, before):
    receipts, problems = read((line() + b"\n\n") * before + written + b"\n" + line() + b"\n{")
    assert receipts == [EXPECTED] * (before + 1)
    assert re.match(rf"file, line {2 * before + 1}: {cause}", problems[0])
    assert problems[1].startswith(f"file, line {2 * before + 3}: torn")


@pytest.mark.parametrize("name", ["café".encode(), "cafe\u0301".encode(), rb"cafe\u0301"])
def test_an_accent_is_one_name_however_it_is_spelled(name):
    assert read(line().replace(b'"a"', b'"%s"' % name))[0][0][0] == "café"


def test_a_line_that_is_still_being_written_is_not_torn(tmp_path):
    (path := tmp_path / "r.jsonl").write_bytes(line()[:30])
    reader = LineReader("file")
    with path.open("rb") as file, patch("time.sleep", lambda _: path.write_bytes(line() + b"\n")):
        assert ([len(block) for block in reader.blocks(file)], reader.problems) == ([1], [])


def test_a_file_of_junk_is_not_listed_whole():
    assert read(b"junk\n" * 1000)[1][-1] == "file: 900 more lines cannot be read"


@given(st.lists(st.one_of(st.just(line()), st.binary(max_size=30), st.integers(1, 100).map(lambda n: line()[:n]))))
def test_no_junk_hides_a_good_line(lines):
    receipts, problems = read(b"\n".join(lines))
    assert receipts == [EXPECTED] * lines.count(line())
    assert bool(problems) == any(each.strip(b" \t\r\n") for each in lines if each != line())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('cron = "0 30 2 * * *"', "jobs.a.cron: .* six fields, and schedulers disagree"),
        ('cron = "61 * * * *"', "jobs.a.cron: .* bad minute"),
        ('cron = "0 0 30 2 *"', "jobs.a.cron: .* bad day-of-month"),
        ('cron = "@daily"\nevery = 5', "jobs.a.every: give either cron or every"),
        ('every = "soon"', "jobs.a.every: 'soon' is not a duration"),
        ('evry = "1h"', "jobs.a.evry: unknown key; did you mean 'every'"),
        ('timezone = "Berlin"', "jobs.a.timezone: 'Berlin' is not a time zone"),
        ('timezone = "../passwd"', "jobs.a.timezone: .* is not a time zone"),
        ('generation = "g7"', "jobs.a.generation: a copy here would go out of date"),
        ("generation = {}", "jobs.a.generation: write it like"),
        ("every = ", r"not valid TOML: Invalid value \(at line 2"),
    ],
)
def test_a_bad_config_names_the_place_and_the_cause(tmp_path, text, cause):
    (tmp_path / "watch.toml").write_text(f"[jobs.a]\n{text}\n")
    with pytest.raises(InputError, match=rf"watch\.toml: {cause}"):
        load_config(tmp_path / "watch.toml")


@given(
    st.sampled_from(["0 2 * * *", "0,30 2 * * *", "*/20 * * * *", "30 1-3 * * 0", "15 0 1 * 1", "0 0 * * *"]),
    st.sampled_from(["UTC", "Europe/Copenhagen", "America/New_York", "Australia/Lord_Howe", "America/Santiago"]),
    st.sampled_from(["2018-10-28", "2027-03-14", "2026-10-04", "2026-04-05", "2026-09-06"]),
    st.integers(-DAY, DAY),
    st.integers(0, 3 * DAY),
)
def test_dues_by_the_day_are_those_of_one_long_walk(cron, zone, day, offset, span):
    time = at(f"{day}T00:00Z") + offset
    walk = (due.timestamp() for due in CronSim(cron, datetime.fromtimestamp(time - 5 * DAY, ZoneInfo(zone))))
    first = due_after(cron, zone, time)
    dues = sorted({due for due in takewhile(lambda due: due <= first + span, walk) if due > time})
    assert (first, count_dues(cron, zone, first, first + span)) == (dues[0], (len(dues), dues[-1]))


def test_a_receipt_from_1970_is_counted_only_so_far():
    count, last = count_dues("* * * * *", "UTC", 60.0, T0)
    assert (100_000 <= count < 110_000, last) == (True, T0 // 60 * 60)
