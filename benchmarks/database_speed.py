"""What a run costs on PostgreSQL, beside the same agent's run on SQLite, and with a seed of 100 MB.

Each run is the job and its redelivery, so it has two workers. The clean runs, and the seeding, are not timed.
"""

import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from measure import rates

from indoubt.checker import grade
from indoubt.history.schedule import Fault, Schedule
from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.baseline import learn_baseline
from indoubt.tester.inputs.contract_file import load_contract
from indoubt.tester.options import Options
from indoubt.tester.runner.setup import Setup

SCHEMA = "CREATE TABLE credits (ticket TEXT PRIMARY KEY, note TEXT)"
INSERT = "INSERT INTO credits VALUES ('T', 'late') ON CONFLICT DO NOTHING"
FILL = "INSERT INTO credits SELECT n, repeat('x', 200) FROM generate_series(1, 400000) n"
AGENTS = {
    "SQLAlchemy": """
import os, sys
from sqlalchemy import create_engine, text
with create_engine(os.environ["DATABASE_URL"]).begin() as db:
    db.execute(text(sys.argv[1]))
""",
    "the OpenAI SDK and SQLAlchemy": """
import os, sys
from openai import OpenAI
from sqlalchemy import create_engine, text
OpenAI(timeout=9).chat.completions.create(model="m", messages=[{"role": "user", "content": "Give credit?"}])
with create_engine(os.environ["DATABASE_URL"]).begin() as db:
    db.execute(text(sys.argv[1]))
""",
    "the bare driver": """
import os, sys
if (url := os.environ["DATABASE_URL"]).startswith("sqlite"):
    import sqlite3
    db = sqlite3.connect("app.db")
else:
    import psycopg
    db = psycopg.connect(url)
db.execute(sys.argv[1])
db.commit()
""",
}
ON_SQLITE = 'env = { DATABASE_URL = "sqlite:///app.db" }'
ON_POSTGRES = '[postgres.db]\nenv = "DATABASE_URL"'
PLACES = {
    "SQLite": (ON_SQLITE, SCHEMA),
    "PostgreSQL": (ON_POSTGRES, SCHEMA),
    "100 MB": (ON_POSTGRES, f"{SCHEMA}; {FILL}"),
}
REDELIVERY = Schedule(faults=[Fault(event="worker.exit", ordinal=1, kind="crash")])


def prepare(stack, source, place, seed):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (folder / "agent.py").write_text(source)
    (folder / "indoubt.toml").write_text(
        f'[agent]\ncommand = ["python", "agent.py", "{INSERT}"]\n{place}\n[effects.credit]\ntable = "credits"\n'
        f'[data]\nseed = ["python", "agent.py", "{seed}"]\n[model]\nscript = [{{ say = "Yes." }}]'
    )
    pool = stack.enter_context(closing(Pool(Setup(load_contract(folder), Options()))))
    baseline = learn_baseline(pool)
    assert grade(baseline.history).verdict == "recovered", baseline.outcome.output
    plan = replace(baseline.plan, schedule=REDELIVERY)
    return lambda count: list(pool.map([plan] * count))


if __name__ == "__main__":
    for agent, source in AGENTS.items():
        with ExitStack() as stack:
            measured = rates({name: (prepare(stack, source, *place), 16) for name, place in PLACES.items()}, 5)
        costs = ", ".join(f"{name} {1000 / rate:.0f} ms" for name, rate in measured.items())
        sqlite, postgres, seeded = measured.values()
        print(f"With {agent}, a run takes: {costs}")
        print(f"  PostgreSQL is {sqlite / postgres:.2f} x SQLite, and the seed {postgres / seeded:.2f} x that")
