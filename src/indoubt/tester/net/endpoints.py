"""Where an agent finds a stand-in."""

from dataclasses import dataclass, field

LOCALHOST = "localhost"  # stands for every loopback address

Address = tuple[str, int]


@dataclass(frozen=True)
class Endpoint:
    """One listening socket of a sandbox."""

    name: str
    addresses: tuple[Address, ...] = ()  # a connection to any of these arrives here instead. A host may have a *
    variables: dict[str, str] = field(default_factory=dict, hash=False)  # in which {port} is the one it listens on
    has_tls: bool = False
    is_for_probe: bool = False  # a socket file of this name in the sandbox's folder, rather than a port
    socket_files: tuple[str, ...] = ()  # patterns of the agent's own, whose connections then arrive at that file
    is_usual: bool = False  # its addresses give way to any that the contract names
    is_chosen: bool = False  # the contract chose its addresses and variables, in the table that it is named for


def web_addresses(host: str | None) -> tuple[Address, ...]:
    """For a contract's `host`, which may end in a port."""
    if host is None:
        return ()
    name, _, port = host.partition(":")
    return ((name, int(port)),) if port else ((name, 443), (name, 80))
