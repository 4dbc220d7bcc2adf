"""The audit hook: names what the agent tried to reach, and is the barrier itself where there is no namespace."""

from __future__ import annotations

import errno
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from .link import SETTINGS_VARIABLE, Link, is_worker

# The standard library runs these to describe the machine, and none opens a connection.
_HARMLESS_PROGRAMS = ("uname", "file", "ldconfig", "lsb_release", "sw_vers", "sysctl")
_WRITING = os.O_WRONLY | os.O_RDWR


class Guard:
    def __init__(self, link: Link, settings: dict[str, Any]) -> None:
        self._link = link
        self._isolated = settings["isolated"]
        self._holds_programs = not (settings["isolated"] or settings["unguarded"])
        self._private = settings["private"] + os.sep
        self._project = settings["project"] + os.sep
        self._allowed: set[str] = set(settings["allowed"])
        self._local_names = {"localhost", socket.gethostname().lower(), "", "0.0.0.0", "::", "::1"}
        self._local_names.update(settings["hosts"])
        self._discovers = settings["discovers"] and settings["isolated"]
        self._relay = settings["relay"]
        self._own_sockets: list[Any] = []

    def install(self) -> None:
        checks: dict[str, Callable[..., None]] = {
            "socket.connect": self._connect,
            "socket.sendto": self._send,
            "socket.sendmsg": self._send,
            "socket.bind": self._bind,
            "socket.getaddrinfo": self._resolve,
            "socket.gethostbyname": self._resolve,
            "open": self._open,
            "sqlite3.connect": self._change,
            "os.mkdir": self._change_relative,
            "os.remove": self._change_relative,
            "os.rmdir": self._change_relative,
            "os.truncate": self._change,
            "os.rename": self._rename,
        }
        if self._holds_programs:
            checks["subprocess.Popen"] = lambda program, words, _, variables: self._spawn(program, words, variables)
            checks["os.posix_spawn"] = checks["os.exec"] = self._spawn
            checks["os.system"] = lambda command: self._spawn("sh", (), None)

        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event in checks:
                checks[event](*args)

        sys.addaudithook(hook)

    def _connect(self, connection: Any, address: Any) -> None:
        if not self._may_reach(connection, address):
            # Connecting a datagram socket sends nothing: it is how programs ask for their own address.
            self._refuse(_name(address), quietly=connection.type == socket.SOCK_DGRAM)

    def _send(self, connection: Any, address: Any) -> None:
        if address is not None and not self._may_reach(connection, address):
            self._refuse(_name(address))

    def _bind(self, connection: Any, address: Any) -> None:
        if self._discovers and is_worker() and connection.family != socket.AF_UNIX and address[1]:
            self._link.note("listen", address[1])
        if not self._isolated and isinstance(connection, socket.socket):
            import weakref

            self._own_sockets.append(weakref.ref(connection))

    def _may_reach(self, connection: Any, address: Any) -> bool:
        if connection.family == socket.AF_UNIX:
            path = os.fsdecode(address)
            if path.startswith("\0"):
                return self._isolated or self._is_own(address)
            path = os.path.abspath(path)
            return path.startswith(self._private) or path in self._allowed or self._is_own(address)
        if connection.family not in (socket.AF_INET, socket.AF_INET6):
            return True
        host, port = address[:2]
        if _name(address) in self._allowed:
            return True
        if self._is_local(host):
            return self._isolated or f"localhost:{port}" in self._allowed or self._is_own(port)
        return not self._isolated and any(
            host == found[4][0]
            for name, _, allowed_port in (target.rpartition(":") for target in self._allowed)
            if allowed_port == str(port)
            for found in socket.getaddrinfo(name, port)
        )

    def _is_own(self, port_or_path: object) -> bool:
        for reference in self._own_sockets:
            own = reference()
            if own is not None and own.fileno() >= 0:
                name = own.getsockname()
                if port_or_path == (name[1] if isinstance(name, tuple) else name):
                    return True
        return False

    def _is_local(self, host: str) -> bool:
        return host.lower() in self._local_names or (host.startswith("127.") and host.replace(".", "").isdigit())

    def _resolve(self, host: Any, port: Any = None, *_: object) -> None:
        name = os.fsdecode(host or "").lower()
        is_address = ":" in name or name.replace(".", "").isdigit()
        if is_address or self._discovers or self._is_local(name):
            return
        if any(target.rpartition(":")[0] == name for target in self._allowed):
            return
        self._link.note("blocked", f"{name}:{port}" if port else name)
        raise socket.gaierror(socket.EAI_NONAME, f"indoubt's guard blocked {name}")

    def _refuse(self, target: str, *, quietly: bool = False) -> None:
        if not quietly:
            self._link.note("blocked", target)
        raise ConnectionRefusedError(errno.ECONNREFUSED, f"indoubt's guard blocked {target}")

    def _spawn(self, program: Any, words: Any, variables: Any) -> None:
        name = os.path.basename(os.fsdecode(program))
        ignores_probe = any(word in ("-I", "-E", "-S") for word in words)
        is_probed = name.startswith("python") and not ignores_probe and SETTINGS_VARIABLE in (variables or os.environ)
        if not is_probed and name not in _HARMLESS_PROGRAMS and list(words[: len(self._relay)]) != self._relay:
            self._link.note("program", name)
            raise PermissionError(errno.EPERM, f"indoubt's guard cannot hold {name} on this system")

    def _open(self, path: Any, _: object, flags: int) -> None:
        if flags & _WRITING:
            self._change(path)

    def _rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self._change_relative(source, source_folder)
        self._change_relative(target, target_folder)

    def _change_relative(self, path: Any, *rest: int) -> None:
        if rest[-1] == -1:  # otherwise the path is relative to a descriptor that we cannot name
            self._change(path)

    def _change(self, path: Any, *_: object) -> None:
        if isinstance(path, int):
            return
        name = os.fsdecode(path)
        if name.startswith("file:"):
            name = name[len("file:") :].partition("?")[0]
        name = os.path.abspath(name).replace("//", "/")
        if name.startswith((self._private, "/dev/", "/proc/")) or "__pycache__" in name:
            return
        if not name.startswith(self._project):
            self._link.note("outside", name)
        elif not self._isolated:
            self._link.note("project", name)
            raise PermissionError(errno.EROFS, "indoubt keeps the project's folder read-only", name)


def _name(address: Any) -> str:
    return f"{address[0]}:{address[1]}".lower() if isinstance(address, tuple) else os.fsdecode(address)
