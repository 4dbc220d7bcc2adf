"""What all the runs of a check have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from indoubt.tester.boundaries.base import Boundary, Needs
from indoubt.tester.boundaries.registry import BOUNDARIES
from indoubt.tester.contract.model import Contract
from indoubt.tester.net.endpoints import Endpoint
from indoubt.tester.options import Options
from indoubt.tester.runtimes.program import Program, resolve_program
from indoubt.tester.sandbox.clock_readings import can_shift_readings

HAND_OVER_ENDPOINT = "hand-over"


@dataclass(frozen=True)
class Setup:
    """A contract and the user's options, with what follows from them."""

    contract: Contract
    options: Options
    substitutes: Mapping[str, Any] = field(default_factory=dict)
    _programs: dict[tuple[str, ...], Program] = field(default_factory=dict)

    @cached_property
    def program(self) -> Program:
        return resolve_program(self.contract, self.contract.agent.command, self.options.program)

    @cached_property
    def needs(self) -> dict[type[Boundary], Needs]:
        faults = self.options.schedule.faults if self.options.schedule else []
        struck = frozenset(fault.event for fault in faults)
        return {boundary: boundary.needs(self.contract, struck) for boundary in BOUNDARIES}

    @cached_property
    def endpoints(self) -> tuple[Endpoint, ...]:
        own = [Endpoint(HAND_OVER_ENDPOINT, is_for_probe=True)] if self.hands_over else []
        return (*(endpoint for needs in self.needs.values() for endpoint in needs.endpoints), *own)

    @cached_property
    def functions(self) -> list[str]:
        """The dotted paths that the probe wraps."""
        return [path for needs in self.needs.values() for path in needs.functions]

    @cached_property
    def stdio_servers(self) -> dict[str, list[str]]:
        return {name: words for needs in self.needs.values() for name, words in needs.stdio_servers.items()}

    @cached_property
    def own_ports(self) -> frozenset[int]:
        """Those that the agent and its helpers listen on."""
        agent = self.contract.agent
        request = agent.trigger.request if agent.trigger else None
        urls = [url for url in (agent.ready, request and request.split()[-1]) if url and url.startswith("http://")]
        ports = frozenset(urlsplit(url).port or 80 for url in urls)
        return ports.union(*(needs.own_ports for needs in self.needs.values()))

    @cached_property
    def has_storage(self) -> bool:
        return any(needs.has_storage for needs in self.needs.values())

    @property
    def programs(self) -> list[Program]:
        """The agent's steps, and all that the boundaries start beside it."""
        helpers = (words for needs in self.needs.values() for words in needs.commands)
        return [self.program, *map(self.resolve, [*self.contract.agent.then, *helpers])]

    @property
    def can_fork(self) -> bool:
        return self.program.runtime.can_fork and not self.options.cold

    @property
    def hands_over(self) -> bool:
        """Whether a Python that the agent's command starts may let a fork run in its place."""
        return self.program.runtime.may_be_wrapper and not self.options.cold

    @property
    def has_clock(self) -> bool:
        """Whether the agent's own waits and readings of the time are surely on the virtual clock."""
        return self.program.runtime.has_probe and not self.options.cold

    @property
    def has_native_clock(self) -> bool:
        """Whether its waits may be skipped from outside. A database would not know of that."""
        is_alone = not (self.has_storage or self.contract.network.allow)
        return is_alone and not (self.program.runtime.has_probe or self.options.cold) and can_shift_readings()

    def resolve(self, words: list[str]) -> Program:
        key = tuple(words)
        if key not in self._programs:
            self._programs[key] = resolve_program(self.contract, list(words), self.options.program)
        return self._programs[key]
