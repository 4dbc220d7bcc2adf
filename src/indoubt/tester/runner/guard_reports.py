"""Puts what the guards stopped into the history, with the contract lines that would mend it."""

import glob
import json
from collections.abc import Callable
from fnmatch import fnmatch

from indoubt.history.events import Blocked
from indoubt.tester.boundaries.learning import Observations
from indoubt.tester.contract.model import Contract
from indoubt.tester.engine.journal import Journal
from indoubt.tester.runner.blocked_hosts import advise_on
from indoubt.tester.sandbox.attempts import BlockedAddress, Listening, MovedFolder, RefusedWrite, UnreadableProcess
from indoubt.tester.sandbox.sandbox import Sandbox


class NeedsPrivateLayerError(Exception):
    """The run wrote where it could have a layer of its own, and is to start again with one."""

    def __init__(self, write: RefusedWrite | MovedFolder) -> None:
        self.write = write


class GuardReports:
    """Those of one run."""

    def __init__(
        self,
        contract: Contract,
        sandbox: Sandbox,
        journal: Journal,
        observations: Observations,
        on_problem: Callable[[str, str], None],
    ) -> None:
        self._contract, self._sandbox, self._journal = contract, sandbox, journal
        self._seen, self._on_problem = observations.attempts, on_problem
        self._has_refused_write = False
        self.has_seen_listening = False
        sandbox.attempts.clear()

    def drain(self) -> None:
        attempts = self._sandbox.attempts
        while attempts:
            del attempts[attempt := next(iter(attempts))]
            if attempt in self._seen:
                continue
            self._seen[attempt] = None
            if isinstance(attempt, BlockedAddress) and not is_ignored(self._contract, attempt):
                self._journal.record(Blocked(str(attempt), advise_on(attempt)), "guard")
            elif isinstance(attempt, Listening):
                self.has_seen_listening = True
            elif isinstance(attempt, MovedFolder):
                raise NeedsPrivateLayerError(attempt)
            elif isinstance(attempt, RefusedWrite):
                self._report_write(attempt)
            elif isinstance(attempt, UnreadableProcess):
                self._on_problem(
                    "guard",
                    "a process changed its user, or hid its memory, so the guard could not see what it asked for "
                    "and refused it. Run the agent as the user that starts it",
                )

    def _report_write(self, write: RefusedWrite) -> None:
        if self._sandbox.spec.made_private(write) is not None:
            raise NeedsPrivateLayerError(write)
        if self._has_refused_write:
            return
        self._has_refused_write = True  # the rest may follow from this one
        self._on_problem(
            "guard",
            f"the guard refused a write to {write.path}, because a run may not change your files, and here it cannot "
            "be given a private copy of that place. Use a path relative to the agent's folder, HOME or TMPDIR. "
            "If nothing depends on finding it again, as with a log, add under [agent]:\n"
            f"  ignore_writes = [{json.dumps(glob.escape(write.path))}]",
        )


def is_ignored(contract: Contract, blocked: BlockedAddress) -> bool:
    hosts = ["localhost", blocked.host] if blocked.host.startswith("127.") else [blocked.host]
    names = [*hosts, *(f"{host}:{blocked.port}" for host in hosts)]
    return any(fnmatch(name.lower(), pattern.lower()) for name in names for pattern in contract.network.ignore)
