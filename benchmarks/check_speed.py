"""`indoubt check` on its tuned path, beside `--cold`, on the same cores in one run.

python benchmarks/check_speed.py [CONTRACT] [--sample N]
"""

import argparse
import json
import os
import random
import statistics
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
        limits = {"redeliver": contract.agent.redeliver, "restarts": contract.agent.restarts}
        frontier = Frontier()
        frontier.extend(0, baseline.history, **limits)
        first, _ = frontier.take(2000)
        frontier = Frontier()
        for position, outcome in pool.map(replace(baseline.plan, schedule=schedule) for schedule in first):
            history = History(contract=baseline.history.contract, schedule=first[position], events=outcome.events)
            frontier.extend(position, history, **limits)
        return first + frontier.take(2000 - len(first))[0]


def time_cold(contract, schedules):
    """One clean run's seconds, then the seconds and workers' CPU seconds of these fault runs alone."""
    with closing(open_pool(contract, Options(cold=True))) as pool:
        plan = learn_baseline(pool).plan
        clean_seconds = statistics.median(pool.run(plan).events[-1].time for _ in range(3))
        started = time.monotonic()
        cpu = sum(outcome.cpu_seconds for _, outcome in pool.map(replace(plan, schedule=s) for s in schedules))
        return clean_seconds, time.monotonic() - started, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contract", nargs="?", default=str(SPECIMENS / "langgraph-react-resume"))
    parser.add_argument("--sample", type=int, default=30, help="how many of the fault runs to time cold")
    args = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    contract = load_contract(Path(args.contract))

    schedules = schedules_to_depth_two(contract)
    sample = random.Random(0).sample(schedules, min(args.sample, len(schedules)))
    clean_seconds, cold_seconds, cold_cpu = time_cold(contract, sample)
    runs, seconds, cpu = time_command(args.contract, 2)
    shallow = statistics.median(time_command(args.contract, 1)[1] for _ in range(3))
    patient = statistics.median(time_command(str(SPECIMENS / "http-patient-backoff"), 1)[1] for _ in range(3))

    print(f"{Path(args.contract).name}, depth 2")
    print(f"  tuned: {runs} runs in {seconds:.1f} s and {cpu:.1f} CPU s, the whole command")
    print(f"  cold:  {len(sample)} runs in {cold_seconds:.1f} s and {cold_cpu:.1f} CPU s, the fault runs alone")
    print(f"  runs per second:     {(runs - 1) / seconds / (len(sample) / cold_seconds):.1f} times --cold")
    print(f"  runs per CPU second: {(runs - 1) / cpu / (len(sample) / cold_cpu):.1f} times --cold")
    print(f"depth 1: {shallow:.1f} s, which is {shallow / clean_seconds:.1f} cold runs of {clean_seconds:.1f} s")
    print(f"http-patient-backoff, depth 1: {patient:.2f} s, which is {patient / 30:.3f} of one timeout")


if __name__ == "__main__":
    main()
