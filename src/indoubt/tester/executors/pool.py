"""Runs plans in sandboxes, keeping every core busy."""

import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from indoubt.history.schedule import Schedule
from indoubt.tester.boundaries.data.servers import Servers
from indoubt.tester.errors import CannotStartError
from indoubt.tester.executors.isolation import candidate_specs, unguarded_spec
from indoubt.tester.executors.seeding import make_seed
from indoubt.tester.net.tls import Authority
from indoubt.tester.probe.orders import Configure
from indoubt.tester.runner.derivation import StartAgainError
from indoubt.tester.runner.environment import init_launch, worker_variables, wrappers_variables
from indoubt.tester.runner.guard_reports import NeedsPrivateLayerError
from indoubt.tester.runner.plan import Plan, RunOutcome, Seed
from indoubt.tester.runner.preloading import ForkServer, Preloading
from indoubt.tester.runner.runner import Host, Runner
from indoubt.tester.runner.setup import Setup
from indoubt.tester.sandbox.attempts import MovedFolder, PrivateWrite, RefusedWrite
from indoubt.tester.sandbox.layers import CannotResetError
from indoubt.tester.sandbox.sandbox import NoFilterError, NoIsolationError, Sandbox, StaleForkError
from indoubt.tester.sandbox.scratch import Scratch
from indoubt.tester.sandbox.spec import SandboxSpec
from indoubt.tester.support import need_linux

# A run that sleeps in real time lends its core to another, up to these limits.
SANDBOXES_PER_CORE = 16
MAX_SANDBOXES = 64
MAX_BYTES_IN_COPIES = 2**30
_ENTRY_BYTES = 4096
MAX_NOTED_WRITES = 10
MAX_PLAYS = 12  # of one run, each with other recorded lives


def count_cores() -> int:
    return len(os.sched_getaffinity(0))


@dataclass
class _SeedingHost:
    """What a seed imports is no part of the agent's fork server."""

    setup: Setup
    authority: Authority | None
    servers: Servers
    seed: Seed | None
    preloading: Preloading = field(default_factory=Preloading)

    def note_sleep(self, sandbox: Sandbox, is_asleep: bool) -> None:
        pass


