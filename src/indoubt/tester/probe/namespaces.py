"""Linux namespaces for a sandbox: a network with nothing on it, and files that are read-only or private."""

from __future__ import annotations

import fcntl
import os
import socket
import stat
import struct
from contextlib import suppress

from .libc import call
from .orders import Open

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE, _DETACH = 0x1000, 0x4000, 0x40000, 2
_MOUNT_SETATTR, _CURRENT_FOLDER, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_SET_FLAGS, _UP = 0x8914, 0x1
_CAPABILITY_VERSION = 0x20080522


def isolate(order: Open) -> None:
    """Leave the machine's network, and make all its files read-only."""
    scratch = os.path.dirname(order.folder)
    outside_sockets = _socket_files() - set(order.allowed_sockets)
    _unshare()

    # A socket file is reachable from any network namespace, and a fork server loads libraries without the filter.
    for path in outside_sockets:
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(path).st_mode) and not path.startswith(scratch + os.sep):
                _bind(os.devnull, path)

    names = "".join(f"{address} {name}\n" for name, address in order.hosts.items())
    replacements = {
        "hosts": f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n{names}",
        "resolv.conf": "nameserver 127.0.0.1\n",
    }
    for name, text in replacements.items():
        if os.path.exists(f"/etc/{name}"):
            _write(os.path.join(order.folder, name), text)
            _bind(os.path.join(order.folder, name), f"/etc/{name}")

    _write_only_to(scratch)
    for path in order.writable:
        with suppress(OSError):  # it is no mount of its own, or was read-only to begin with
            _set_read_only(path, is_read_only=False)
    _furnish(order)


def isolate_copy(template: Open, order: Open) -> None:
    """In a fork of an isolated process: a network and files of its own, at the very same ports and paths."""
    os.chdir("/")
    call("unshare", _NEW_NETWORK | _NEW_MOUNTS)
    for folder in sorted(template.overlays, reverse=True):
        call("umount2", folder, _DETACH)
    _furnish(order)


def isolate_server(folder: str) -> None:
    """For one that needs no network and no overlay."""
    _unshare()
    _write_only_to(folder)


def drop_capabilities() -> None:
    """A fork, unlike an exec, keeps the powers that came with the user namespace."""
    if os.getuid() != 0:
        call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def _unshare() -> None:
    user, group = os.getuid(), os.getgid()
    try:
        call("unshare", _NEW_NETWORK | _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_NETWORK | _NEW_MOUNTS | _NEW_USER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            _write(f"/proc/self/{name}", text)
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def _write_only_to(folder: str) -> None:
    _bind(folder, folder)
    _set_read_only("/", is_read_only=True)
    _set_read_only(folder, is_read_only=False)


def _furnish(order: Open) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    _bind(order.folder, order.seen_folder)
    os.chdir(order.folder)
    # By descriptor, since an earlier overlay may cover the path, and a comma in it would be read as a separator.
    lowers = [os.open(folder, os.O_PATH) for folder in order.overlays]
    kept = [os.path.dirname(order.folder), *filter(os.path.exists, order.allowed_sockets)]
    covered = {path: os.open(path, os.O_PATH) for path in kept if _is_beneath(path, order.overlays)}
    for number, folder in sorted(enumerate(order.overlays), key=lambda numbered: numbered[1]):
        options = f"lowerdir=/proc/self/fd/{lowers[number]},upperdir=upper-{number},workdir=work-{number}"
        call("mount", "overlay", folder, "overlay", 0, options if _is_real_root() else f"{options},userxattr")
    for path, descriptor in covered.items():
        _bind(f"/proc/self/fd/{descriptor}", path)
    for descriptor in (*lowers, *covered.values()):
        os.close(descriptor)


def _is_beneath(path: str, folders: list[str]) -> bool:
    return any(path.startswith(folder + os.sep) for folder in folders)


def _is_real_root() -> bool:
    with open("/proc/self/uid_map") as mapping:
        return mapping.read().split() == ["0", "0", str(2**32 - 1)]


def _bind(source: str, target: str) -> None:
    call("mount", source, target, None, _BIND | _RECURSIVE, None)


def _set_read_only(path: str, *, is_read_only: bool) -> None:
    """Set for all the mounts beneath too, and cleared for this one alone."""
    change = struct.pack("4Q", _READ_ONLY, 0, 0, 0) if is_read_only else struct.pack("4Q", 0, _READ_ONLY, 0, 0)
    call("syscall", _MOUNT_SETATTR, _CURRENT_FOLDER, path, _AT_RECURSIVE if is_read_only else 0, change, len(change))


def _socket_files() -> set[str]:
    with open("/proc/net/unix", errors="surrogateescape") as table:
        paths = {line.rstrip("\n").split(None, 7)[-1] for line in table}
    return {os.path.realpath(path) for path in paths if path.startswith("/")}


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
