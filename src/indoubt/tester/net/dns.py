"""A resolver that gives every name a loopback address of its own, so that a connection shows which name it is for."""

import ipaddress
import re
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from indoubt.tester.net.endpoints import LOCALHOST

MAX_NAMES = 10_000

_FIRST_ADDRESS = ipaddress.IPv4Address("127.3.0.1")
_TYPE_A, _ANSWERED, _NO_SUCH_NAME = b"\0\1", 0x8180, 0x8183


class AddressBook:
    """The names that a sandbox has been asked for."""

    def __init__(self, declared: Iterable[str], *, shares_machines_files: bool) -> None:
        self.addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._declared = set(names := [name for name in declared if name != LOCALHOST and not _is_address(name)])
        self._search_domains: list[str] = []
        for name in names:
            self._add(name)
        if shares_machines_files:
            self._read_machines_files()

    def name_of(self, address: str) -> str:
        if address in self._names:
            return self._names[address]
        return LOCALHOST if is_local(address) else address

    def answer(self, resolver: socket.socket) -> None:
        try:
            query, asker = resolver.recvfrom(512, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        labels, at = [], 12
        while at < len(query) and (length := query[at]):
            labels.append(query[at + 1 : at + 1 + length].decode("ascii", "replace"))
            at += 1 + length
        name = self._as_meant(".".join(labels).lower())
        question, record = query[12 : at + 5], b""
        exists = not name.endswith(".arpa") and (name in self.addresses or len(self.addresses) < MAX_NAMES)
        if exists and question[-4:-2] == _TYPE_A:
            address = "127.0.0.1" if name.rpartition(".")[2] == LOCALHOST else self._add(name)
            record = b"\xc0\x0c" + question[-4:] + struct.pack("!IH", 0, 4) + socket.inet_aton(address)
        head = query[:2] + struct.pack("!5H", _ANSWERED if exists else _NO_SUCH_NAME, 1, bool(record), 0, 0)
        resolver.sendto(head + question + record, asker)

    def _add(self, name: str) -> str:
        if name not in self.addresses:
            self.addresses[name] = str(_FIRST_ADDRESS + len(self.addresses))
            self._names[self.addresses[name]] = name
        return self.addresses[name]

    def _as_meant(self, name: str) -> str:
        """A resolver may try a name with each search domain first."""
        for domain in self._search_domains:
            bare = name.removesuffix(f".{domain}")
            if name not in self._declared and bare != name and (bare in self._declared or "." in bare):
                return bare
        return name

    def _read_machines_files(self) -> None:
        for address, *names in _rows("/etc/hosts"):
            for name in self._declared.intersection(map(str.lower, names)):
                self._names[address] = name
        for keyword, *domains in _rows("/etc/resolv.conf"):
            if keyword in ("search", "domain"):
                self._search_domains += [domain.lower().strip(".") for domain in domains]
        self._search_domains.sort(key=len, reverse=True)


def is_local(address: str) -> bool:
    return address.startswith("127.") or address in ("::1", "::", "0.0.0.0")


def _is_address(name: str) -> bool:
    return re.fullmatch(r"[\d.]+", name) is not None


def _rows(path: str) -> list[list[str]]:
    with suppress(OSError):
        lines = Path(path).read_text(errors="replace").splitlines()
        return [words for line in lines if (words := line.partition("#")[0].split())]
    return []