class Pool:
    """The sandboxes of one check. They are replaced when a run shows that more of the files must be private."""

    def __init__(self, setup: Setup, *, traces_reads: bool = False) -> None:
        need_linux()
        self.setup = setup
        self.can_fork = setup.can_fork
        self.preloading = Preloading(ForkServer(setup.program.runtime) if setup.can_fork else None)
        self.outside_writes: dict[PrivateWrite, None] = {}  # the first few of any run
        self._scratch = Scratch()
        self.servers = Servers()
        self.seed: Seed | None = None
        self._sandboxes: list[Sandbox] = []
        self._free: list[Sandbox] = []
        self._asleep: set[Sandbox] = set()
        self._template: Sandbox | None = None
        self._template_lock = threading.Lock()
        self._lock = threading.Lock()
        self._is_closed = False
        self._threads = ThreadPoolExecutor(MAX_SANDBOXES + 1)
        try:
            self.authority = None
            if any(endpoint.has_tls for endpoint in setup.endpoints):
                self.authority = Authority(self._scratch.path, also_system=bool(setup.contract.network.allow))
            self._open_strongest(traces_reads)
            self.seed = make_seed(setup, self._run_to_seed)
        except BaseException:
            self.close()
            raise
        jobs = 1 if self.takes_turns or setup.options.watcher else setup.options.jobs
        self._cores = min(jobs or count_cores(), MAX_SANDBOXES)
        self._most_runs = self._cores if jobs else min(self._cores * SANDBOXES_PER_CORE, MAX_SANDBOXES)

    @property
    def takes_turns(self) -> bool:
        """Whether two runs at once would meet at one address."""
        shares_ports = not self.spec.has_namespaces and bool(self.setup.own_ports)
        return shares_ports or any(needs.takes_turns for needs in self.setup.needs.values())

    @property
    def can_save(self) -> bool:
        """Whether a run's state is all in its files and its boundaries' values, and all sandboxes look alike."""
        return self.spec.has_namespaces and all(needs.is_self_contained for needs in self.setup.needs.values())

    def run_first(self, plan: Plan) -> RunOutcome:
        """Run a fresh worker, while a fork server loads each library as soon as that worker has."""
        first = self._take_sandbox()
        running = self._threads.submit(self._run_anywhere, plan, first)
        follower = None if self._template or not self.can_fork else self._take_sandbox()
        with suppress(StaleForkError):  # the next run meets it again, and sees to it
            while self.can_fork and not wait([running], timeout=0.005).done:
                with self._template_lock:
                    self._warm_unused(follower or self._template)
        outcome = running.result()
        if follower is not None:
            self._free.append(follower)
        elif self.can_fork and first in self._free:
            self._free.remove(first)
            self._discard(first)  # a new copy of the template is quicker than catching up
        if self.preloading.server is None and self.preloading.behind_wrapper is not None:
            self.preloading.server, self.can_fork = self.preloading.behind_wrapper, True
            self._switch_to(replace(self.spec))
        return outcome

    def run(self, plan: Plan) -> RunOutcome:
        return self._threads.submit(self._run_anywhere, plan).result()

    def map(self, plans: Iterable[Plan]) -> Iterator[tuple[int, RunOutcome]]:
        """Each plan's position and outcome, as it finishes."""
        pending = enumerate(plans)
        running: dict[Future[RunOutcome], int] = {}
        finished: list[tuple[int, RunOutcome]] = []
        while True:
            room = min(self._cores + len(self._asleep), self._most_runs, self._room_for_copies()) - len(running)
            for index, plan in islice(pending, max(0, room)):
                running[self._threads.submit(self._run_anywhere, plan)] = index
            yield from finished
            if not running:
                return
            done = wait(running, timeout=0.05, return_when=FIRST_COMPLETED).done
            finished = [(running.pop(future), future.result()) for future in done]

    def note_sleep(self, sandbox: Sandbox, is_asleep: bool) -> None:
        if is_asleep:
            self._asleep.add(sandbox)
        else:
            self._asleep.discard(sandbox)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for sandbox in self._sandboxes:
                sandbox.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for sandbox in reversed(self._sandboxes):
            sandbox.close()
        self.servers.close()
        self._scratch.close()

    def _room_for_copies(self) -> int:
        size = sum(self.servers.seed_bytes.values())
        if self.spec.copies_project:
            size += self.spec.copy_plan.size_bytes + _ENTRY_BYTES * len(self.spec.copy_plan.kinds)
        return max(1, MAX_BYTES_IN_COPIES // max(1, size))

    def _run_to_seed(self, setup: Setup, seed: Seed | None) -> RunOutcome:
        host = _SeedingHost(setup, self.authority, self.servers, seed)
        plan = Plan(Schedule(), jumps=True, is_seeding=True)
        return self._threads.submit(self._run_anywhere, plan, None, host).result()

    def _open_strongest(self, traces_reads: bool) -> None:
        refusal = ""
        for spec in candidate_specs(self.setup, self._scratch.path, traces_reads=traces_reads):
            if spec.has_namespaces and refusal.startswith("unshare"):
                continue
            try:
                self._switch_to(spec)
            except NoIsolationError as error:
                refusal = str(error)
            except NoFilterError as error:
                self._switch_to(unguarded_spec(self.setup, spec, str(error)))
                return
            else:
                return
        raise CannotStartError(f"its sandbox could not be set up: {refusal}")

    def _switch_to(self, spec: SandboxSpec) -> None:
        """Making the first sandbox shows whether this system permits the spec at all."""
        template = self._launch(spec, is_template=True) if spec.has_namespaces else None
        first = self._launch(spec) if template is None else self._keep(Sandbox(spec, template))
        self.spec, self._template = spec, template
        self._free.append(first)

    def _launch(self, spec: SandboxSpec, *, is_template: bool = False) -> Sandbox:
        server = self.preloading.server
        sandbox = self._keep(Sandbox(spec, partial(init_launch, self.setup, server), is_template=is_template))
        sandbox.variables = worker_variables(self.setup, sandbox, self.authority)
        own = None if server is None else wrappers_variables(server, sandbox.workspace)
        sandbox.send(Configure(sandbox.variables, own))
        return sandbox

    def _keep(self, sandbox: Sandbox) -> Sandbox:
        with self._lock:
            self._sandboxes.append(sandbox)
            if self._is_closed:
                sandbox.interrupt()
        return sandbox

    def _discard(self, sandbox: Sandbox) -> None:
        with self._lock:
            self._sandboxes.remove(sandbox)
        sandbox.close()
        shutil.rmtree(sandbox.folder, ignore_errors=True)

    def _take_sandbox(self) -> Sandbox:
        with suppress(IndexError):
            while (sandbox := self._free.pop()).spec is not self.spec:
                self._discard(sandbox)
            return sandbox
        if not self.spec.has_namespaces:
            return self._launch(self.spec)
        with self._template_lock:
            assert self._template is not None
            self._warm_unused(self._template)
            return self._keep(Sandbox(self.spec, self._template))

    def _make_private(self, write: RefusedWrite | MovedFolder) -> None:
        with self._template_lock:
            if (spec := self.spec.made_private(write)) is None:  # another run has seen to it
                return
            try:
                self._switch_to(spec)
            except NoIsolationError:
                self._switch_to(self.spec.without_overlay_for(write))

    def _stop_preloading(self, stale: StaleForkError) -> None:
        with self._template_lock:
            if self.preloading.cut(stale.library, stale.reason):
                self._switch_to(replace(self.spec))

    def _warm(self, sandbox: Sandbox) -> None:
        if self.can_fork and not sandbox.preload(self.preloading.tasks):
            self.can_fork = False

    def _warm_unused(self, sandbox: Sandbox | None) -> None:
        try:
            if sandbox is not None:
                self._warm(sandbox)
        except CannotResetError:  # nothing but a library has changed its files
            self.can_fork = False

    def _run_anywhere(self, plan: Plan, sandbox: Sandbox | None = None, host: Host | None = None) -> RunOutcome:
        plays = 0
        while True:
            try:
                sandbox = sandbox or self._take_sandbox()
                if plan.forks:
                    self._warm(sandbox)
                outcome = Runner(host or self, sandbox, replace(plan, forks=plan.forks and self.can_fork)).perform()
            except StartAgainError as again:
                plays += 1
                lives = plan.lives if plays < MAX_PLAYS else None
                plan = replace(plan, chosen_lives=again.chosen_lives, lives=lives)
                continue
            except NeedsPrivateLayerError as needed:
                self._make_private(needed.write)
            except StaleForkError as stale:
                self._stop_preloading(stale)
            except CannotResetError:
                pass
            else:
                self._free.append(sandbox)
                if sandbox.spec.outside_layers and len(self.outside_writes) < MAX_NOTED_WRITES:
                    attempts = outcome.observations.attempts
                    self.outside_writes |= {each: None for each in attempts if isinstance(each, PrivateWrite)}
                return outcome
            finally:
                self._asleep.discard(sandbox)
            if sandbox is not None:
                self._discard(sandbox)
            sandbox = None
