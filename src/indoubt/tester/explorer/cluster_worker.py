"""A check's presence on one cluster worker: the agent's files, and a warm pool to run them in."""

import asyncio
import pickle
import shutil
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from indoubt import __version__
from indoubt.common.inputs import InputError
from indoubt.history.events import WorkerExit
from indoubt.history.record import Terms
from indoubt.history.schedule import Schedule
from indoubt.tester.contract.model import Contract
from indoubt.tester.errors import CannotStartError
from indoubt.tester.executors.local import LocalRuns, Result, can_save, parent_of
from indoubt.tester.executors.pool import Pool
from indoubt.tester.executors.project import project_files
from indoubt.tester.explorer.baseline import Baseline, learn_baseline
from indoubt.tester.explorer.derived import plan_exploration
from indoubt.tester.options import Options
from indoubt.tester.runner.plan import Plan
from indoubt.tester.runner.setup import Setup

MAX_SHIPPED_BYTES = 256 * 2**20
IDLE_SECONDS = 60

_LEAST_CHILDREN = 4


@dataclass(frozen=True)
class Kit:
    """All that a worker needs in order to run a check's schedules."""

    version: str
    contract: Contract
    options: Options
    plan: Plan
    terms: Terms
    derives: bool
    files: dict[Path, tuple[int, bytes]]  # by their absolute paths, with their modes


def pack(setup: Setup, options: Options, baseline: Baseline, sources: list[Path], *, derives: bool) -> Kit:
    contract, files, room = setup.contract, {}, MAX_SHIPPED_BYTES
    named = [path for pattern in contract.agent.files for path in contract.folder.glob(pattern)]
    copied = [path for source in named for path in (source, *source.rglob("*")) if path.is_file()]
    results = options.progress_file and options.progress_file.parent
    for path in {*sources, *copied, *project_files(contract.folder, results)}:
        status = path.stat()
        if (room := room - status.st_size) < 0:
            limit = MAX_SHIPPED_BYTES // 2**20
            raise InputError(f"--cluster: {contract.folder} holds over {limit} MiB; give the agent a folder of its own")
        files[path] = status.st_mode, path.read_bytes()
    # A worker that has this very interpreter uses it, and any other looks on its PATH.
    program = None if Path(setup.program.found) in files else setup.program.found
    # Each of the worker's threads has a batch of its own.
    kept = Options(
        jobs=1, cold=options.cold, unguarded=options.unguarded, keep_payloads=options.keep_payloads, program=program
    )
    return Kit(__version__, contract, kept, baseline.plan, baseline.history.contract, derives, files)


def _job_of(terms: Terms) -> list[str]:
    return sorted(msgspec.json.encode(each, order="sorted").decode() for each in terms.expected)


class _WorkerCheck:
    """One check's files and pool on this worker."""

    def __init__(self, kit: Kit) -> None:
        if kit.version != __version__:
            raise CannotStartError(f"a worker has indoubt {__version__}, and this is {kit.version}")
        self.active, self.last_used = 0, time.monotonic()
        with ExitStack() as stack:
            root = Path(tempfile.mkdtemp(prefix="indoubt-")).resolve()
            stack.callback(shutil.rmtree, root, ignore_errors=True)
            (folder := root.joinpath(*kit.contract.folder.parts[1:])).mkdir(parents=True)
            for path, (mode, content) in kit.files.items():
                (target := root.joinpath(*path.parts[1:])).parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
                target.chmod(mode & 0o777)
            contract = replace(kit.contract, folder=folder, path=None)
            try:
                self.pool = stack.enter_context(closing(Pool(Setup(contract, kit.options))))
            except InputError as error:
                raise CannotStartError(str(error)) from None
            own = learn_baseline(self.pool)
            if not own.can_explore or _job_of(own.history.contract) != _job_of(kit.terms):
                ended = next((event.error for event in own.history.events if isinstance(event, WorkerExit)), None)
                raise CannotStartError(
                    f"the clean run does not do what it does here{f' (it died of {ended})' if ended else ''}. Workers "
                    "need the agent's libraries, and hidden files are shipped only if `[agent] files` names them"
                )
            own.plan = replace(kit.plan, forks=kit.plan.forks and own.plan.forks)
            self._plan, self._terms = plan_exploration(self.pool, own, derives=kit.derives), kit.terms
            self.close = stack.pop_all().close

    def run(self, schedules: list[Schedule], *, saves: bool) -> list[Result]:
        """A parent may have run on another worker. One with enough children runs again here, for its savepoints."""
        runs = LocalRuns(self.pool, self._plan, self._terms)
        if can_save(self.pool, self._plan):
            parents = {each.fingerprint(): each for each in map(parent_of, schedules) if each.faults}
            children = Counter(parent_of(schedule).fingerprint() for schedule in schedules)
            list(runs.run([each for key, each in parents.items() if children[key] >= _LEAST_CHILDREN], saves=True))
        results = dict(runs.run(schedules, saves=saves and self.pool.can_save))
        return [results[position] for position in range(len(schedules))]


_lock = threading.Lock()
_checks: dict[str, _WorkerCheck] = {}


def run(order: bytes, kit: bytes) -> bytes:
    check, schedules, saves = msgspec.json.decode(order, type=tuple[str, list[Schedule], bool])
    with _lock:
        if check not in _checks:
            _checks[check] = _WorkerCheck(pickle.loads(kit))
            threading.Thread(target=_close_when_idle, args=[check], daemon=True).start()
        running = _checks[check]
        running.active += 1
    try:
        return msgspec.msgpack.encode(running.run(schedules, saves=saves))
    finally:
        with _lock:
            running.active, running.last_used = running.active - 1, time.monotonic()


async def close(check: str) -> None:
    """Dask calls this on the worker's event loop, which must not wait."""
    await asyncio.to_thread(_close, check, 0)


def _close_when_idle(check: str) -> None:
    """For a check that died without saying so."""
    while check in _checks:
        time.sleep(IDLE_SECONDS / 10)
        _close(check, IDLE_SECONDS)


def _close(check: str, idle_seconds: float) -> None:
    with _lock:
        running = _checks.get(check)
        if running is None or (
            idle_seconds and (running.active or time.monotonic() < running.last_used + idle_seconds)
        ):
            return
        del _checks[check]
    running.close()
