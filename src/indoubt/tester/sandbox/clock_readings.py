"""Lets the tester answer a process's readings of the clock.

A process reads it without a system call, through code that the kernel maps into it: the vDSO. In its own copy of that
code, each reader is replaced by the real call, with a mark that the filter traps.
"""

import ctypes
import functools
import os
import struct
import time

from indoubt.tester.sandbox.supervisor import Trap
from indoubt.tester.sandbox.syscalls import CLOCK_MARK, CLOCK_READINGS

_VDSO_ENTRY = 33  # in a process's auxiliary vector
_ROOM_BYTES = 16  # functions begin at multiples of this
_CPU_CLOCKS = (time.CLOCK_PROCESS_CPUTIME_ID, time.CLOCK_THREAD_CPUTIME_ID)


def can_trap_readings() -> bool:
    return bool(_replacements())


def trap_readings(pid: int) -> None:
    """None of its threads may be running. A fork keeps the change, and a new program does not. Raises OSError."""
    start = _find_vdso(pid)
    with open(f"/proc/{pid}/mem", "wb", buffering=0) as memory:
        for offset, code in _replacements().items():
            os.pwrite(memory.fileno(), code, start + offset)


def answer_reading(trap: Trap, offset: float) -> None:
    """What is not answered here goes on to the kernel."""
    clock = trap.integer(0) if trap.name == "clock_gettime" else time.CLOCK_REALTIME
    if clock < 0 or clock in _CPU_CLOCKS:
        return
    seconds, nanoseconds = divmod(time.clock_gettime_ns(clock) + round(offset * 1e9), 10**9)
    if trap.name == "clock_gettime":
        pointer, data, trap.result = trap.arguments[1], struct.pack("qq", seconds, nanoseconds), 0
    elif trap.name == "gettimeofday":
        pointer, data, trap.result = trap.arguments[0], struct.pack("qq", seconds, nanoseconds // 1000), 0
    else:
        pointer, data, trap.result = trap.arguments[0], struct.pack("q", seconds), seconds
    if pointer:
        trap.write(pointer, data)


@functools.cache
def _replacements() -> dict[int, bytes]:
    """By their place in the vDSO, which is the same as in ours. Empty where it is not as expected."""
    if os.uname().machine != "x86_64":
        return {}
    try:
        vdso, start = ctypes.CDLL("linux-vdso.so.1"), _find_vdso(os.getpid())
        places = {name: ctypes.cast(vdso[f"__vdso_{name}"], ctypes.c_void_p).value or 0 for name in CLOCK_READINGS}
    except OSError, AttributeError:
        return {}
    if any(place % _ROOM_BYTES for place in places.values()):
        return {}
    # mov edx, mark; mov eax, number; syscall; ret
    return {
        places[name] - start: struct.pack("<BIBI3s", 0xBA, CLOCK_MARK, 0xB8, number, b"\x0f\x05\xc3")
        for name, number in CLOCK_READINGS.items()
    }


def _find_vdso(pid: int) -> int:
    with open(f"/proc/{pid}/auxv", "rb") as vector:
        entries: dict[int, int] = dict(struct.iter_unpack("QQ", vector.read()))
    if _VDSO_ENTRY not in entries:
        raise ProcessLookupError
    return entries[_VDSO_ENTRY]
