"""Each specimen's histories, normalised and digested, so that a change in what a run records cannot go unseen.

After a change that is meant to alter them: python tests/goldens.py [SPECIMEN...]
"""

import hashlib
import json
import re
import sys
import tempfile
from pathlib import Path

import msgspec
from support import ROOT, SPECIMENS, graded_runs, indoubt

from indoubt.history.timeline import by_strand, normalise

FOLDER = ROOT / "tests" / "golden"
# What a kill cuts short depends on how far the concurrent calls had come, so only their clean run has one history.
RACING = ("http-gather-drops-errors", "http-threads-stable-keys", "langgraph-parallel-branches")
# A library's files come and go, and a copy that waits may look more or less often.
DEPENDS_ON_TIMING = re.compile(r"file\.|overlap|sigterm")


def timelines(out):
    found = {}
    for run in graded_runs(out):
        faults = (" ".join(map(str, fault.values())) for fault in run["schedule"]["faults"])
        found[", then ".join(faults) or "clean"] = [run["verdict"], *normalise(by_strand(run["events"]))]
    return found


def digest(timeline):
    return hashlib.sha256(msgspec.json.encode(timeline, order="sorted")).hexdigest()[:10]


def read(name):
    lines = (FOLDER / f"{name}.txt").read_text().splitlines()
    return {schedule: mark for mark, _, schedule in (line.partition(" ") for line in lines)}


def write(name, out):
    steady = {schedule: each for schedule, each in timelines(out).items() if not DEPENDS_ON_TIMING.search(schedule)}
    kept = {schedule: each for schedule, each in steady.items() if name not in RACING or schedule == "clean"}
    (FOLDER / f"{name}.txt").write_text("".join(f"{digest(kept[each])} {each}\n" for each in sorted(kept)))


def record(specimen):
    depth = json.loads((specimen / "expected.json").read_text())["depth"]
    with tempfile.TemporaryDirectory() as out:
        indoubt("check", specimen, "--depth", depth, "--shard", "1/1", "--out", out)
        write(specimen.name, Path(out))


if __name__ == "__main__":
    for folder in [SPECIMENS / name for name in sys.argv[1:]] or sorted(SPECIMENS.iterdir()):
        record(folder)
