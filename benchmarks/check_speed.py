"""`indoubt check` on its tuned path, beside `--cold`, on the same cores in one run.

python benchmarks/check_speed.py [CONTRACT ...] [--sample N]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from indoubt.contract.load import load_contract
from indoubt.explorer.baseline import learn_baseline
from indoubt.explorer.check import Options, open_pool
from indoubt.explorer.points import Frontier
from indoubt.history.record import History

SPECIMENS = Path(__file__).parent.parent / "tests" / "specimens"


def time_command(contract, depth):
    """The whole command, start-up and clean runs included: (runs, seconds, CPU seconds)."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "indoubt", "check", contract, "--depth", str(depth), "--json", "--out", out]
        started, cpu = time.monotonic(), sum(os.times()[2:4])
        report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
        return report["runs"], time.monotonic() - started, sum(os.times()[2:4]) - cpu


def schedules_to_depth_two(contract):
    with closing(open_pool(contract, Options())) as pool:
        baseline = learn_baseline(pool)
        frontier = Frontier(contract)
        frontier.extend(0, baseline.history)
        first, _ = frontier.take(2000)
        frontier = Frontier(contract)
        for position, outcome in pool.map(replace(baseline.plan, schedule=schedule) for schedule in first):
            history = History(contract=baseline.history.contract, schedule=first[position], events=outcome.events)
            frontier.extend(position, history)
        return first + frontier.take(2000 - len(first))[0]


def time_cold(contract, schedules):
    """One clean run's seconds, then the seconds and workers' CPU seconds of these fault runs alone."""
    with closing(open_pool(contract, Options(cold=True))) as pool:
        baseline = learn_baseline(pool)
        plan = baseline.plan
        clean_seconds = baseline.outcome.events[-1].time
        started = time.monotonic()
        cpu = sum(outcome.cpu_seconds for _, outcome in pool.map(replace(plan, schedule=s) for s in schedules))
        return clean_seconds, time.monotonic() - started, cpu


def compare(path, sample_size):
    contract = load_contract(Path(path))
    schedules = schedules_to_depth_two(contract)
    sample = random.Random(0).sample(schedules, min(sample_size, len(schedules)))
    clean_seconds, cold_seconds, cold_cpu = time_cold(contract, sample)
    runs, seconds, cpu = time_command(path, 2)
    shallow = time_command(path, 1)[1]
    print(f"{os.path.relpath(path)}, depth 2")
    print(f"  tuned: {runs} runs in {seconds:.1f} s and {cpu:.1f} CPU s, the whole command")
    print(f"  cold:  {len(sample)} runs in {cold_seconds:.1f} s and {cold_cpu:.1f} CPU s, the fault runs alone")
    print(f"  runs per second:     {(runs - 1) / seconds / (len(sample) / cold_seconds):.1f} times --cold")
    print(f"  runs per CPU second: {(runs - 1) / cpu / (len(sample) / cold_cpu):.1f} times --cold")
    print(
        f"  depth 1: {shallow:.1f} s, which is {shallow / clean_seconds:.1f} cold runs of {clean_seconds:.1f} s",
        flush=True,
    )


def main():
    examples = sorted(SPECIMENS.parent.parent.glob("examples/agents/*/faulty"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contracts", nargs="*", default=[SPECIMENS / "langgraph-react-resume", *examples])
    parser.add_argument("--sample", type=int, default=12, help="how many of the fault runs to time cold")
    args = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for path in args.contracts:
        compare(path, args.sample)
    patient = time_command(SPECIMENS / "http-patient-backoff", 1)[1]
    print(f"http-patient-backoff, depth 1: {patient:.2f} s, which is {patient / 30:.3f} of one timeout")


if __name__ == "__main__":
    main()
