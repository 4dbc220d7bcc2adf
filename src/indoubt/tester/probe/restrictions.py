"""What a process can impose on itself and its descendants without any privilege: seccomp and Landlock."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from .libc import call

_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER_MODE = 38, 22, 2
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER, _NO_INTERRUPTIONS = 1, 0x4, 0x8, 0x20

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _MAKE_REMOVE_AND_MOVE, _TRUNCATE = 0x2, 0x3FF0, 0x4000


def install_filter(seccomp_call: int, program: bytes) -> int:
    """Returns the descriptor on which this thread's trapped calls arrive, and those of all that it starts."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    flags = _KEEP_SPECULATION | _NEW_LISTENER
    try:
        return call("syscall", seccomp_call, _SET_FILTER, flags | _NO_INTERRUPTIONS, header)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return call("syscall", seccomp_call, _SET_FILTER, flags, header)  # before Linux 5.19


def install_fixed_filter(program: bytes) -> None:
    """One that traps nothing."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    code = ctypes.create_string_buffer(program)
    call("prctl", _SET_SECCOMP, _FILTER_MODE, struct.pack("HP", len(program) // 8, ctypes.addressof(code)), 0, 0)


def forbid_writes_outside(folders: list[str]) -> None:
    """A second lock behind the filter, where the kernel has it. Its first version also forbids every move."""
    try:
        version = call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return
    if version < 2:
        return
    writing = _WRITE_FILE | (_TRUNCATE if version > 2 else 0)
    everything = writing | _MAKE_REMOVE_AND_MOVE
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    for folder, rights in {"/dev": writing, **dict.fromkeys(folders, everything)}.items():
        descriptor = os.open(folder, os.O_PATH)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
