"""What a run on a Dask cluster costs the tester and the scheduler; and what the tester holds over 100,000 runs."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from measure import CALL_FAULTS, INDOUBT, ROOT

from clusters import DaskCluster  # isort: skip
from support import ENVIRONMENT  # isort: skip

SMALL = ROOT / "tests" / "specimens" / "http-batch-stable-keys"
LONG_RUNS = 100_000


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def descendants(pid):
    try:
        listings = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # it has just ended
        return 0
    return sum(1 + descendants(child) for listing in listings for child in listing.split())


def sample_check(words, look):
    """`look` at the tester every so often, with how many runs it has finished."""
    with tempfile.TemporaryDirectory() as out:
        command, samples, runs, place = [INDOUBT, "check", *map(str, words), "--json", "--out", out], [], 0, 0
        with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as check:
            while check.poll() is None and not Path(out, "receipt.json").exists():
                time.sleep(0.2)
                try:
                    with next(Path(out).glob("progress-*")).open("rb") as progress:
                        progress.seek(place)
                        runs, place = runs + progress.read().count(b"\n"), progress.tell()
                    samples.append((runs, look(check.pid)))
                except StopIteration, OSError:
                    continue
            return json.loads(check.stdout.read()), samples


def cluster_costs(workers):
    print(f"CPU time for each run on a cluster of {workers}")
    forty = ROOT / "benchmarks" / "agents" / "forty-calls-retrying.toml"
    with tempfile.TemporaryDirectory() as folder, closing(DaskCluster(Path(folder), workers=workers)) as cluster:
        for contract, runs in ((SMALL, 2400), (forty, 1200)):
            words = [contract, "--cluster", cluster.address, "--max-runs", runs, "--faults", CALL_FAULTS]
            look = lambda pid: (cpu_seconds(pid), cpu_seconds(cluster.scheduler.pid), time.monotonic())  # noqa: E731
            _, samples = sample_check(words, look)
            (first, before), (last, after) = next(each for each in samples if each[0] > runs / 2), samples[-2]
            tester, scheduler, clock = ((new - old) / (last - first) for old, new in zip(before, after, strict=True))
            costs = f"tester {tester * 1000:.2f} ms, scheduler {scheduler * 1000:.2f} ms"
            print(
                f"  {contract.stem}: {costs}, so {1 / max(tester, scheduler):.0f} runs/s at most; {1 / clock:.0f} here"
            )


def endurance():
    def look(pid):
        megabytes = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        return megabytes, len(os.listdir(f"/proc/{pid}/fd")), descendants(pid)

    report, samples = sample_check([SMALL, "--depth", 4, "--faults", CALL_FAULTS, "--max-runs", LONG_RUNS], look)
    print(f"The tester over {report['runs']:,} runs in {report['seconds']:.0f} s: the most that it held")
    for start in range(0, report["runs"], 10_000):
        held = [figures for runs, figures in samples if start <= runs < start + 10_000]
        megabytes, descriptors, processes = map(max, zip(*held, strict=True))
        print(f"  from run {start:6,}: {megabytes:4.0f} MB, {descriptors:3} descriptors, {processes:2} processes")


if __name__ == "__main__":
    cluster_costs(1)
    cluster_costs(2)
    endurance()
