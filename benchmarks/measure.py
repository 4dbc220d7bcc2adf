"""What the benchmarks share. Contenders take turns, so that a slow moment of the machine falls on all alike."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
INDOUBT = str(Path(sys.executable).with_name("indoubt"))
CALL_FAULTS = "crash,reset,timeout,error,late_commit,stream_cut,server_crash"

sys.path.insert(0, str(ROOT / "tests"))

# A child's peak starts at its parent's size, so a small process must stand between.
_MEASURE = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
figures = time.perf_counter() - started, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status)
print(*figures, file=open(sys.argv[1], "w"))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def run_command(command, cwd=None, codes=(0,)):
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.NamedTemporaryFile("r") as figures:
        words = [sys.executable, "-S", "-c", _MEASURE, figures.name, *map(str, command)]
        output = subprocess.check_output(words, cwd=cwd, env=variables, text=True)
        seconds, megabytes, code = map(float, figures.read().split())
    assert code in codes, f"{command} exited with {code}: {output[-2000:]}"
    return Cost(seconds, megabytes, output)


def race_commands(commands, rounds=5, **options):
    """The median of each, after a round to warm up."""
    costs = [{name: run_command(command, **options) for name, command in commands.items()} for _ in range(rounds + 1)]
    return {name: sorted(each[name] for each in costs[1:])[rounds // 2] for name in commands}


def rates(contenders, rounds=7):
    """Each contender is a function of a count, and that count."""
    seen = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, (run, count) in contenders.items():
            started = time.perf_counter()
            run(count)
            seen[name].append(count / (time.perf_counter() - started))
    return {name: statistics.median(each[1:]) for name, each in seen.items()}


def peak_megabytes(pid="self"):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


@contextmanager
def databases():
    """For each kind, a function that makes a new one."""
    from postgres import Cluster

    with tempfile.TemporaryDirectory() as folder, closing(Cluster()) as cluster:
        yield {"SQLite": lambda: os.path.join(folder, f"{os.urandom(6).hex()}.db"), "PostgreSQL": cluster.new_database}
