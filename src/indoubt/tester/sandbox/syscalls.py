"""The system calls that concern files, addresses and the clock, and the seccomp program that traps them."""

import errno
import os
import struct
from collections.abc import Mapping
from typing import NamedTuple

from indoubt.tester.probe.protocol import CHECKED_MARK


class _Machine(NamedTuple):
    architecture: int
    column: int


_MACHINE = {"x86_64": _Machine(0xC000003E, 0), "aarch64": _Machine(0xC00000B7, 1)}.get(os.uname().machine)

# Each call's number on x86-64, and on ARM64 if it has that call.
_OPENING = {"open": (2, None), "openat": (257, 56)}
_CHANGING = {
    "creat": (85, None),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rmdir": (84, None),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "lchown": (94, None),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
}
# Through a descriptor. Only what it is open on tells a file from a pipe, so all of these are trapped.
_FILLING = {
    "write": (1, 64),
    "pwrite64": (18, 68),
    "writev": (20, 66),
    "pwritev": (296, 70),
    "pwritev2": (328, 287),
    "sendfile": (40, 71),
    "splice": (275, 76),
    "copy_file_range": (326, 285),
    "ftruncate": (77, 46),
    "fallocate": (285, 47),
}
_SYNCING = {"fsync": (74, 82), "fdatasync": (75, 83), "sync": (162, 81), "syncfs": (306, 267)}
_LOCKING = {"flock": (73, 32)}
_CONTROLLING = {"fcntl": (72, 25)}
_LOOKING = {
    "stat": (4, None),
    "lstat": (6, None),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "access": (21, None),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
}
_ADDRESSING = {"connect": (42, 203), "bind": (49, 200), "sendmsg": (46, 211), "sendmmsg": (307, 269)}
_MAYBE_ADDRESSING = {"sendto": (44, 206), "recvfrom": (45, 207)}
# For the clock of programs without a probe, which only x86-64 has.
_SETTING_TIMER = {
    "alarm": (37, None),
    "setitimer": (38, None),
    "timer_create": (222, None),
    "timerfd_create": (283, None),
}
_SETTING_OPTION = {"setsockopt": (54, None)}
_STARTING = {"arch_prctl": (158, None)}  # every program makes this call before it can read a clock
# Other ways to do the same things. Programs take these for missing, and fall back on those above.
_MISSING = {
    "openat2": (437, 437),
    "open_by_handle_at": (304, 265),
    "io_uring_setup": (425, 425),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
}
_SOCKET = {"socket": (41, 198)}
_SECCOMP = {"seccomp": (317, 277)}

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
FILLING_CALLS, SYNCING_CALLS = frozenset(_FILLING), frozenset(_SYNCING)
DESCRIPTOR_CALLS = frozenset({*_FILLING, *_SYNCING, *_LOCKING, *_CONTROLLING})
NETWORK_CALLS = frozenset({*_ADDRESSING, *_MAYBE_ADDRESSING})
CLOCK_CALLS = frozenset({*_SETTING_TIMER, *_SETTING_OPTION, *_STARTING})
(PROGRAM_START,) = _STARTING

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _TRAP, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_OTHER_CONVENTION = 0x40000000
_SOCKET_FILES = 1  # AF_UNIX
_RECEIVE_TIMEOUTS = (20, 66)  # SO_RCVTIMEO, old and new
_LOCK_COMMANDS = (6, 7, 37, 38)  # F_SETLK and F_SETLKW, and the same for an open file description

_Step = tuple[int, int, int, int]  # the operation, how many steps to skip if true and if false, and the operand


def _numbers(table: Mapping[str, tuple[int, int | None]]) -> dict[str, int]:
    numbers = {name: columns[_MACHINE.column] for name, columns in table.items()} if _MACHINE else {}
    return {name: number for name, number in numbers.items() if number is not None}


