"""`indoubt check` on its tuned path, beside `--cold`, on the same cores in one run; and through each interface.

python benchmarks/check_speed.py [CONTRACT ...] [--sample N]
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from measure import CALL_FAULTS, INDOUBT, ROOT, race_commands, run_command

from indoubt.tester.executors.pool import Pool
from indoubt.tester.explorer.baseline import learn_baseline
from indoubt.tester.explorer.shards import read_shards
from indoubt.tester.inputs.contract_file import load_contract
from indoubt.tester.options import Options
from indoubt.tester.runner.setup import Setup

SPECIMENS, AGENTS = ROOT / "tests" / "specimens", ROOT / "benchmarks" / "agents"
LARGE_RUNS = 400


def time_check(contract, *words):
    """The whole command, start-up, clean runs and reports included. As one shard, which writes out its runs."""
    with tempfile.TemporaryDirectory() as out:
        cpu = sum(os.times()[2:4])
        cost = run_command(
            [INDOUBT, "check", contract, "--shard", "1/1", "--faults", CALL_FAULTS, "--out", out, *words],
            codes=(0, 1, 3),
        )
        cpu = sum(os.times()[2:4]) - cpu
        return read_shards([Path(out)])[0].report, cost, cpu


def time_cold(contract, schedules):
    """The seconds, and the workers' CPU seconds, of these fault runs alone."""
    with closing(Pool(Setup(load_contract(Path(contract)), Options(cold=True)))) as pool:
        plan, started = learn_baseline(pool).plan, time.monotonic()
        cpu = sum(outcome.cpu_seconds for _, outcome in pool.map(replace(plan, schedule=s) for s in schedules))
        return time.monotonic() - started, cpu


def beside_cold(contract, sample_size, prune="sound"):
    most = LARGE_RUNS if AGENTS in Path(contract).resolve().parents else 2000
    report, cost, cpu = time_check(contract, "--max-runs", most, "--prune", prune)
    schedules = [run.schedule for run in report.graded_runs[1:]]
    sample = random.Random(0).sample(schedules, min(sample_size, len(schedules)))
    cold_seconds, cold_cpu = (total / len(sample) for total in time_cold(contract, sample))
    # What was pruned, a cold check would have had to run.
    whole = report.runs - 1 + (0 if report.left_out else sum(report.skipped.values()))
    by_clock, by_cpu = whole * cold_seconds / cost.seconds, whole * cold_cpu / cpu
    figures = f"{report.runs:5} runs {cost.seconds:5.1f} s {cost.megabytes:4.0f} MB"
    print(f"  {os.path.relpath(contract, ROOT):45} {figures} {by_clock:5.1f} x by the clock {by_cpu:5.1f} x by CPU")


def pruning():
    print("Runs for a complete check at depth 2, counted once depth 1 has run")
    for name in ("forty-calls", "forty-calls-retrying"):
        singles = time_check(AGENTS / f"{name}.toml", "--depth", 1)[0].runs
        report = time_check(AGENTS / f"{name}.toml", "--prune", "likely", "--max-runs", singles + 1)[0]
        likely = report.runs + report.left_out
        sound = likely + report.skipped["rejoined"]
        none = sound + report.skipped["same_state"]
        fewer = f"sound {sound:,} ({none / sound:.1f} x fewer), likely {likely:,} ({none / likely:.1f} x)"
        print(f"  {name:22} none {none:,}, {fewer}")


def interfaces():
    print("Depth 1 through each interface")
    for contract in (SPECIMENS / "http-patient-backoff" / "indoubt.toml", AGENTS / "forty-calls-retrying.toml"):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(contract, f"{folder}/indoubt.toml")
            shutil.copy(contract.with_name("agent.py"), folder)
            commands = {
                "command": [INDOUBT, "check", "--depth", 1],
                "Python": [sys.executable, "-c", "import indoubt; indoubt.check(depth=1)"],
                "pytest": [sys.executable, "-m", "pytest", "--indoubt-depth", 1],
            }
            costs = race_commands(commands, 1, cwd=folder)
        cells = (f"{name} {cost.seconds:.2f} s, {cost.megabytes:.0f} MB" for name, cost in costs.items())
        print(f"  {os.path.relpath(contract, ROOT)}: {'; '.join(cells)}")


def main():
    examples = sorted(ROOT.glob("examples/agents/*/faulty"))
    large = [AGENTS / f"{name}.toml" for name in ("forty-calls", "hundred-writes", "megabyte")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contracts", nargs="*")
    parser.add_argument("--sample", type=int, default=12, help="how many of the fault runs to time cold")
    args = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    print("Depth 2, and how many times faster it is than --cold")
    for contract in args.contracts or [SPECIMENS / "langgraph-react-resume", *examples, *large]:
        beside_cold(contract, args.sample)
    if not args.contracts:
        print("The first again, with --prune likely")
        beside_cold(SPECIMENS / "langgraph-react-resume", args.sample, "likely")
        pruning()
        interfaces()


if __name__ == "__main__":
    main()
