"""Runs a command as a container or an ordinary user would: confine.py [--nobody] [--deny CALL,...] COMMAND...

Docker's default profile, too, is a seccomp filter that fails the calls which it does not allow.
"""

import ctypes
import errno
import os
import struct
import sys
from pathlib import Path

NOBODY = 65534
NUMBERS = {
    "x86_64": {"unshare": 272, "mount": 165, "pidfd_getfd": 438, "seccomp": 317, "landlock": 444},
    "aarch64": {"unshare": 97, "mount": 40, "pidfd_getfd": 438, "seccomp": 277, "landlock": 444},
}

libc = ctypes.CDLL(None, use_errno=True)


def call(name, *args):
    if getattr(libc, name)(*(ctypes.c_ulong(arg) if isinstance(arg, int) else arg for arg in args)) < 0:
        raise OSError(ctypes.get_errno(), name)


def deny(names):
    steps = [(0x20, 0, 0, 0)]
    for name in names:
        steps += [(0x15, 0, 1, NUMBERS[os.uname().machine][name]), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    steps.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    call("prctl", 38, 1, 0, 0, 0)
    call("prctl", 22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def become_nobody():
    """The interpreter or the checkout may be in root's home. In mounts of our own, just those two are shown."""
    call("unshare", 0x20000)
    call("mount", None, b"/", None, 0x44000, None)
    needed = {Path(sys.base_prefix), Path(sys.base_prefix).resolve(), Path(__file__).resolve().parent.parent}
    opened = {path: os.open(path, os.O_PATH) for path in needed}
    for path in sorted(needed):
        closed = next((each for each in reversed(path.parents) if each.exists() and not each.stat().st_mode & 1), None)
        if closed is not None:
            call("mount", b"none", bytes(closed), b"tmpfs", 0, b"mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            call("mount", b"/proc/self/fd/%d" % opened[path], bytes(path), None, 0x5000, None)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    os.environ["HOME"] = "/nonexistent"


def main(words):
    if words[0] == "--nobody":
        become_nobody()
        del words[0]
    if words[0] == "--deny":
        deny(words[1].split(","))
        del words[:2]
    os.execvp(words[0], words)


if __name__ == "__main__":
    main(sys.argv[1:])
