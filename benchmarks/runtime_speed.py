"""Runs per second beside those of an earlier commit, for agents that it was slow on; and two large checks, whole.

python benchmarks/runtime_speed.py [--commit COMMIT] [--no-large]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import CALL_FAULTS, INDOUBT, ROOT, run_command

AGENTS = ROOT / "benchmarks" / "agents"
SETS_VARIABLES = 'import os\nos.environ["LANGCHAIN_PROJECT"] = "refunds"\nos.environ["OPENAI_LOG"] = "error"\n'


def check(program, contract, *words):
    with tempfile.TemporaryDirectory() as out:
        cost = run_command([*program, "check", contract, "--json", "--out", out, *words], codes=(0, 1))
    return json.loads(cost.output), cost


def check_out(commit, folder):
    """The command that runs that commit's indoubt."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "src"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    start = f"import sys; sys.path.insert(0, '{folder}/src'); from indoubt.cli import main; sys.exit(main())"
    return [sys.executable, "-c", start]


def agent_that_sets_variables(folder):
    agent = shutil.copytree(ROOT / "tests" / "specimens" / "langgraph-react-resume", folder / "variables")
    (agent / "agent.py").write_text(SETS_VARIABLES + (agent / "agent.py").read_text())
    return agent


def beside_earlier(commit):
    print(f"Runs per second, with the faults at calls, beside {commit}")
    with tempfile.TemporaryDirectory() as folder:
        earlier = check_out(commit, folder)
        agents = {
            "LangGraph, variables set first, depth 1": (agent_that_sets_variables(Path(folder)), 1),
            "Node, depth 2": (AGENTS / "keyed-node.toml", 2),
            "curl, depth 2": (AGENTS / "keyed-curl.toml", 2),
        }
        for name, (contract, depth) in agents.items():
            old, old_cost = check(earlier, contract, "--depth", depth)
            new, new_cost = check([INDOUBT], contract, "--depth", depth, "--faults", CALL_FAULTS)
            ratio = (new["runs"] / new_cost.seconds) / (old["runs"] / old_cost.seconds)
            then, now = f"{old['runs']} in {old_cost.seconds:.1f} s", f"{new['runs']} in {new_cost.seconds:.1f} s"
            print(f"  {name:40} {then}, and now {now}: {ratio:.1f} x")


def large_checks():
    print("All of depth 2, with the faults at calls")
    for name in ("forty-calls", "forty-calls-retrying"):
        report, cost = check([INDOUBT], AGENTS / f"{name}.toml", "--faults", CALL_FAULTS, "--max-runs", 10**6)
        counts = f"{report['runs']:,} runs, {report['derived_runs']:,} derived"
        print(f"  {name:22} {counts}, {cost.seconds:.0f} s, {cost.megabytes:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="1a38113")
    parser.add_argument("--no-large", action="store_true")
    args = parser.parse_args()
    beside_earlier(args.commit)
    if not args.no_large:
        large_checks()


if __name__ == "__main__":
    main()
