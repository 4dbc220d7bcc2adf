"""Sends a run's connections to the stand-ins, lets it talk to itself, and refuses and names all others."""

import errno
import os
import re
import socket
import stat
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase

from indoubt.tester.net.dns import AddressBook
from indoubt.tester.net.endpoints import LOCALHOST, Address
from indoubt.tester.sandbox.attempts import AbsentSocket, Attempt, BlockedAddress, Listening, UnansweredPort
from indoubt.tester.sandbox.file_guard import FileGuard
from indoubt.tester.sandbox.idleness import descendants
from indoubt.tester.sandbox.spec import SandboxSpec
from indoubt.tester.sandbox.supervisor import Trap

_DNS_PORT = 53
_MAX_NAME_SOCKETS = 1024
_MAX_ADDRESS_BYTES, _HEADER_BYTES, _MAX_HEADERS = 128, 64, 1024
_MAPPED = bytes(10) + b"\xff\xff"  # before an IPv4 address in an IPv6 socket
_LOOPBACK = socket.inet_aton("127.0.0.1")
_LISTENING = b"0A"
# These reach the kernel, and nothing beyond it.
_HARMLESS_FAMILIES = (0, 16, 38)  # none, netlink and the kernel's ciphers
# Connecting a datagram socket sends nothing. To one of these ports, it is how a program asks for its own address.
_PORTS_OF_NO_DATAGRAMS = (0, 1, 9, 80, 443, 65535)
# The C library tries these by itself, and does without them.
_SYSTEM_SOCKETS = re.compile(r"/dev/log|(/var)?/run/(nscd|systemd|avahi-daemon)/.*|/var/lib/sss/.*")


class NetworkGuard:
    """Decides on each trapped call that names an address."""

    def __init__(
        self,
        spec: SandboxSpec,
        init_pid: int,
        ports: tuple[int, set[int], Mapping[Address, int]],
        helpers: tuple[AddressBook, FileGuard],
        report: Callable[[Attempt], None],
        socket_files: Mapping[str, str],
    ) -> None:
        """`ports` are the resolver's, all the stand-ins', and the one for each address that a stand-in has."""
        self._spec, self._init_pid, self._report = spec, init_pid, report
        self._resolver_port, self._stand_in_ports, self._redirects = ports
        self._names, self._files = helpers
        self._socket_files = socket_files  # for each pattern, its stand-in's
        self._name_servers: dict[str, bytes] = {}  # by socket, the one that it takes our resolver for

    def decide(self, trap: Trap) -> int:
        if trap.name == "recvfrom":
            self._sign_as_name_server(trap)
            return 0
        for pointer, length in _addresses_in(trap):
            if pointer and length >= 2 and (error := self._check(trap, pointer, min(length, _MAX_ADDRESS_BYTES))):
                return error
        return 0

    def _check(self, trap: Trap, pointer: int, length: int) -> int:
        address = trap.read(pointer, length)
        (family,) = struct.unpack_from("H", address)
        if family in (socket.AF_INET, socket.AF_INET6):
            return self._check_internet(trap, pointer, address, family)
        if family == socket.AF_UNIX:
            return self._check_socket_file(trap, address[2:])
        if family in _HARMLESS_FAMILIES:
            return 0
        self._report(BlockedAddress(f"an address of family {family}"))
        return errno.EAFNOSUPPORT

    def _check_internet(self, trap: Trap, pointer: int, address: bytes, family: int) -> int:
        (port,) = struct.unpack_from("!H", address, 2)
        if trap.name == "bind":
            if port:
                self._report(Listening(port))
            return 0
        packed = address[4:8] if family == socket.AF_INET else address[8:24].removeprefix(_MAPPED)
        if packed == _LOOPBACK and (port in self._stand_in_ports or port == self._resolver_port):
            return 0
        number = socket.inet_ntop(socket.AF_INET if len(packed) == len(_LOOPBACK) else socket.AF_INET6, packed)
        host = self._names.name_of(number)
        protocol = os.getxattr(f"/proc/{trap.pid}/fd/{trap.integer(0)}", "system.sockprotoname")
        is_datagram = protocol.startswith(b"UDP")
        if is_datagram:
            stand_in = self._resolver_port if port == _DNS_PORT else None
        else:
            stand_in = self._redirects.get((host, port)) or self._find_by_pattern(host, port)
        if stand_in is not None:
            if is_datagram and trap.name == "connect":
                self._name_servers[_socket_of(trap)] = address
                if len(self._name_servers) > _MAX_NAME_SOCKETS:
                    del self._name_servers[next(iter(self._name_servers))]
            # The kernel reads the address only when the call goes on, so it can still be changed.
            place = _LOOPBACK if family == socket.AF_INET else bytes(4) + _MAPPED + _LOOPBACK
            trap.write(pointer + 2, struct.pack("!H", stand_in) + place)
            return 0
        if is_datagram and trap.name == "connect" and port in _PORTS_OF_NO_DATAGRAMS:
            return errno.ENETUNREACH
        if host == LOCALHOST:
            return self._check_loopback(number if "." in number else LOCALHOST, port, is_datagram=is_datagram)
        self._report(BlockedAddress(host, port))
        return errno.ECONNREFUSED

    def _find_by_pattern(self, host: str, port: int) -> int | None:
        found = (to for (pattern, at), to in self._redirects.items() if at == port and fnmatchcase(host, pattern))
        return next(found, None)

    def _sign_as_name_server(self, trap: Trap) -> None:
        """c-ares, which Node and gRPC use, drops an answer that is not from the server that it asked."""
        address = self._name_servers.get(_socket_of(trap))
        if address is not None and struct.unpack("I", trap.read(trap.arguments[5], 4))[0] >= len(address):
            trap.write(trap.arguments[4], address)
            trap.write(trap.arguments[5], bytes(4))  # with no room for the true sender, the kernel leaves ours

    def _check_loopback(self, host: str, port: int, *, is_datagram: bool) -> int:
        table = "udp" if is_datagram else "tcp"
        inside = _sockets_on_port(f"/proc/{self._init_pid}/net/{table}", port)
        if inside and inside <= sockets_of(descendants(self._init_pid)):
            return 0
        # A server of the run's own may have yet to start, on a port that is also in use outside.
        if port not in self._spec.own_ports:
            if _sockets_on_port(f"/proc/net/{table}", port):
                self._report(BlockedAddress(host, port))
            elif not is_datagram:
                self._report(UnansweredPort(port))
        return errno.ECONNREFUSED

    def _check_socket_file(self, trap: Trap, name: bytes) -> int:
        if not name or name.startswith(b"\0"):
            return 0 if trap.name == "bind" else self._check_abstract(os.fsdecode(name.replace(b"\0", b"@")))
        given = self._files.absolute(trap.pid, os.fsdecode(name.partition(b"\0")[0]))
        if trap.name == "bind":
            error = self._files.check(given, self._files.resolve(trap.pid, given, follows=False), "nothing_there")
            return errno.EADDRINUSE if error == errno.EEXIST else error
        path = self._files.resolve(trap.pid, given, follows=True)
        if path.startswith(f"{self._spec.scratch}/") or path in self._spec.allowed_sockets:
            return 0
        for pattern, stand_in in self._socket_files.items() if trap.name == "connect" else ():
            if fnmatchcase(given, pattern) or fnmatchcase(path, pattern):
                _connect_in_its_place(trap, stand_in)
                return 0
        if not _is_socket(path):
            self._report(AbsentSocket(path))
            return 0
        if not _SYSTEM_SOCKETS.fullmatch(path):
            self._report(BlockedAddress(path))
        return errno.ECONNREFUSED

    def _check_abstract(self, name: str) -> int:
        inside = _sockets_named(f"/proc/{self._init_pid}/net/unix", name)
        if inside & sockets_of(descendants(self._init_pid)):
            return 0
        if _sockets_named("/proc/net/unix", name):
            self._report(BlockedAddress(name))
        return errno.ECONNREFUSED


