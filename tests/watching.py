"""A receipt store with a clock that the test sets."""

import json
import textwrap
from datetime import datetime
from pathlib import Path

from ledgers import run_sql

from indoubt.watch.audit import Clock, judge_all, told_failures
from indoubt.watch.config import Config, load_config
from indoubt.watch.connect import open_receipt_store
from indoubt.watch.receipts import make_receipt

T0 = 1_788_700_000.0
HOUR, DAY = 3600, 86400


def at(text):
    return datetime.fromisoformat(text).timestamp()


class Desk:
    def __init__(self, kind, location, folder, key=None):
        self.kind, self.location, self.folder = kind, location, folder
        self.is_file = kind in ("plain", "sealed")
        self.receipt_store = open_receipt_store(location, as_lines=self.is_file, key=key)
        self.config, self.now = Config(), T0
        (self.receipt_store if self.is_file else self.receipt_store.ledger.store).now = lambda: self.now

    def configure(self, terms, now=0.0, *, is_new=False):
        (self.folder / "watch.toml").write_text("[jobs.job]\n" + textwrap.dedent(terms))
        self.config = load_config(self.folder / "watch.toml")
        self.receipt_store.schedule(self.config.jobs, now, "tester", is_new=is_new)

    def write(self, now, verdict="OK", **fields):
        self.now, fields = now, {"job": "job", "at": now, "verdict": verdict} | fields
        if self.kind == "plain":
            with open(self.location, "a") as file:
                print(json.dumps(fields), file=file)
        else:
            self.receipt_store.record(make_receipt(fields))

    def audit(self, now, *expected, checks_seals=True):
        self.now = now
        reading = self.receipt_store.read(now, checks_seals=checks_seals)
        return judge_all(self.receipt_store, reading, self.config, Clock("test", now, 0), expected or ["job"])

    def judge(self, now):
        return self.audit(now).jobs[0]

    def state(self, now):
        return self.judge(now).state

    def acknowledge(self, now, seals="any"):
        self.receipt_store.acknowledge("job", now, "tester", None, seals)

    def tell(self, now):
        """As an audit does once it has printed."""
        self.receipt_store.note_reported(told_failures(self.audit(now)))


def rewrite(desk, change):
    """Apply `change` to the list of stored receipts, as text."""
    if desk.is_file:
        path = Path(desk.location)
        path.write_text("".join(f"{line}\n" for line in change(path.read_text().splitlines())))
        return
    rows = run_sql(desk.location, "SELECT key, body FROM indoubt_documents WHERE space = 'receipt' ORDER BY key")
    run_sql(desk.location, "DELETE FROM indoubt_documents WHERE space = 'receipt'")
    keys = [*(key for key, _ in rows), f"{rows[-1][0]}x"]
    for key, body in zip(keys, change([body for _, body in rows]), strict=False):
        run_sql(desk.location, f"INSERT INTO indoubt_documents VALUES ('receipt', '{key}', 1, NULL, '{body}')")


UNSEALED = json.dumps({"job": "job", "at": T0 + 3, "verdict": "OK"})
CHANGES = {
    "changed": lambda lines: [line.replace("FAIL", "OK") for line in lines],
    "first removed": lambda lines: lines[1:],
    "middle removed": lambda lines: [lines[0], lines[2]],
    "tail cut": lambda lines: lines[:2],
    "all removed": lambda lines: [],
    "reordered": lambda lines: [lines[1], lines[0], lines[2]],
    "repeated": lambda lines: [*lines, lines[0]],
    "unsealed": lambda lines: [*lines, UNSEALED],
    "torn": lambda lines: [lines[0], lines[1][:40], lines[2]],
}
