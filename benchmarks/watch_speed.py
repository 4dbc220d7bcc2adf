"""Audits of a million plain receipts, beside awk and bare decoding; and of 10,000 jobs in a database."""

import json
import random
import shutil
import sys
import tempfile
import time
from contextlib import closing
from itertools import batched
from pathlib import Path

import msgspec
from measure import INDOUBT, databases, race_commands

from indoubt.common.times import format_time
from indoubt.watch.connect import open_receipt_store
from indoubt.watch.operations import Record
from indoubt.watch.plain import FILE_HEADS
from indoubt.watch.plans import Terms
from indoubt.watch.receipts import Receipt
from indoubt.watch.seals import Head, Sealer

START, LINES, FILE_JOBS, DATABASE_JOBS = 1_788_700_020, 1_000_000, 200, 10_000
YEAR_MINUTES = 525_600

# The first does the least that can be done. The second also takes out the fields that a verdict needs.
LAST_LINE = """match($0, /"job": *"[^"]*"/) { last[substr($0, RSTART, RLENGTH)] = $0 }
END { for (job in last) print last[job] }"""
LAST_FIELDS = r"""
function field(name,  text) {
    if (!match($0, "\"" name "\": *\"?[^,\"}]*")) return ""
    text = substr($0, RSTART, RLENGTH); sub(/^"[a-z_]*": *"?/, "", text); return text
}
{ last[field("job")] = field("at") " " field("period") " " field("next_due") " " field("verdict") }
END { for (job in last) print job, last[job] }"""
DECODE = """
import msgspec, sys
fields = [("job", str), ("at", float), ("period", float), ("next_due", float), ("verdict", str), ("generation", str)]
decoder, file = msgspec.json.Decoder(msgspec.defstruct("Line", fields, gc=False)), open(sys.argv[1], "rb")
while block := file.read(65536) + file.readline():
    decoder.decode_lines(block)
"""


def write_receipts(path, lines, spell=int):
    chance = random.Random(1)
    with path.open("w") as file:
        for number in range(lines):
            at, verdict = START + number // FILE_JOBS * 60, chance.choice(["OK", "NO_WORK"])
            times = {"at": spell(at), "period": 60, "next_due": spell(at + 60)}
            print(
                json.dumps({"job": f"job-{number % FILE_JOBS}", **times, "verdict": verdict, "generation": "g7"}),
                file=file,
            )
    return [INDOUBT, "watch", "audit", path, "--now", at]


def show(title, costs, baseline):
    print(title)
    for name, cost in costs.items():
        ratio = cost.seconds / costs[baseline].seconds
        print(f"  {name:42} {cost.seconds:6.2f} s {cost.megabytes:5.0f} MB {ratio:6.2f} x the time of {baseline}")


def files(folder):
    path = folder / "plain.jsonl"
    commands = {"audit": write_receipts(path, LINES), "decoding alone": [sys.executable, "-c", DECODE, path]}
    commands["audit, ISO times"] = write_receipts(folder / "iso.jsonl", LINES, format_time)
    for name, terms in (("every", 'every = "60s"'), ("cron", 'cron = "* * * * *"')):
        (config := folder / f"{name}.toml").write_text("".join(f"[jobs.job-{n}]\n{terms}\n" for n in range(FILE_JOBS)))
        commands[f"audit, {name} schedules"] = [*write_receipts(folder / f"{name}.jsonl", LINES), "--config", config]
    commands["audit of 1,000 receipts"] = write_receipts(folder / "small.jsonl", 1000)
    for awk in filter(shutil.which, ("mawk", "gawk")):
        commands[f"{awk}, each job's last line"] = [awk, LAST_LINE, path]
    commands["awk, each job's last fields"] = [shutil.which("mawk") or "awk", LAST_FIELDS, path]
    show(f"{LINES:,} plain receipts", race_commands(commands, 3, cwd=folder), "audit")


def fill(location, receipts_each):
    with closing(open_receipt_store(location, as_lines=False)) as receipt_store:
        jobs = [f"job-{number}" for number in range(DATABASE_JOBS)]
        receipt_store.schedule(dict.fromkeys(jobs, Terms(every=86400.0, grace=300.0)), time.time(), None, is_new=True)
        for first in range(0, DATABASE_JOBS, 100):
            receipts = [Receipt(job, time.time(), "OK") for job in jobs[first : first + 100]] * receipts_each
            receipt_store.ledger.perform(Record(receipts, receipt_store.sealer))
    return [INDOUBT, "watch", "audit", "--db", location]


def year(folder, new_databases):
    """As `watch run` leaves it for a job that runs every minute: a start and an end for each run."""
    start, sealer = time.time() - YEAR_MINUTES * 60, Sealer()
    runs = ((start + minute * 60, f"{minute:016x}") for minute in range(YEAR_MINUTES))
    receipts = [Receipt("job", at, verdict, run=run, clock="host") for at, run in runs for verdict in ("STARTED", "OK")]
    (config := folder / "year.toml").write_text('[jobs.job]\nevery = "1m"')
    commands = {}
    for name, chosen in (("ends alone", receipts[1::2]), ("starts and ends", receipts)):
        path, head = folder / f"{name}.jsonl", Head()
        with closing(open_receipt_store(path, as_lines=True)) as receipt_store, path.open("wb") as file:
            file.writelines(msgspec.json.encode(sealer.extend(head, each, each.at)) + b"\n" for each in chosen)
            receipt_store._beside().put(FILE_HEADS, "job", sealer.close("job", head))
        commands[f"a file, {name}"] = [INDOUBT, "watch", "audit", path, "--config", config]
        for kind, new_database in new_databases.items():
            with closing(open_receipt_store(location := new_database(), as_lines=False)) as receipt_store:
                receipt_store.schedule({"job": Terms(every=60.0, grace=300.0)}, start, None, is_new=False)
                for batch in batched(chosen, 5000, strict=False):
                    receipt_store.ledger.perform(Record(list(batch), sealer))
            commands[f"{kind}, {name}"] = [INDOUBT, "watch", "audit", "--db", location, "--config", config]
    show(
        "A year of a job that runs every minute",
        race_commands(commands, 1, cwd=folder, codes=(0, 1)),
        next(iter(commands)),
    )


def main():
    with tempfile.TemporaryDirectory() as folder, databases() as kinds:
        files(Path(folder))
        year(Path(folder), kinds)
        for kind, new_database in kinds.items():
            short, long = fill(new_database(), 5), fill(new_database(), 50)
            commands = {"--quick, 5 receipts each": [*short, "--quick"], "--quick, 50 each": [*long, "--quick"]}
            commands |= {"with every seal, 5 each": short, "with every seal, 50 each": long}
            show(f"{DATABASE_JOBS:,} jobs in {kind}", race_commands(commands, 3, cwd=folder), next(iter(commands)))


if __name__ == "__main__":
    main()