def sockets_of(pids: list[int]) -> set[int]:
    """The inodes of those that a process and its descendants have open."""
    inodes = set()
    for pid in pids:
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if found := re.fullmatch(r"socket:\[(\d+)\]", os.readlink(f"/proc/{pid}/fd/{descriptor}")):
                        inodes.add(int(found[1]))
    return inodes


def _connect_in_its_place(trap: Trap, path: str) -> None:
    """Our path may not fit where the caller's is, so the caller gets another socket, which is connected already."""
    with open(f"/proc/{trap.pid}/fdinfo/{trap.integer(0)}") as described:
        flags = int(described.read().split()[3], 8)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.setblocking(not flags & os.O_NONBLOCK)
        trap.give(connection.fileno(), flags & os.O_CLOEXEC, trap.integer(0))
    trap.result = 0


def _socket_of(trap: Trap) -> str:
    return os.readlink(f"/proc/{trap.pid}/fd/{trap.integer(0)}")


def _addresses_in(trap: Trap) -> Iterator[tuple[int, int]]:
    if trap.name == "sendto":
        yield trap.arguments[4], trap.integer(5)
    elif trap.name in ("connect", "bind"):
        yield trap.arguments[1], trap.integer(2)
    else:
        for number in range(min(trap.arguments[2] & 0xFFFFFFFF, _MAX_HEADERS) if trap.name == "sendmmsg" else 1):
            yield struct.unpack("QI", trap.read(trap.arguments[1] + number * _HEADER_BYTES, 12))


def _sockets_on_port(table: str, port: int) -> set[int]:
    """Those that would take a connection or a datagram."""
    inodes = set()
    for path in (table, f"{table}6"):
        with suppress(FileNotFoundError), open(path, "rb") as rows:
            next(rows)
            for columns in map(bytes.split, rows):
                if table.endswith("tcp") and columns[3] != _LISTENING:  # listeners come first
                    break
                if columns[1].endswith(b":%04X" % port):
                    inodes.add(int(columns[9]))
    return inodes


def _sockets_named(table: str, name: str) -> set[int]:
    with open(table, errors="surrogateescape") as rows:
        listed = (row.rstrip("\n").split(None, 7) for row in rows)
        return {int(columns[6]) for columns in listed if columns[7:] == [name]}


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False
