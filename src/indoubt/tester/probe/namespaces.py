"""Linux namespaces for a keeper and its workers: a network with nothing on it, and a scratch layer over the project."""

from __future__ import annotations

import ctypes
import fcntl
import os
import shutil
import socket
import stat
import struct
import sys
from contextlib import suppress

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
_DETACH = 2
_SET_PARENT_DEATH_SIGNAL, _SET_SUBREAPER = 1, 36
_SET_FLAGS, _SET_ADDRESS, _UP = 0x8914, 0x8916, 0x1
_ATTACH_FILTER = 26
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *args: object) -> None:
    if getattr(_libc, name)(*(os.fsencode(arg) if isinstance(arg, str) else arg for arg in args)) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str | None, target: str, flags: int, kind: str | None = None, options: str | None = None) -> None:
    _call("mount", source, target, kind, ctypes.c_ulong(flags), options)


def adopt_orphans() -> None:
    if sys.platform == "linux":
        _call("prctl", _SET_SUBREAPER, ctypes.c_ulong(1))


def die_with_parent() -> None:
    if sys.platform == "linux":
        _call("prctl", _SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(9))


def drop_capabilities() -> None:
    """A fork, unlike an exec, keeps the powers that came with the user namespace."""
    if os.getuid() != 0:
        _call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def isolate(private: str, hosts: dict[str, str], allowed: list[str]) -> None:
    """Leave the machine's network. `hosts` gives the local address that each allowed name is to have."""
    if sys.platform != "linux":
        raise OSError("namespaces need Linux")
    outside_sockets = _socket_files()
    user, group = os.getuid(), os.getgid()
    try:
        _call("unshare", _NEW_NETWORK | _NEW_MOUNTS)
    except PermissionError:
        _call("unshare", _NEW_NETWORK | _NEW_MOUNTS | _NEW_USER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            _write(f"/proc/self/{name}", text)
    _mount(None, "/", _RECURSIVE | _PRIVATE)

    _raise_loopback(hosts)

    # A socket file is reachable from any network namespace: a database's, Docker's, the resolver's.
    for path in outside_sockets - {os.path.realpath(path) for path in allowed}:
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(path).st_mode) and not path.startswith(os.path.dirname(private) + os.sep):
                _mount(os.devnull, path, _BIND)

    names = "".join(f"{address} {name}\n" for name, address in hosts.items())
    replacements = {
        "hosts": f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n{names}",
        "resolv.conf": "nameserver 127.0.0.1\n",
    }
    for name, text in replacements.items():
        if os.path.exists(f"/etc/{name}"):
            _write(os.path.join(private, name), text)
            _mount(os.path.join(private, name), f"/etc/{name}", _BIND)


def isolate_copy(private: str, own_folder: str, hosts: dict[str, str]) -> None:
    """In a fork of an isolated keeper: a network and a folder of its own, at the very same ports and paths."""
    _call("unshare", _NEW_NETWORK | _NEW_MOUNTS)
    _raise_loopback(hosts)
    _mount(own_folder, private, _BIND)


def _raise_loopback(hosts: dict[str, str]) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        for number, address in enumerate(hosts.values()):
            if not address.startswith("127."):
                request = struct.pack("16sH2x4s16x", b"lo:%d" % number, socket.AF_INET, socket.inet_aton(address))
                fcntl.ioctl(control, _SET_ADDRESS, request)


def listen_for_refusals() -> socket.socket:
    """Receives each TCP packet that refuses a connection, which tells what any program tried to reach."""
    load_byte, load_word, if_equal, finish = 0x30, 0x20, 0x15, 0x06
    flags_at, sequence_at, reset_and_ack = 33, 24, 0x14
    program = [
        (load_byte, 0, 0, flags_at),
        (if_equal, 0, 3, reset_and_ack),
        (load_word, 0, 0, sequence_at),
        (if_equal, 0, 1, 0),
        (finish, 0, 0, 40),
        (finish, 0, 0, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    refusals = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
    refusals.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))
    return refusals


class ProjectLayer:
    """Each run may write beside its script, and the real files stay as they are."""

    def __init__(self, project: str, private: str) -> None:
        self._project = project
        self._private = private
        self._layers = 0

    def lay(self) -> None:
        """Where the kernel refuses an overlay, the folder is made read-only instead."""
        os.chdir(self._private)
        if self._layers:
            _call("umount2", self._project, _DETACH)
            shutil.rmtree(f"layers/{self._layers}", ignore_errors=True)
        self._layers += 1
        # Left as they are: our own folder, and a virtual environment, which would lose its bytecode with every run.
        inside = [path for path in (self._private, sys.prefix) if path.startswith(self._project + os.sep)]
        kept = {path: os.open(path, os.O_PATH) for path in inside}
        if not self._mount_overlay():
            _mount(self._project, self._project, _BIND | _RECURSIVE)
            locked = os.statvfs(self._project).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            _mount(None, self._project, _BIND | _REMOUNT | _READ_ONLY | locked)
        for path, descriptor in kept.items():
            _mount(f"/proc/self/fd/{descriptor}", path, _BIND | _RECURSIVE)
            os.close(descriptor)

    def was_written(self) -> bool:
        return bool(os.listdir(os.path.join(self._private, f"layers/{self._layers}/upper")))

    def _mount_overlay(self) -> bool:
        layer = f"layers/{self._layers}"
        for part in ("upper", "work"):
            os.makedirs(f"{layer}/{part}")
        # By descriptor, because a comma or colon in the path would be read as a separator.
        lower = os.open(self._project, os.O_PATH)
        options = f"lowerdir=/proc/self/fd/{lower},upperdir={layer}/upper,workdir={layer}/work"
        try:
            _mount("overlay", self._project, 0, "overlay", options + (",userxattr" if os.getuid() else ""))
        except OSError:
            return False
        finally:
            os.close(lower)
        return True


def _socket_files() -> set[str]:
    with open("/proc/net/unix", errors="surrogateescape") as table:
        paths = {line.rstrip("\n").split(None, 7)[-1] for line in table}
    return {os.path.realpath(path) for path in paths if path.startswith("/")}


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
