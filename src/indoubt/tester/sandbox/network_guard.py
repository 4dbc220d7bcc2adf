"""The edge of the world: names what the guard stopped, and lets through what the contract allows."""

import json
import re
import socket
import struct
import threading
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import urlsplit

from indoubt.common.inputs import suggest
from indoubt.history.events import Blocked, Unserved
from indoubt.tester.contract.model import Contract
from indoubt.tester.engine.journal import Journal
from indoubt.tester.net.http_server import Connection, Request, Response

_ALWAYS_IGNORED = ("/dev/log",)
_TYPE_A, _ANSWERED, _NO_SUCH_NAME = b"\0\1", 0x8180, 0x8183


class Gate:
    def __init__(self, contract: Contract, journal: Journal) -> None:
        self._ignored = [*_ALWAYS_IGNORED, *(pattern.lower() for pattern in contract.network.ignore)]
        self._own_ports = contract.own_ports
        self._journal = journal
        self._reported: set[str] = set()

    def block(self, target: str) -> None:
        host = re.sub(r":\d+$", "", target)
        if not any(fnmatch(name.lower(), pattern) for name in (host, target) for pattern in self._ignored):
            self._report(target, _advice(host, target))

    def block_program(self, name: str) -> None:
        advice = "Without a network namespace, only Python can be held. Pass --unguarded if it is safe to run"
        self._report(f"the program {name}", advice)

    def block_write(self, path: str) -> None:
        problem = f"the guard blocked a write to {path}, because a run may not change your files. Use a relative path"
        self._journal.record(Unserved(problem), "guard")

    def miss_function(self, path: str, names: list[str]) -> None:
        problem = (
            f"the contract names the function {path}, which does not exist; {suggest(path.rpartition('.')[2], names)}"
        )
        self._journal.record(Unserved(problem), "guard")

    def refuse_proxied(self, connection: Connection, request: Request) -> None:
        """The proxy variables lead here, and nothing is passed on."""
        with suppress(ValueError):
            url = urlsplit(f"//{request.target}" if request.method == "CONNECT" else request.target)
            self.block(f"{url.hostname}:{url.port or 80}")
        connection.deliver(Response.error(403, "blocked by indoubt's guard", {"Connection": "close"}))

    def answer_name(self, resolver: socket.socket, address: str | None) -> None:
        """Answer a DNS query with `address`, or else with "no such name"."""
        query, asker = resolver.recvfrom(512)
        labels, at = [], 12
        while at < len(query) and (length := query[at]):
            labels.append(query[at + 1 : at + 1 + length].decode("ascii", "replace"))
            at += 1 + length
        name = ".".join(labels).lower()
        question, record = query[12 : at + 5], b""
        if address is not None and question[-4:-2] == _TYPE_A:
            record = b"\xc0\x0c" + question[-4:] + struct.pack("!IH", 0, 4) + socket.inet_aton(address)
        elif address is None and not name.endswith(".arpa") and name not in ("localhost", socket.gethostname().lower()):
            self.block(name)
        flags = _NO_SUCH_NAME if address is None else _ANSWERED
        resolver.sendto(query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0) + question + record, asker)

    def note_refusal(self, refusals: socket.socket) -> None:
        """A refused connection is the guard's doing only if, outside the namespace, something would have answered."""
        packet = refusals.recv(64)
        (port,) = struct.unpack_from("!H", packet, 20)
        if port in self._own_ports:  # a server of the run's that has yet to start
            return
        tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
        if re.search(rf":{port:04X} 0+:0000 0A ", tables):
            self.block(f"{socket.inet_ntoa(packet[12:16])}:{port}")

    def _report(self, target: str, advice: str) -> None:
        if target not in self._reported:
            self._reported.add(target)
            self._journal.record(Blocked(target, advice), "guard")


def name_for_host(host: str) -> str | None:
    """ "shop" for api.shop.test; None for an address or a bare name."""
    found = re.search(r"([a-z0-9-]+)\.[a-z]+(:\d+)?$", host)
    return found and found[1].replace("-", "_")


def _advice(host: str, target: str) -> str:
    allowed = target if host != target or target.startswith("/") else f"{target}:443"
    if name := name_for_host(host):
        fixed = json.dumps(re.sub(r":(443|80)$", "", target))
        stand_in = f"To stand in for it, add:\n  [services.{name}]\n  host = {fixed}\n"
    else:
        stand_in = "To stand in for it, have the agent take its URL from a variable, and add:\n"
        stand_in += '  [services.other]\n  env = "OTHER_URL"\n'
    return stand_in + (
        "Or add one of these under [network]:\n"
        f"  ignore = [{json.dumps(host)}]  # it stays blocked, and that is harmless\n"
        f"  allow = [{json.dumps(allowed)}]  # every run really reaches it"
    )


def forward(listener: socket.socket, target: tuple[str, int]) -> None:
    """Relay one connection from inside the namespace to an address that the contract allows."""
    with suppress(OSError):
        inside, _ = listener.accept()
        threading.Thread(target=_relay, args=(inside, target), daemon=True).start()


def _relay(inside: socket.socket, target: tuple[str, int]) -> None:
    inside.setblocking(True)
    with inside, suppress(OSError), socket.create_connection(target) as outside:
        for line in (inside, outside):
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_copy, args=(outside, inside), daemon=True)
        replies.start()
        _copy(inside, outside)
        replies.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
