"""`indoubt study` beside `indoubt study --cold`, on each database, as whole commands."""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from postgres import Cluster


def seconds_for(*words):
    with tempfile.TemporaryDirectory() as out:
        started = time.monotonic()
        command = [sys.executable, "-m", "indoubt", "study", "--out", out, *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - started


if __name__ == "__main__":
    with closing(Cluster()) as cluster:
        for name, words in (("SQLite", []), ("PostgreSQL", ["--db", cluster.new_database()])):
            tuned, cold = seconds_for(*words), seconds_for(*words, "--cold")
            print(f"{name}: {tuned:.1f} s, and {cold:.1f} s cold: {cold / tuned:.1f} times faster", flush=True)
