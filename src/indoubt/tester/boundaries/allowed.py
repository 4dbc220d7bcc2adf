"""The addresses under `[network] allow`. They are really reached, and get no faults."""

from indoubt.tester.boundaries.base import Accepted, Boundary, Needs
from indoubt.tester.contract.model import Contract
from indoubt.tester.net.dns import is_local
from indoubt.tester.net.endpoints import LOCALHOST, Endpoint
from indoubt.tester.net.forwarding import forward


class AllowedBoundary(Boundary):
    """Each of its endpoints is named for the address that it forwards to."""

    TABLE = "allow"

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        endpoints = []
        for target in dict.fromkeys(contract.network.allow):
            host, _, port = target.rpartition(":")
            if not target.startswith("/"):
                endpoints.append(Endpoint(f"allow {target}", ((LOCALHOST if is_local(host) else host, int(port)),)))
        return Needs(endpoints=endpoints, is_self_contained=not contract.network.allow)

    def accept(self, endpoint: str, accepted: Accepted) -> None:
        host, _, port = endpoint.removeprefix("allow ").rpartition(":")
        forward(accepted[0], (host, int(port)))
