"""A worker's stdout and stderr: claims are picked out, and only the end is kept."""

import os
import re
from collections.abc import Callable
from typing import cast, get_args

import msgspec

from indoubt.history.events import TOOL_FAILURES, BranchState, Claim, ClaimStatus, Note
from indoubt.history.schedule import as_text
from indoubt.tester.contract.model import Contract
from indoubt.tester.net.reactor import Reactor
from indoubt.tester.options import Watcher

MAX_OUTPUT_BYTES = 64 * 1024 * 1024
MAX_LINE_BYTES = 1024 * 1024

_TAIL_BYTES = 8192
_EXCEPTION = re.compile(rb"^((?:\w+\.)*[A-Z]\w{0,60})(?::|$)", re.M)


class Stream:
    """One pipe from a process."""

    def __init__(
        self, reactor: Reactor, watcher: Watcher | None, name: str, on_lines: Callable[[bytes], None] | None = None
    ) -> None:
        self.size = 0
        self.tail = b""
        self._reactor = reactor
        self._watcher, self._name, self._on_lines = watcher, name, on_lines
        self._is_closed = False
        self._partial = b""
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        reactor.watch(self._reader, self.drain)

    def drain(self) -> None:
        if self._is_closed:
            return
        while self.size <= MAX_OUTPUT_BYTES:
            try:
                data = os.read(self._reader, 1 << 16)
            except BlockingIOError:
                return
            if not data:
                break
            self.size += len(data)
            self.tail = (self.tail + data)[-_TAIL_BYTES:]
            if self._on_lines is not None or self._watcher is not None:
                lines, _, partial = (self._partial + data).rpartition(b"\n")
                self._partial = partial[: MAX_LINE_BYTES + 1]
                self._pass_on(lines)
        self._reactor.forget(self._reader)

    def close(self) -> None:
        if not self._is_closed:
            self.drain()
            self._is_closed = True
            self._pass_on(self._partial)
            self._reactor.forget(self._reader)
            os.close(self._reader)

    def _pass_on(self, lines: bytes) -> None:
        if lines and self._watcher is not None:
            self._watcher.show_output(self._name, lines)
        if lines and self._on_lines is not None:
            self._on_lines(lines)

    def exception_type(self) -> str | None:
        """The type on the last line of a Python traceback, or in Node's report of an uncaught error."""
        _, heading, rest = self.tail.rpartition(b'\n  File "')
        names = _EXCEPTION.findall(rest)
        names = names if heading else [name for name in names if name.endswith((b"Error", b"Exception"))]
        return names[0].decode() if names else None


class ClaimReader:
    """Finds claims and notes among a worker's lines."""

    def __init__(self, contract: Contract) -> None:
        self._has_jobs = bool(contract.jobs)
        self._takes_notes = bool(contract.workflow and contract.workflow.require)
        self._patterns = [
            (cast(ClaimStatus, status), re.compile(pattern))
            for status, pattern in msgspec.structs.asdict(contract.claims).items()
            if pattern is not None
        ]

    def read(self, block: bytes) -> list[Claim | Note]:
        if not self._patterns and b'"status"' not in block and not (self._takes_notes and b'"note"' in block):
            return []
        lines = (line.strip() for line in block.decode("utf-8-sig", "replace").split("\n"))
        return [claim for line in lines if line and (claim := self._from_json(line) or self._from_pattern(line))]

    def _from_json(self, line: str) -> Claim | Note | None:
        try:
            value = msgspec.json.decode(line) if line.startswith("{") else {}
            if self._takes_notes and "note" in value and "status" not in value:
                return msgspec.convert(value, Note)
        except msgspec.DecodeError, RecursionError:
            return None
        status, effects, branches = str(value.get("status")).lower(), value.get("effects"), value.get("branches")
        if status not in get_args(ClaimStatus):
            return None
        # Only words that we know are kept: free text could hold a secret.
        states = branches.items() if isinstance(branches, dict) else ()
        return Claim(
            status=cast(ClaimStatus, status),
            effects=list(map(as_text, effects)) if isinstance(effects, list) else None,
            job=as_text(value["job"]) if self._has_jobs and value.get("job") else None,
            reason=value["reason"] if value.get("reason") in TOOL_FAILURES else None,
            degraded=value.get("degraded") is True,
            branches={name: state for name, state in states if state in get_args(BranchState)},
        )

    def _from_pattern(self, line: str) -> Claim | None:
        return next((Claim(status) for status, pattern in self._patterns if pattern.search(line)), None)
