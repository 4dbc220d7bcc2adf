"""Random histories, against a model that keeps everything."""

import math
from collections import defaultdict

from hypothesis import given
from hypothesis import strategies as st

from indoubt.watch.plans import Plan, Terms, Version
from indoubt.watch.receipt_store import JobRecord
from indoubt.watch.receipts import Receipt
from indoubt.watch.rules import judge
from indoubt.watch.summary import JobSummary, follow
from indoubt.watch.timetable import Timetable

START = 1_788_699_600.0  # on the hour
TERMS = st.sampled_from(
    [
        Terms(every=60.0, grace=300.0),
        Terms(every=900.0),
        Terms(cron="* * * * *", grace=300.0),
        Terms(cron="*/10 * * * *", grace=60.0, since=START + 2000),
        Terms(every=60.0, paused=True),
        Terms(),
    ]
)
MOMENTS = st.integers(0, 7200).map(START.__add__)


def fold(receipts, timetable):
    follow(receipts, summaries := defaultdict(JobSummary), {"job": timetable})
    return summaries["job"]


@given(st.lists(st.tuples(MOMENTS, TERMS), min_size=1, max_size=3), st.lists(MOMENTS, max_size=40), st.booleans())
def test_the_shortcut_for_runs_on_time_changes_nothing(changes, moments, is_new):
    versions = tuple(Version(terms, start, is_new=is_new) for start, terms in sorted(changes, key=lambda each: each[0]))
    receipts = [Receipt("job", moment, "OK" if moment % 3 else "STARTED") for moment in sorted(moments)]
    slow = Timetable(versions)
    slow.settled = math.inf
    assert fold(receipts, Timetable(versions)) == fold(receipts, slow)


@given(st.lists(st.none() | st.integers(-120, 300), min_size=1, max_size=90))
def test_every_hour_without_a_run_is_one_miss(offsets):
    plan = Plan((Version(Terms(cron="0 * * * *", grace=300.0), START - 1000, is_new=True),))
    receipts = [
        Receipt("job", START + hour * 3600 + late, "OK") for hour, late in enumerate([*offsets, 0]) if late is not None
    ]
    job = judge("job", JobRecord(plan, fold(receipts, Timetable(plan.versions))), receipts[-1].at)
    assert (job.missed_dues, job.state == "OK") == (offsets.count(None), None not in offsets)
    assert job.next_due == receipts[-1].at + 3600