NAMES = {
    number: name
    for table in (
        _OPENING,
        _CHANGING,
        _FILLING,
        _SYNCING,
        _LOCKING,
        _CONTROLLING,
        _LOOKING,
        _ADDRESSING,
        _MAYBE_ADDRESSING,
        _SETTING_TIMER,
        _SETTING_OPTION,
        _STARTING,
    )
    for name, number in _numbers(table).items()
}
SECCOMP_CALL = _numbers(_SECCOMP).get("seccomp")
CONNECT_CALL = _numbers(_ADDRESSING).get("connect")


def build_filter(*, traps_reads: bool) -> bytes:
    steps = _load_number()
    steps += [
        (_IF_EQUAL, 0, 4, _numbers(_ADDRESSING)["connect"]),
        (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * 2 + 4),
        (_IF_EQUAL, 0, 1, CHECKED_MARK),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _TRAP),
    ]
    steps += _trap_if_one_of(_numbers(_CONTROLLING)["fcntl"], 1, _LOCK_COMMANDS)
    for number in _numbers(_SETTING_OPTION).values():
        steps += _trap_if_one_of(number, 2, _RECEIVE_TIMEOUTS)
    always = _numbers(_CHANGING | _FILLING | _SYNCING | _LOCKING | _ADDRESSING | _SETTING_TIMER | _STARTING)
    if traps_reads:
        always |= _numbers(_OPENING) | _numbers(_LOOKING)
    else:
        for name, number in _numbers(_OPENING).items():
            steps += _trap_if_any_bit(number, 2 if name == "openat" else 1, WRITING_FLAGS)
    for number in _numbers(_MAYBE_ADDRESSING).values():
        steps += _trap_if_any_bit(number, 5, 0xFFFFFFFF)  # the length of its address, if it has one
    for numbers, action in ((always, _TRAP), (_numbers(_MISSING), _NO_SUCH_CALL)):
        for number in numbers.values():
            steps += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, action)]
    return _pack([*steps, (_RETURN, 0, 0, _ALLOW)])


def build_offline_filter() -> bytes:
    """For a server that only takes connections, at a socket file. Nobody has to answer its calls."""
    steps = _load_number()
    for number in (_numbers(_ADDRESSING)["connect"], *_numbers(_MISSING).values()):
        steps += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NO_SUCH_CALL)]
    steps += [
        (_IF_EQUAL, 0, 3, _numbers(_SOCKET)["socket"]),
        (_LOAD, 0, 0, _ARGUMENTS_AT),
        (_IF_EQUAL, 1, 0, _SOCKET_FILES),
        (_RETURN, 0, 0, _NO_SUCH_CALL),
    ]
    return _pack([*steps, (_RETURN, 0, 0, _ALLOW)])


def _load_number() -> list[_Step]:
    if _MACHINE is None:
        raise OSError(errno.ENOSYS, "this machine's system calls are not known")
    return [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 1, 0, _MACHINE.architecture),
        (_RETURN, 0, 0, _NO_SUCH_CALL),
        (_LOAD, 0, 0, _NUMBER_AT),
        (_IF_AT_LEAST, 0, 1, _OTHER_CONVENTION),
        (_RETURN, 0, 0, _NO_SUCH_CALL),
    ]


def _pack(steps: list[_Step]) -> bytes:
    return b"".join(struct.pack("HBBI", *step) for step in steps)


def _trap_if_one_of(number: int, argument: int, values: tuple[int, ...]) -> list[_Step]:
    return [
        (_IF_EQUAL, 0, len(values) + 3, number),
        (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument),
        *((_IF_EQUAL, len(values) - place, 0, value) for place, value in enumerate(values)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _TRAP),
    ]


def _trap_if_any_bit(number: int, argument: int, bits: int) -> list[_Step]:
    return [
        (_IF_EQUAL, 0, 4, number),
        (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument),
        (_IF_ANY_BIT, 0, 1, bits),
        (_RETURN, 0, 0, _TRAP),
        (_RETURN, 0, 0, _ALLOW),
    ]
