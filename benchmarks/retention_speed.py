"""A server's disk and memory over a million pings, while it keeps each receipt for 20 seconds."""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from measure import INDOUBT, peak_megabytes, run_command
from server_speed import get, load

from servers import ServerProcess  # isort: skip

PINGS, STEPS = 1_000_000, 10


def main(pings):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "watch.toml").write_text('keep = "20s"')
        location = str(folder / "effects.db")
        with closing(ServerProcess(location, "--max-pings", 10**6, "--interval", "2s", cwd=folder)) as server:
            token = server.token("ping", "*")
            ping = load(server.port, lambda client: get(f"/ping/{token}/job{client}"))
            for step in range(1, STEPS + 1):
                count, began = pings // STEPS, time.monotonic()
                ping(-(-count // 64) * 64)
                rate = count / (time.monotonic() - began)
                disk = sum(path.stat().st_size for path in folder.glob("effects.db*")) / 1e6
                memory = peak_megabytes(server.process.pid)
                print(f"{step * count:9,} pings {rate:6,.0f}/s {disk:5.0f} MB on disk {memory:5.0f} MB of memory")
        cost = run_command([INDOUBT, "watch", "audit", "--db", location], folder)
        print(f"An audit of what is left passes in {cost.seconds:.1f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else PINGS)
